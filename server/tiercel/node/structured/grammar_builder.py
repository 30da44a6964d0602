"""Builds the llguidance grammar definitions for an OutputSpec."""

import json

from tiercel.errors import ApiError, quote_text
from tiercel.node.structured.argument_syntax import TaggedSyntax
from tiercel.node.structured.arguments_grammar import build_arguments_grammar
from tiercel.node.structured.custom_tool_grammar import build_custom_tool_grammar
from tiercel.node.structured.gbnf import convert_gbnf_to_lark
from tiercel.node.structured.lark import ANY_TEXT, format_alternatives, format_literal, format_rules
from tiercel.node.structured.output_spec import OutputSpec, ReasoningState
from tiercel.node.structured.schema_loader import load_schema
from tiercel.node.structured.schema_lowering import Fidelity, describes_members, lower_schema
from tiercel.node.structured.schemas import WHITESPACE_OPTIONS, KeywordError, Schema, get_types
from tiercel.node.structured.tagged_values import collect_tagged_values
from tiercel.node.structured.tool_schema import ToolSchema
from tiercel.node.structured.vocabulary import Definition
from tiercel.rpc.generation import OutputFormat, Tool


def build_definitions(spec: OutputSpec) -> list[Definition]:
    """Return the definition of the whole output, followed by those that it refers to by name."""
    if spec.output_format and not spec.needs_parser:
        return [build_part_definition(spec, None)]
    tools, definitions = spec.callable_tools, []
    if spec.output_format:
        definitions.append(build_part_definition(spec, None) | {"name": "answer"})
    for index, tool in enumerate(tools):
        definitions.append(build_part_definition(spec, tool) | {"name": f"tool{index}"})
    return [{"lark_grammar": _build_root_grammar(spec, tools)}, *definitions]


def build_part_definition(spec: OutputSpec, tool: Tool | None) -> Definition:
    """Return the definition of the arguments of `tool`, or of the answer if it is None.

    Raise ApiError for an invalid schema, and ValueError if a lower fidelity could succeed.
    """
    if (document := load_part_schema(spec, tool)) is None:
        assert spec.output_format
        return _build_answer_definition(spec.output_format)
    key, is_strict = (tool.name, tool.strict) if tool else (None, True)
    try:
        fidelity = spec.fidelities.get(key, Fidelity.FULL)
        lowered = lower_schema(document, fidelity, is_strict=is_strict)
        definition, is_exact = build_schema_definition(lowered.schema), lowered.is_exact
        if tool and (syntax := spec.model_format.arguments):
            schema = ToolSchema(lowered.schema)
            definition = {"lark_grammar": build_arguments_grammar(schema, syntax)}
            if isinstance(syntax, TaggedSyntax):
                spec.tagged_values[tool.name] = collect_tagged_values(schema, syntax)
            is_exact = is_exact and schema.is_exact
    except KeywordError as error:
        raise create_part_error(spec, tool, error) from None
    except RecursionError:
        raise ValueError("the schema is nested too deeply, or has a circular $ref") from None
    if tool and tool.input_format:  # The schema above has only prepared the parser.
        grammar = build_custom_tool_grammar(tool.input_format, spec.model_format.arguments)
        return {"lark_grammar": grammar}
    if is_strict and not is_exact:
        spec.validation_schemas[key] = json.dumps(document)
    return definition


def build_schema_definition(lowered: Schema) -> Definition:
    return {"json_schema": lowered | {"x-guidance": WHITESPACE_OPTIONS}}


def load_part_schema(spec: OutputSpec, tool: Tool | None) -> Schema | None:
    """Return the loaded schema of `tool` or of the answer, or None if it has no JSON schema."""
    try:
        if tool:
            return _load_arguments_schema(tool)
        if spec.output_format and spec.output_format.kind == "json_schema":
            return load_schema(spec.output_format.source, is_strict=True)
    except ValueError as error:
        raise create_part_error(spec, tool, error) from None
    return None


def create_part_error(spec: OutputSpec, tool: Tool | None, error: ValueError) -> ApiError:
    param = spec.output_format.param if spec.output_format and not tool else "tools"
    subject = f"The parameters of the tool {quote_text(tool.name)}" if tool else f"'{param}'"
    cause = " ".join(str(error)[:500].split())
    return ApiError.invalid(f"{subject} cannot be enforced: {cause}", param, "invalid_schema")


def _load_arguments_schema(tool: Tool) -> Schema:
    document = load_schema(tool.parameters or "{}", is_strict=tool.strict)
    if "object" not in get_types(document):
        raise KeywordError("type", "#", 'must be "object"')
    if not describes_members(document):
        document.setdefault("additionalProperties", False)  # The tool takes no arguments.
    return document | {"type": "object"}


def _build_root_grammar(spec: OutputSpec, tools: list[Tool]) -> str:
    """Return the Lark grammar of the whole output.

    A lazy rule ends at its first match, and takes priority over any longer lexeme.
    """
    rules = {"ANY": ANY_TEXT, "GAP": r"/[ \n]{1,2}/", "TEXT": "ANY"}
    trigger, channels = format_alternatives(spec.triggers), spec.model_format.channels
    if channels:  # The header determines the meaning of the text.
        rules["TEXT"] += f" & ~(ANY {format_literal(channels.message_separator)} ANY)"
    else:
        if spec.reasoning_state is ReasoningState.MAY_OPEN:
            reasoning_opening = format_alternatives(spec.model_format.reasoning.openings)
            rules["TEXT"] += f" & ~({reasoning_opening} ANY)"
        if spec.tools and (spec.is_anchored or not tools):
            trigger_prefix = r"/[ \n]*/" if spec.is_anchored else "ANY"
            rules["TEXT"] += f" & ~({trigger_prefix} {trigger} ANY)"

    is_call_required = spec.tools and spec.tools.required
    header = format_literal(channels.format_header(channels.answer_channel)) if channels else ""
    answer = f"{header} {'@answer' if spec.output_format else 'TEXT?'}"
    answers = [] if is_call_required else [answer]
    if tools:
        rules |= _build_call_rules(spec, tools)
        allows_text = not (spec.output_format or is_call_required)
        if is_call_required or spec.is_anchored:
            # This is one lexeme, because the lexer does not backtrack once TEXT has matched GAP.
            gap = "GAP? " if allows_text or channels else ""
            rules["OPENING"] = gap + format_alternatives(spec.openings)
            answers.append("OPENING calls")
        else:
            for index, text in enumerate(spec.triggers):
                rules[f"preamble{index}[lazy]"] = f"TEXT {format_literal(text)}"
                suffixes = (item[len(text) :] for item in spec.openings if item.startswith(text))
                answers.append(f"preamble{index} {format_alternatives(suffixes)} calls")
        if channels and allows_text:
            header = format_literal(channels.format_header(channels.preamble_channel))
            rules["preamble[lazy]"] = f"{header} ANY {format_literal(channels.message_separator)}"
            answers.append(f"preamble (OPENING calls | {answer})")
    rules["answer"] = " | ".join(answers)
    return format_rules(rules | _build_start_rules(spec))


def _build_call_rules(spec: OutputSpec, tools: list[Tool]) -> dict[str, str]:
    model_format = spec.model_format
    suffix = format_literal(model_format.arguments_suffix)
    rules = {
        "call": " | ".join(
            f"{format_alternatives(tool.name + text for text in model_format.name_suffixes)} "
            f"@tool{index} {suffix}"
            for index, tool in enumerate(tools)
        ),
        "calls": "call",
    }
    if model_format.call_separators:
        separator = format_alternatives(model_format.call_separators)
        # Any text but another call ends the output. If only a call could follow, a model that
        # would otherwise continue in prose would generate calls indefinitely.
        rules["REST"] = f"ANY & ~({separator} ANY)"
        rules["calls"] += f" ({separator} call)* REST?" if spec.call_separators else " REST?"
    return rules


def _build_start_rules(spec: OutputSpec) -> dict[str, str]:
    if spec.reasoning_state is ReasoningState.CLOSED:
        return {"start": "answer"}
    syntax, may_open = spec.model_format.reasoning, spec.reasoning_state is ReasoningState.MAY_OPEN
    opening = format_alternatives(syntax.openings) if may_open else ""
    return {
        "start": "reasoning GAP? answer" + (" | answer" if may_open else ""),
        "reasoning[lazy]": f"{opening} ANY {format_literal(syntax.closing)}",
    }


def _build_answer_definition(output_format: OutputFormat) -> Definition:
    source = output_format.source
    match output_format.kind:
        case "regex":
            from llguidance import regex_to_lark

            return {"lark_grammar": f"start: /{regex_to_lark(source, '')}/"}
        case "gbnf":
            return {"lark_grammar": convert_gbnf_to_lark(source)}
        case "choice":
            choices = format_alternatives(json.loads(source))
            return {"lark_grammar": f"start: CHOICE\nCHOICE: {choices}"}
        case _:
            return {"lark_grammar": source}
