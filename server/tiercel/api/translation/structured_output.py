"""Validates tools and output formats, and converts them to their RPC types."""

import re
from collections import Counter
from typing import Annotated, Literal, NoReturn

import msgspec
from msgspec import Meta

from tiercel.api.http.request import parse_json
from tiercel.api.translation.fields import (
    MAX_SCHEMA_BYTES,
    Json,
    encode_bounded_json,
    raise_missing_parameter,
    reject_parameter,
)
from tiercel.errors import ApiError, quote_text
from tiercel.rpc.generation import OutputFormat, Tool, ToolOptions

MAX_TOOLS = 512
ToolChoiceMode = Literal["none", "auto", "required"]

_TOOL_NAME_PATTERN = re.compile(r"[A-Za-z0-9_.:/-]{1,128}")
_OBJECT_SCHEMA = '{"type": "object"}'
_GBNF_START = re.compile(r"(?:\s|#[^\n]*+)*+[\w-]++\s*+::=")
GrammarSource = Annotated[str, Meta(max_length=MAX_SCHEMA_BYTES)]
ChoiceStrings = Annotated[list[str], Meta(min_length=1)]


def make_tool(
    name: str | None, description: str | None, schema: Json | None, strict: bool | None, param: str
) -> Tool:
    if name is None:
        raise_missing_parameter(f"{param}.name")
    if not _TOOL_NAME_PATTERN.fullmatch(name):
        raise ApiError.invalid(
            f"The tool name {quote_text(name)} must be 1 to 128 letters, digits or _ . : / -.",
            f"{param}.name",
        )
    parameters = None if schema is None else encode_bounded_json(schema, param)
    return Tool(name, description, parameters, bool(strict))


def make_tool_options(
    tools: list[Tool], mode: ToolChoiceMode, allowed_names: list[str] | None, parallel: bool | None
) -> ToolOptions | None:
    """Validate the tools. `allowed_names` restricts which may be called; None allows all."""
    if len(tools) > MAX_TOOLS:
        raise ApiError.invalid(
            f"'tools' has {len(tools)} tools; the limit is {MAX_TOOLS}.", "tools"
        )
    name_counts = Counter(tool.name for tool in tools)
    for name, count in name_counts.items():
        if count > 1:
            raise ApiError.invalid(
                f"'tools' has more than one tool named {quote_text(name)}.", "tools"
            )
    grammars = [tool.input_format.source for tool in tools if tool.input_format]
    if sum(map(len, [*grammars, *(tool.parameters or "" for tool in tools)])) > MAX_SCHEMA_BYTES:
        raise ApiError.invalid(f"The schemas in 'tools' exceed {MAX_SCHEMA_BYTES} bytes.", "tools")
    for name in allowed_names or ():
        if name not in name_counts:
            raise ApiError.invalid(f"'tools' has no tool named {quote_text(name)}.", "tool_choice")
    allowed = (
        [] if mode == "none" else list(name_counts) if allowed_names is None else allowed_names
    )
    if mode == "required" and not allowed:
        raise ApiError.invalid(
            "'tool_choice' requires a tool call, but no tool is allowed.", "tool_choice"
        )
    return ToolOptions(tools, allowed, mode == "required", parallel is not False) if tools else None


def reject_forced_hosted_tool(tool_type: str | None) -> NoReturn:
    name = quote_text(tool_type or "")
    reject_parameter("tool_choice", f"requires the hosted tool {name}, which this server lacks")


class SchemaFormat(msgspec.Struct, omit_defaults=True):
    name: str | None = None
    strict: bool | None = None  # Ignored: output always conforms to the schema.
    description: str | None = None
    schema: Json | None = None


class ResponseFormat(SchemaFormat, kw_only=True):
    """Chat completions nest the schema's fields under `json_schema`; the other APIs do not."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: SchemaFormat | None = None

    def to_output_format(self, param: str) -> OutputFormat | None:
        if self.type == "text":
            return None
        schema = (self.json_schema or self).schema
        if self.type == "json_object" and not schema:  # llama-server takes a schema here too.
            return OutputFormat("json_schema", _OBJECT_SCHEMA, param)
        if schema is None:
            raise_missing_parameter(
                f"{param}.json_schema.schema" if self.json_schema else f"{param}.schema"
            )
        return OutputFormat("json_schema", encode_bounded_json(schema, param), param)

    def format_instructions(self, param: str) -> str:
        """Return prompt text with the schema, since a grammar does not convey what fields mean."""
        if self.type != "json_schema" or not (output := self.to_output_format(param)):
            return ""
        description = (self.json_schema or self).description
        return (
            f"Answer with JSON that fits this schema:\n{output.source}\n{description or ''}".strip()
        )


class StructuredOutputs(msgspec.Struct, forbid_unknown_fields=True):
    """Extensions to every API, with vLLM's field names."""

    json: Json | GrammarSource | None = None
    regex: GrammarSource | None = None
    choice: ChoiceStrings | None = None
    grammar: GrammarSource | None = None  # Lark or GBNF
    json_object: bool | None = None
    # The output always has fixed whitespace and only the declared properties.
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None
    disable_fallback: bool | None = None
    # Declared only so that they can be rejected.
    whitespace_pattern: str | None = None
    structural_tag: str | None = None

    def to_output_formats(self, param_prefix: str, json_name: str = "json") -> list[OutputFormat]:
        if self.whitespace_pattern or self.structural_tag:
            name = "structural_tag" if self.structural_tag else "whitespace_pattern"
            reject_parameter(param_prefix + name)
        formats = []
        if self.json_object:
            formats.append(
                OutputFormat("json_schema", _OBJECT_SCHEMA, f"{param_prefix}json_object")
            )
        if (schema := self.json) is not None:
            schema = parse_json(schema, Json) if isinstance(schema, str) else schema
            param = param_prefix + json_name
            formats.append(OutputFormat("json_schema", encode_bounded_json(schema, param), param))
        if self.regex is not None:
            formats.append(OutputFormat("regex", self.regex, f"{param_prefix}regex"))
        if self.choice is not None:
            param = f"{param_prefix}choice"
            formats.append(OutputFormat("choice", encode_bounded_json(self.choice, param), param))
        if self.grammar is not None:
            is_gbnf = _GBNF_START.match(self.grammar)
            formats.append(
                OutputFormat("gbnf" if is_gbnf else "lark", self.grammar, f"{param_prefix}grammar")
            )
        return formats
