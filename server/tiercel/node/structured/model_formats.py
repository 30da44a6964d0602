"""The tool call and reasoning syntax of each model family, and its detection in a chat template.

An entry of `_FORMATS` defines both the grammar and the output parser for its family.
"""

import enum
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import msgspec

from tiercel.node.structured.argument_syntax import LiteralSyntax, TaggedSyntax
from tiercel.rpc.generation import ToolCall


@dataclass(frozen=True)
class ReasoningSyntax:
    """The markers around the reasoning block, which starts the output."""

    opening: str
    closing: str
    padded_closing: str  # `closing` with the whitespace that the model writes around it
    tags: tuple[str, ...] = ()  # control tokens that stay tokens in an assistant message
    leading_whitespace: str = ""  # may precede `opening`
    is_replayed_in_content: bool = False  # if the template does not read `reasoning_content`
    is_repeatable: bool = False  # if further blocks may interrupt an answer that is plain text

    @property
    def openings(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([self.opening, self.leading_whitespace + self.opening]))


@dataclass(frozen=True)
class ChannelSyntax:
    """The headers of an output that is a sequence of messages, each in a named channel."""

    header_prefix: str
    header_suffix: str
    answer_channel: str
    preamble_channel: str  # for text that precedes a tool call
    message_separator: str

    def format_header(self, channel: str) -> str:
        return self.header_prefix + channel + self.header_suffix


class CallText(enum.Enum):
    """How a template must be given the text that accompanies an earlier tool call."""

    SAME_MESSAGE = enum.auto()
    PRECEDING_MESSAGE = enum.auto()  # the template would render it after the call's result
    JOINED_WITH_REASONING = enum.auto()  # the template rejects a call that has both


THINK_TAGS = ReasoningSyntax("<think>", "</think>", "\n</think>\n\n", ("<think>", "</think>"))
_THINK_BRACKETS = ReasoningSyntax(
    "[THINK]",
    "[/THINK]",
    "[/THINK]",
    ("[THINK]", "[/THINK]"),
    is_replayed_in_content=True,
    is_repeatable=True,
)
_THOUGHT_CHANNEL = ReasoningSyntax(
    "<|channel>thought", "<channel|>", "\n<channel|>", ("<|channel>", "<channel|>")
)


@dataclass(frozen=True)
class ModelFormat:
    """The syntax of a model's reasoning and tool calls.

    calls = opening call (call_separator call)* closing
    call  = name name_suffix arguments arguments_suffix

    A tuple of markers lists the accepted spellings. Its first item is used in prompts.
    """

    name: str
    template_pattern: str  # matches the source of a chat template that uses this format
    triggers: tuple[str, ...]  # text that commits the model to a call; prefixes of `openings`
    openings: tuple[str, ...]
    call_separators: tuple[str, ...]  # empty if an output has at most one call
    name_suffixes: tuple[str, ...] = ('", "arguments": ',)  # "" if a tag follows the name
    arguments: TaggedSyntax | LiteralSyntax | None = None  # None is a JSON object
    arguments_suffix: str = ""
    closing: str = ""
    results_prefix: str = ""  # a special token that the model generates after its last call
    reasoning: ReasoningSyntax = THINK_TAGS
    channels: ChannelSyntax | None = None
    is_anchored: bool = False  # calls must start the answer; a later trigger is plain text

    # The remaining fields describe what the family's templates need to render earlier calls.
    call_text: CallText = CallText.SAME_MESSAGE
    one_call_per_message: bool = False
    needs_adjacent_results: bool = False  # a result is attributed to the call just before it
    needs_short_ids: bool = False  # call ids must have nine alphanumeric characters
    needs_descriptions: bool = False  # every tool must have a description
    has_tool_role: bool = False  # results have their own role, even if calls are message text

    @property
    def markup(self) -> str:
        """Text that contains every special token that the output parser must see."""
        return "\n".join(
            [
                *(*self.openings, *self.call_separators, *self.name_suffixes),
                *(self.arguments.markers if self.arguments else ()),
                *(self.arguments_suffix, self.closing, self.results_prefix),
                *(self.reasoning.opening, self.reasoning.closing),
            ]
        )

    @property
    def name_end_pattern(self) -> re.Pattern[str]:
        return re.compile("|".join(re.escape(suffix) or "(?=<)" for suffix in self.name_suffixes))

    def format_calls(self, calls: Sequence[ToolCall]) -> str:
        bodies = (
            call.name
            + self.name_suffixes[0]
            + self._format_arguments(call.arguments)
            + self.arguments_suffix
            for call in calls
        )
        separators = self.call_separators or (self.reasoning.closing + self.openings[0],)
        return self.openings[0] + separators[0].join(bodies) + self.closing

    def skip_answer_header(self) -> "ModelFormat":
        """Return the format of an output whose prompt already has the answer's channel header."""
        if not self.channels:
            return self
        separator = self.channels.message_separator
        openings = (separator + self.openings[0],)
        return replace(
            self, channels=None, is_anchored=False, triggers=(separator,), openings=openings
        )

    def _format_arguments(self, arguments: str) -> str:
        """Convert the JSON in `arguments`. Invalid JSON, as from a truncated call, is unchanged."""
        if self.arguments:
            with suppress(ValueError):
                decoded = msgspec.json.decode(arguments or "{}", type=dict)
                return self.arguments.format_arguments(decoded)
        return arguments


_NAME_PREFIX = '{"name": "'
_TYPED_NAME_PREFIX = '{"type": "function", "name": "'
_HARMONY_SEPARATOR = "<|end|><|start|>assistant"
_HARMONY_OPENINGS = ("<|channel|>commentary to=functions.", "to=functions.")

HERMES = ModelFormat(
    name="Hermes",
    template_pattern="<tool_call>",
    triggers=("<tool_call>",),
    openings=("<tool_call>\n" + _NAME_PREFIX,),
    arguments_suffix="}\n</tool_call>",
    call_separators=("\n<tool_call>\n" + _NAME_PREFIX,),
)
# The first match is used. Qwen XML and GLM precede Hermes because they also use its tags.
_FORMATS = (
    ModelFormat(
        name="Qwen XML",
        template_pattern="<parameter=",
        triggers=("<tool_call>",),
        openings=("<tool_call>\n<function=",),
        name_suffixes=(">\n",),
        arguments=TaggedSyntax(
            key_prefix="<parameter=",
            key_suffix=">\n",
            value_suffix="\n</parameter>",
            padding="\n",
            terminator="</function>",
            has_python_constants=True,
        ),
        arguments_suffix="\n</tool_call>",
        call_separators=("\n<tool_call>\n<function=", "\n\n<tool_call>\n<function="),
    ),
    ModelFormat(
        name="GLM-4.5",
        template_pattern=r"</arg_key>(\n|\\n)",
        triggers=("<tool_call>",),
        openings=("<tool_call>",),
        name_suffixes=("\n",),
        arguments=TaggedSyntax(
            key_prefix="<arg_key>",
            key_suffix="</arg_key>\n<arg_value>",
            value_suffix="</arg_value>",
            padding="\n",
            terminator="</tool_call>",
        ),
        call_separators=("\n<tool_call>",),
        results_prefix="<|observation|>",
        reasoning=replace(THINK_TAGS, padded_closing="</think>\n", leading_whitespace="\n"),
    ),
    ModelFormat(
        name="GLM-4.7",
        template_pattern="<arg_key>",
        triggers=("<tool_call>",),
        openings=("<tool_call>",),
        name_suffixes=("",),
        arguments=TaggedSyntax(
            key_prefix="<arg_key>",
            key_suffix="</arg_key><arg_value>",
            value_suffix="</arg_value>",
            padding="",
            terminator="</tool_call>",
        ),
        call_separators=("<tool_call>", "\n<tool_call>"),
        results_prefix="<|observation|>",
        reasoning=replace(THINK_TAGS, padded_closing="</think>"),
    ),
    HERMES,
    ModelFormat(
        name="Llama 3",
        template_pattern=r"<\|start_header_id\|>ipython",
        triggers=("<|python_tag|>", _NAME_PREFIX, _TYPED_NAME_PREFIX),
        openings=(
            "<|python_tag|>" + _NAME_PREFIX,
            "<|python_tag|>" + _TYPED_NAME_PREFIX,
            _NAME_PREFIX,
            _TYPED_NAME_PREFIX,
        ),
        name_suffixes=('", "parameters": ',),
        arguments_suffix="}",
        call_separators=("; " + _NAME_PREFIX,),
        is_anchored=True,
        one_call_per_message=True,
    ),
    ModelFormat(
        name="Mistral",
        template_pattern=r"\[ARGS\]",
        triggers=("[TOOL_CALLS]",),
        openings=("[TOOL_CALLS]",),
        name_suffixes=("[ARGS]",),
        call_separators=("[TOOL_CALLS]",),
        reasoning=_THINK_BRACKETS,
        needs_short_ids=True,
    ),
    ModelFormat(
        name="Mistral 7B",
        template_pattern=r"\[TOOL_CALLS\]",
        triggers=("[TOOL_CALLS]",),
        openings=("[TOOL_CALLS] [" + _NAME_PREFIX, "[TOOL_CALLS][" + _NAME_PREFIX),
        arguments_suffix="}",
        call_separators=(", " + _NAME_PREFIX,),
        closing="]",
        needs_short_ids=True,
    ),
    ModelFormat(
        name="Granite 3",
        template_pattern=r"<\|tool_call\|> followed by a JSON list",
        # Granite 3.1 generates the second, although its template asks for the first.
        triggers=("<|tool_call|>", "<tool_call>"),
        openings=("<|tool_call|>[" + _NAME_PREFIX, "<tool_call>[" + _NAME_PREFIX),
        arguments_suffix="}",
        call_separators=(", " + _NAME_PREFIX,),
        closing="]",
        has_tool_role=True,
    ),
    ModelFormat(
        name="Gemma 4",
        template_pattern=r"<\|tool_call>call:",
        triggers=("<|tool_call>",),
        openings=("<|tool_call>call:",),
        name_suffixes=("{",),
        arguments=LiteralSyntax(
            quotes=('<|"|>',),
            has_escapes=False,
            assignment=":",
            key_separator=":",
            item_separator=",",
            terminator="}",
            has_bare_nested_keys=True,
            prefers_python_constants=False,
        ),
        arguments_suffix="<tool_call|>",
        call_separators=("<|tool_call>call:",),
        results_prefix="<|tool_response>",
        reasoning=_THOUGHT_CHANNEL,
        call_text=CallText.PRECEDING_MESSAGE,
    ),
    ModelFormat(
        name="LFM2",
        template_pattern=r"<\|tool_call_start\|>|List of tools: (\[|<\|tool_list_start\|>)",
        triggers=("<|tool_call_start|>",),
        openings=("<|tool_call_start|>[",),
        name_suffixes=("(",),
        arguments=LiteralSyntax(
            quotes=('"', "'"),
            has_escapes=True,
            assignment="=",
            key_separator=": ",
            item_separator=", ",
            terminator=")",
            has_bare_nested_keys=False,
            prefers_python_constants=True,
        ),
        call_separators=(", ",),
        closing="]<|tool_call_end|>",
        has_tool_role=True,
    ),
    ModelFormat(
        name="Harmony",
        template_pattern=r"<\|channel\|>analysis<\|message\|>",
        triggers=_HARMONY_OPENINGS,
        openings=_HARMONY_OPENINGS,
        name_suffixes=tuple(
            f"{channel}{content_type}<|message|>"
            for channel in ("", "<|channel|>commentary")
            for content_type in (" <|constrain|>json", "<|constrain|>json", " json", "")
        ),
        call_separators=(),
        reasoning=ReasoningSyntax(
            "<|channel|>analysis<|message|>", _HARMONY_SEPARATOR, _HARMONY_SEPARATOR
        ),
        channels=ChannelSyntax(
            header_prefix="<|channel|>",
            header_suffix="<|message|>",
            answer_channel="final",
            preamble_channel="commentary",
            message_separator=_HARMONY_SEPARATOR,
        ),
        is_anchored=True,
        call_text=CallText.JOINED_WITH_REASONING,
        one_call_per_message=True,
        needs_adjacent_results=True,
        needs_descriptions=True,
    ),
)

# Tags that many models generate. They are not escaped in a replayed or prefilled assistant message.
ASSISTANT_TAGS = frozenset({*THINK_TAGS.tags, "<tool_call>", "</tool_call>"})
# These enclose a tool result if the template has no syntax for one.
TOOL_RESPONSE, END_TOOL_RESPONSE = "<tool_response>", "</tool_response>"


def detect_format(template_source: str) -> ModelFormat | None:
    """Return the format of a chat template's tool calls, or None if it has no supported one."""
    if not re.search(r"\btools\b", template_source):
        return None
    return next(
        (entry for entry in _FORMATS if re.search(entry.template_pattern, template_source)), None
    )


def detect_reasoning(template_source: str, model_format: ModelFormat) -> ReasoningSyntax | None:
    """Return the reasoning syntax of a chat template, or None if it has no supported one.

    A template can have reasoning without tools, or with the tools of another family.
    """
    for syntax in (model_format.reasoning, THINK_TAGS, _THINK_BRACKETS, _THOUGHT_CHANNEL):
        if syntax.opening in template_source or syntax.closing in template_source:
            return syntax
    return None


def build_tool_instructions(tools: Sequence[object]) -> str:
    """Return a system prompt that asks for HERMES calls, for a template without tool support."""
    tool_lines = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    example = HERMES.format_calls([ToolCall("", "function_name", '{"argument": "value"}')])
    return (
        f"You can call these functions:\n<tools>\n{tool_lines}\n</tools>\n\n"
        f"To call one, write:\n{example}\n"
        "Its result comes back between <tool_response> tags. If none is needed, answer directly."
    )
