"""Tools and tool choices, in the format that chat, Responses and Realtime share."""

from collections.abc import Iterator
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from tiercel.api.translation.fields import Json, raise_missing_parameter, reject_parameter
from tiercel.api.translation.structured_output import (
    MAX_TOOLS,
    ToolChoiceMode,
    make_tool,
    make_tool_options,
    reject_forced_hosted_tool,
)
from tiercel.errors import quote_text
from tiercel.rpc.generation import (
    CUSTOM_TOOL_ARGUMENT,
    OutputFormat,
    Tool,
    ToolOptions,
    qualify_tool_name,
)

# The prefixes of the types of tools that OpenAI's servers run. The model is not offered these.
_HOSTED_TYPES = (
    *("web_search", "file_search", "code_interpreter", "image_generation", "mcp"),
    *("tool_search", "programmatic_tool_calling", "clock", "video_read"),
)
_CUSTOM_TOOL_SCHEMA = {
    "type": "object",
    "properties": {CUSTOM_TOOL_ARGUMENT: {"type": "string"}},
    "required": [CUSTOM_TOOL_ARGUMENT],
    "additionalProperties": False,
}
_MAX_GRAMMAR_CHARACTERS = 2**16


class InputGrammar(msgspec.Struct, kw_only=True, omit_defaults=True):
    syntax: Literal["lark", "regex"] | None = None
    definition: Annotated[str, Meta(max_length=_MAX_GRAMMAR_CHARACTERS)] | None = None


class InputFormat(InputGrammar, kw_only=True):
    """Chat completions nest the grammar's fields under `grammar`; the Responses API does not."""

    type: Literal["text", "grammar"]
    grammar: InputGrammar | None = None

    def to_output_format(self, param: str) -> OutputFormat | None:
        if self.type == "text":
            return None
        grammar = self.grammar or self
        if grammar.syntax is None or grammar.definition is None:
            raise_missing_parameter(f"{param}.{'definition' if grammar.syntax else 'syntax'}")
        return OutputFormat(grammar.syntax, grammar.definition, param)


class ToolDefinition(msgspec.Struct, kw_only=True, omit_defaults=True):
    name: str | None = None
    description: str | None = None
    parameters: Json | None = None  # of a function
    strict: bool | None = None
    format: InputFormat | None = None  # of a custom tool


class ToolParam(ToolDefinition, kw_only=True):
    """Chat completions nest a tool's fields under its type's name; the other APIs do not."""

    type: str | None = None
    function: ToolDefinition | None = None
    custom: ToolDefinition | None = None
    tools: "ToolList | None" = None  # of a namespace

    @property
    def is_hosted(self) -> bool:
        return (self.type or "").startswith(_HOSTED_TYPES)

    def get_name(self, param: str) -> str:
        name = (self.function or self.custom or self).name
        return name or raise_missing_parameter(f"{param}.name")

    def iter_tools(self, param: str) -> Iterator[Tool]:
        if self.type != "namespace":
            yield from () if self.is_hosted else [self._convert_tool(param)]
            return
        namespace = make_tool(self.name, None, None, None, param).name
        for index, member in enumerate(self.tools or ()):
            tool = member._convert_tool(f"{param}.tools[{index}]")
            tool.name, tool.namespace = qualify_tool_name(namespace, tool.name), namespace
            if index == 0 and self.description:
                summary = f"About the tools named {qualify_tool_name(namespace, '*')}: "
                tool.description = _join_paragraphs(tool.description, summary + self.description)
            yield tool

    def _convert_tool(self, param: str) -> Tool:
        if self.type not in (None, "function", "custom"):
            reason = f"is {quote_text(self.type or '')}; use a function or a custom tool"
            reject_parameter(f"{param}.type", reason)
        definition = self.function or self.custom or self
        if definition is not self:
            param += ".function" if self.function else ".custom"
        name, description = definition.name, definition.description
        if self.type != "custom":
            return make_tool(name, description, definition.parameters, definition.strict, param)
        tool = make_tool(name, description, _CUSTOM_TOOL_SCHEMA, True, param)
        tool.is_custom = True
        if definition.format and (grammar := definition.format.to_output_format(f"{param}.format")):
            rule = f"'{CUSTOM_TOOL_ARGUMENT}' must match this {grammar.kind} grammar:\n"
            tool.description = _join_paragraphs(description, rule + grammar.source)
            tool.input_format = grammar
        return tool


ToolList = Annotated[list[ToolParam], Meta(max_length=MAX_TOOLS)]


class AllowedTools(msgspec.Struct):
    mode: Literal["auto", "required"]
    tools: ToolList


class ToolChoice(ToolParam, kw_only=True):
    """One tool or namespace or, if `type` is `allowed_tools`, a list of them."""

    namespace: str | None = None
    mode: Literal["auto", "required"] | None = None
    allowed_tools: AllowedTools | None = None


def convert_tools(
    tool_params: list[ToolParam] | None,
    choice: ToolChoiceMode | ToolChoice | None,
    parallel: bool | None,
) -> ToolOptions | None:
    tool_params = tool_params or []
    tools = [
        tool
        for index, tool_param in enumerate(tool_params)
        for tool in tool_param.iter_tools(f"tools[{index}]")
    ]
    if not isinstance(choice, ToolChoice):
        if choice == "required" and not tools and tool_params and tool_params[0].is_hosted:
            reject_forced_hosted_tool(tool_params[0].type)
        return make_tool_options(tools, choice or "auto", None, parallel)
    if choice.is_hosted:
        reject_forced_hosted_tool(choice.type)
    if choice.type != "allowed_tools":  # A named tool is called exactly once.
        names = _resolve_names(choice, tools[:MAX_TOOLS], choice.namespace)
        return make_tool_options(tools, "required", names, False)
    subset = choice.allowed_tools or choice
    names = [
        name
        for selected in subset.tools or ()
        if not selected.is_hosted
        for name in _resolve_names(selected, tools[:MAX_TOOLS], None)
    ]
    return make_tool_options(tools, subset.mode or "auto", list(dict.fromkeys(names)), parallel)


def _resolve_names(selected: ToolParam, tools: list[Tool], namespace: str | None) -> list[str]:
    """Return the names under which the model calls `selected`, or else the unknown name."""
    name = qualify_tool_name(namespace, selected.get_name("tool_choice"))
    if selected.type == "namespace":
        return [tool.name for tool in tools if tool.namespace == name] or [name]
    if any(tool.name == name for tool in tools):
        return [name]
    return [tool.name for tool in tools if tool.local_name == name] or [name]


def _join_paragraphs(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))
