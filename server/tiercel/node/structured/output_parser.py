"""Incrementally splits generated text into reasoning, answer text and tool calls."""

import secrets
from collections.abc import Callable, Iterable, Sequence

from tiercel.node.structured.argument_syntax import LiteralSyntax, TaggedSyntax
from tiercel.node.structured.arguments_parser import (
    ArgumentsParser,
    JsonArgumentsParser,
    LiteralArgumentsParser,
    TaggedArgumentsParser,
)
from tiercel.node.structured.output_spec import OutputSpec, ReasoningState
from tiercel.rpc.common import Message
from tiercel.rpc.generation import ReasoningDelta, ToolCallDelta, ToolCallStart

_WHITESPACE = " \n"
_MAX_GAP_LENGTH = 2  # whitespace after the reasoning block; equals the grammar's GAP
# No state reacts to further whitespace once the buffer is this much whitespace.
_MAX_SCANNED_WHITESPACE = 64


class OutputParser:
    """A state machine. Each state is a method that consumes a prefix of the buffer.

    A state returns the next state, or None to wait for more text. Whitespace next to a marker is
    part of the markup, and is dropped.
    """

    def __init__(
        self,
        spec: OutputSpec,
        choice_index: int,
        emit: Callable[[Message], None],
        emit_answer: Callable[[str], None],
    ) -> None:
        self._spec, self._choice_index = spec, choice_index
        self._format, self._reasoning = spec.model_format, spec.model_format.reasoning
        self._emit, self._emit_answer = emit, emit_answer
        self.call_count = 0
        self.is_complete = False  # the last tool call has ended, so generation can stop
        self._buffer = ""
        self._deferred_whitespace: list[str] = []  # follows the buffer
        self._is_final = self._has_reasoning_text = self._is_answer_interrupted = False
        # The markers that are recognized within the answer. Formatted output may quote any marker.
        self._answer_triggers = (
            spec.triggers if spec.allows_tool_calls and not spec.is_anchored else ()
        )
        self._repeated_tags: tuple[str, ...] = ()
        if self._reasoning.is_repeatable and spec.allows_reasoning and not spec.output_format:
            self._repeated_tags = self._reasoning.opening, self._reasoning.closing
        self._arguments_parser: ArgumentsParser = JsonArgumentsParser()
        self._state: Callable[[], object] = {
            ReasoningState.CLOSED: self._parse_answer_start,
            ReasoningState.MAY_OPEN: self._parse_reasoning_start,
            ReasoningState.OPEN: self._parse_reasoning,
        }[spec.reasoning_state]
        if self._format.channels and spec.reasoning_state is ReasoningState.CLOSED:
            self._state = self._parse_reasoning_start  # Any message can be in that channel.

    @property
    def in_reasoning(self) -> bool:
        return self._state == self._parse_reasoning

    @property
    def in_channel_header(self) -> bool:
        return self._state == self._parse_channel_header

    @property
    def in_tool_calls(self) -> bool:
        if self.call_count:
            return True
        return self._state in (self._parse_call_opening, self._parse_call_name)

    def feed(self, text: str, *, final: bool = False) -> None:
        is_long_gap = len(self._buffer) > _MAX_SCANNED_WHITESPACE and self._buffer.isspace()
        if is_long_gap and not final and not text.strip(_WHITESPACE):
            # Scanning the whole run of whitespace for each token would take quadratic time.
            self._deferred_whitespace.append(text)
            return
        self._buffer += "".join(self._deferred_whitespace) + text
        self._deferred_whitespace.clear()
        self._is_final = final
        while callable(state := self._state()):
            self._state = state

    def _parse_reasoning_start(self) -> object:
        openings = self._reasoning.openings
        if self._consume_prefix(openings):
            return self._parse_reasoning
        return None if self._is_partial_marker(self._buffer, openings) else self._parse_answer_start

    def _parse_reasoning(self) -> object:
        if not self._has_reasoning_text:
            self._buffer = self._buffer.lstrip(_WHITESPACE)
        markers = self._repeated_tags or (self._reasoning.closing,)
        if self._is_answer_interrupted:  # The grammar is still in the answer, and allows a call.
            markers += self._answer_triggers
        text, has_marker = self._consume_until(markers)
        if text:
            self._has_reasoning_text = True
            self._emit(ReasoningDelta(self._choice_index, text))
        if not has_marker:
            return None
        if self._consume_prefix([self._reasoning.closing]):
            return self._parse_answer if self._is_answer_interrupted else self._parse_reasoning_end
        is_nested_opening = self._consume_prefix(self._repeated_tags)
        return self._parse_reasoning if is_nested_opening else self._parse_call_opening

    def _parse_reasoning_end(self) -> object:
        gap_length = len(self._buffer) - len(self._buffer.lstrip(_WHITESPACE))
        if gap_length == len(self._buffer) < _MAX_GAP_LENGTH and not self._is_final:
            return None
        self._consume(min(gap_length, _MAX_GAP_LENGTH))
        return self._parse_reasoning_start if self._format.channels else self._parse_answer_start

    def _parse_answer_start(self) -> object:
        if self._spec.allows_tool_calls and self._spec.is_anchored:
            text = self._buffer.lstrip(_WHITESPACE)
            if text.startswith(self._spec.triggers):
                return self._parse_call_opening
            if self._is_partial_marker(text, self._spec.triggers):
                return None
        return self._parse_channel_header if self._format.channels else self._parse_answer

    def _parse_channel_header(self) -> object:
        """Skip a header. Without a grammar, the model may write any header or none."""
        channels, text = self._format.channels, self._buffer.lstrip(_WHITESPACE)
        assert channels
        if text.startswith(channels.header_prefix):
            _, header_suffix, remainder = text.partition(channels.header_suffix)
            if not header_suffix:
                return None
            self._buffer = remainder
        elif self._is_partial_marker(text, [channels.header_prefix]):
            return None
        return self._parse_answer if self._spec.output_format else self._parse_channel_text

    def _parse_channel_text(self) -> object:
        assert self._format.channels
        separator = self._format.channels.message_separator
        text, has_marker = self._consume_until([separator])
        if text:
            self._emit_answer(text)
        if not has_marker:
            return None
        self._consume(len(separator))
        return self._parse_reasoning_start

    def _parse_answer(self) -> object:
        unparsed = self._buffer
        if markers := self._answer_triggers + self._repeated_tags:
            text, has_marker = self._consume_until(markers)
        else:
            text, has_marker = self._consume(len(self._buffer)), False
        if has_tag := self._buffer.startswith(self._repeated_tags):
            text = unparsed.removesuffix(self._buffer)  # The whitespace separates two words.
        if text:
            self._emit_answer(text)
        if not has_tag:
            return self._parse_call_opening if has_marker else None
        self._is_answer_interrupted = True
        is_opening = self._buffer.startswith(self._reasoning.opening)
        self._consume_prefix(self._repeated_tags)
        return self._parse_reasoning if is_opening else self._parse_answer

    def _parse_call_opening(self) -> object:
        self._buffer = self._buffer.lstrip(_WHITESPACE)
        return self._parse_call_name if self._consume_prefix(self._spec.openings) else None

    def _parse_call_name(self) -> object:
        if not (match := self._format.name_end_pattern.search(self._buffer)):
            return None
        name = self._consume(match.end())[: match.start()]
        call_id = f"call_{secrets.token_hex(12)}"
        self._emit(ToolCallStart(self._choice_index, self.call_count, call_id, name))
        self.call_count += 1
        self._arguments_parser = self._create_arguments_parser(name)
        return self._parse_call_arguments

    def _create_arguments_parser(self, tool_name: str) -> ArgumentsParser:
        match self._format.arguments:
            case TaggedSyntax() as syntax:
                return TaggedArgumentsParser(syntax, self._spec.tagged_values.get(tool_name, {}))
            case LiteralSyntax() as syntax:
                return LiteralArgumentsParser(syntax)
        return JsonArgumentsParser()

    def _parse_call_arguments(self) -> object:
        json_text, self._buffer = self._arguments_parser.parse_prefix(self._buffer)
        if json_text:
            self._emit(ToolCallDelta(self._choice_index, self.call_count - 1, json_text))
        return self._parse_call_end if self._arguments_parser.is_closed else None

    def _parse_call_end(self) -> object:
        separators = [self._format.arguments_suffix + text for text in self._spec.call_separators]
        if self._consume_prefix(separators):
            return self._parse_call_name
        self.is_complete = not any(text.startswith(self._buffer) for text in separators)
        return None

    def _consume_prefix(self, markers: Iterable[str]) -> bool:
        """Consume the first of `markers` that starts the buffer, and return whether one does."""
        for marker in markers:
            if self._buffer.startswith(marker):
                self._consume(len(marker))
                return True
        return False

    def _consume(self, count: int) -> str:
        consumed, self._buffer = self._buffer[:count], self._buffer[count:]
        return consumed

    def _consume_until(self, markers: Sequence[str]) -> tuple[str, bool]:
        """Consume the text that cannot be part of a marker. Also return whether one follows."""
        if starts := [start for start in map(self._buffer.find, markers) if start >= 0]:
            return self._consume(min(starts)).rstrip(_WHITESPACE), True
        end = len(self._buffer)
        for marker in markers:
            start = self._buffer.find(marker[0], max(0, len(self._buffer) - len(marker)))
            while start >= 0 and not marker.startswith(self._buffer[start:]):
                start = self._buffer.find(marker[0], start + 1)
            if start >= 0:
                end = min(end, start)
        if self._is_final:
            return self._consume(len(self._buffer)), False
        return self._consume(len(self._buffer[:end].rstrip(_WHITESPACE))), False

    def _is_partial_marker(self, text: str, markers: Iterable[str]) -> bool:
        return not self._is_final and any(marker.startswith(text) for marker in markers)
