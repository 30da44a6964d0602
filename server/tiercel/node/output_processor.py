"""Converts the tokens of one choice to stream events."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from tiercel.node._detokenizer import Detokenizer, StopStrings
from tiercel.node.delayed_stop import DelayedStopDetokenizer
from tiercel.node.structured.output_parser import OutputParser
from tiercel.node.structured.output_spec import OutputSpec
from tiercel.node.token_decoder import END_OF_TEXT, DecodeToken, TokenDecoder
from tiercel.rpc.common import Message
from tiercel.rpc.generation import (
    ChoiceFinished,
    PromptLogprobs,
    ScoredToken,
    TextDelta,
    TokenLogprob,
)

TopLogprobs = list[tuple[int, float]]
_FinishReason = Literal["stop", "length"]
_AnyDetokenizer = Detokenizer | DelayedStopDetokenizer
_NO_STOP_STRINGS = StopStrings(())


@dataclass(frozen=True)
class TextOptions:
    """What the choices of one request share."""

    stop_strings: StopStrings
    top_logprob_count: int | None  # None for no logprobs; the engine may return more than this
    delays_stop_strings: bool = False  # until `enable_stop_strings` is called
    includes_stop_string: bool = False


class EchoedPrompt:
    """A prompt that is decoded on first use, once for all of its choices."""

    def __init__(self, decoder: TokenDecoder, tokens: list[int]) -> None:
        self._decoder, self.tokens = decoder, tokens

    @cached_property
    def text_and_offsets(self) -> tuple[str, list[int]]:
        detokenizer = Detokenizer(_NO_STOP_STRINGS)
        decode_token = self._decoder.create_stream(frozenset(), at_text_start=True)
        parts, offsets = [], []
        for token in self.tokens:
            offsets.append(detokenizer.decoded_length)
            parts.append(detokenizer.push_bytes(decode_token(token)))
        parts.append(_flush_text(detokenizer, decode_token))
        return "".join(parts), offsets


class OutputProcessor:
    """Emits a choice as plain text. `decode_token` is a stream from `decoder`, for this choice."""

    def __init__(
        self,
        index: int,
        decoder: TokenDecoder,
        decode_token: DecodeToken,
        emit: Callable[[Message], None],
        options: TextOptions,
    ) -> None:
        self.index, self._emit, self._options = index, emit, options
        self._get_token_bytes, self._decode_token = decoder.get_token_bytes, decode_token
        detokenizer_type = DelayedStopDetokenizer if options.delays_stop_strings else Detokenizer
        self._detokenizer: _AnyDetokenizer = detokenizer_type(options.stop_strings)
        self._echo_length = 0  # characters before the generated text
        # A logprob is sent with its token's first character, so none is sent for a stop string.
        self._pending_logprobs: deque[TokenLogprob] | None = (
            None if options.top_logprob_count is None else deque()
        )

    def enable_stop_strings(self) -> None:
        if isinstance(self._detokenizer, DelayedStopDetokenizer):
            self._detokenizer.is_matching = True

    def emit_prompt_logprobs(
        self, prompt: list[int], prompt_logprobs: list[tuple[float, TopLogprobs]], top_count: int
    ) -> None:
        """`prompt_logprobs` covers every token of `prompt` but the first."""
        get_bytes, positions = self._get_token_bytes, []
        for token, (logprob, top_logprobs) in zip(prompt[1:], prompt_logprobs, strict=True):
            scored = {token: ScoredToken(token, get_bytes(token), logprob, None)}
            for rank, (top_token, value) in enumerate(top_logprobs[:top_count], 1):
                scored[top_token] = ScoredToken(top_token, get_bytes(top_token), value, rank)
            positions.append(list(scored.values()))
        self._emit(PromptLogprobs(self.index, positions))

    def emit_prompt(
        self, prompt: EchoedPrompt, prompt_logprobs: list[tuple[float, TopLogprobs]]
    ) -> None:
        """Emit `prompt`. With logprobs, `prompt_logprobs` covers every token but the first."""
        text, offsets = prompt.text_and_offsets
        self._echo_length = len(text)
        logprobs = None
        if self._pending_logprobs is not None:
            logprobs = [
                self._create_logprob(token, logprob, top_logprobs, offset)
                for token, (logprob, top_logprobs), offset in zip(
                    prompt.tokens, [(None, []), *prompt_logprobs], offsets, strict=True
                )
            ]
        self._emit(TextDelta(self.index, text, logprobs))

    def push_token(self, token: int, logprob: float, top_logprobs: TopLogprobs) -> bool:
        """Process a generated token, and return whether generation must stop."""
        self._queue_logprob(token, logprob, top_logprobs)
        self._emit_text(self._detokenizer.push_bytes(self._decode_token(token)))
        return self._detokenizer.stopped

    def push_stop_token(self, token: int, logprob: float, top_logprobs: TopLogprobs) -> None:
        """Process a stop token, which has a logprob but no text."""
        self._queue_logprob(token, logprob, top_logprobs)
        if self._pending_logprobs:
            self._pending_logprobs[-1].is_stop_token = True

    def finish_choice(self, reason: _FinishReason) -> ChoiceFinished:
        """Emit any buffered text, and return the choice's last event."""
        detokenizer = self._detokenizer
        text = _flush_text(detokenizer, self._decode_token)
        includes_stop_string = self._options.includes_stop_string
        if includes_stop_string:
            text += detokenizer.stop_string or ""
        self._emit_text(text, flush_logprobs=includes_stop_string or not detokenizer.stopped)
        return ChoiceFinished(
            self.index, "stop" if detokenizer.stopped else reason, detokenizer.stop_string
        )

    def _queue_logprob(self, token: int, logprob: float, top_logprobs: TopLogprobs) -> None:
        if self._pending_logprobs is not None:
            offset = self._echo_length + self._detokenizer.decoded_length
            self._pending_logprobs.append(
                self._create_logprob(token, logprob, top_logprobs, offset)
            )

    def _emit_text(self, text: str, flush_logprobs: bool = False) -> None:
        logprobs = None
        if pending := self._pending_logprobs:
            logprobs, end_offset = [], self._echo_length + self._detokenizer.released_length
            while pending and (flush_logprobs or pending[0].offset < end_offset):
                logprobs.append(pending.popleft())
        if text or logprobs:
            self._emit(TextDelta(self.index, text, logprobs))

    def _create_logprob(
        self, token: int, logprob: float | None, top_logprobs: TopLogprobs, offset: int
    ) -> TokenLogprob:
        get_bytes = self._get_token_bytes
        top_logprobs = top_logprobs[: self._options.top_logprob_count]
        alternatives = [(get_bytes(top_token), value) for top_token, value in top_logprobs]
        return TokenLogprob(get_bytes(token), logprob, alternatives, offset)


class StructuredOutputProcessor(OutputProcessor):
    """Emits a choice that may have reasoning or tool calls.

    Stop strings and logprobs apply only to the answer text.
    """

    def __init__(
        self,
        index: int,
        decoder: TokenDecoder,
        decode_token: DecodeToken,
        emit: Callable[[Message], None],
        options: TextOptions,
        spec: OutputSpec,
    ) -> None:
        super().__init__(index, decoder, decode_token, emit, options)
        self._raw_detokenizer = Detokenizer(_NO_STOP_STRINGS)  # for the parser's input
        self._parser = OutputParser(spec, index, self._emit_unless_stopped, self._emit_answer)
        self._reasoning_token_count = 0
        self.reasoning_closing = spec.model_format.reasoning.padded_closing

    def has_reached_reasoning_budget(self, budget: int) -> bool:
        return self._parser.in_reasoning and self._reasoning_token_count >= budget

    def end_reasoning(self) -> None:
        self._parser.feed(self._raw_detokenizer.flush() + self.reasoning_closing)

    def push_token(self, token: int, logprob: float, top_logprobs: TopLogprobs) -> bool:
        self._queue_logprob(token, logprob, top_logprobs)
        was_in_reasoning, was_in_header = self._parser.in_reasoning, self._parser.in_channel_header
        self._parser.feed(self._raw_detokenizer.push_bytes(self._decode_token(token)))
        is_reasoning_token = was_in_reasoning or self._parser.in_reasoning
        self._reasoning_token_count += is_reasoning_token
        is_markup_token = was_in_header or self._parser.in_tool_calls
        if self._pending_logprobs and (is_reasoning_token or is_markup_token):
            self._pending_logprobs.clear()
        return self._detokenizer.stopped or self._parser.is_complete

    def finish_choice(self, reason: _FinishReason) -> ChoiceFinished:
        self._parser.feed(_flush_text(self._raw_detokenizer, self._decode_token), final=True)
        if self._pending_logprobs and self._parser.in_tool_calls:
            self._pending_logprobs.clear()
        finished = super().finish_choice(reason)
        finished.reasoning_tokens = self._reasoning_token_count
        if self._parser.call_count and finished.reason == "stop" and not self._detokenizer.stopped:
            finished.reason = "tool_calls"
        return finished

    def _emit_answer(self, text: str) -> None:
        self._emit_text(self._detokenizer.push_bytes(text.encode()))

    def _emit_unless_stopped(self, event: Message) -> None:
        self._emit_text(self._detokenizer.flush())  # Any answer text ends before this event.
        if not self._detokenizer.stopped:
            self._emit(event)


def _flush_text(detokenizer: _AnyDetokenizer, decode_token: DecodeToken) -> str:
    return detokenizer.push_bytes(decode_token(END_OF_TEXT)) + detokenizer.flush()
