"""POST /v1/messages and /v1/messages/count_tokens."""

from contextlib import suppress

import falcon
import msgspec

from tiercel.api.anthropic.request import CountTokensRequest, MessagesRequest
from tiercel.api.http import errors
from tiercel.api.http.request import Request, parse_input
from tiercel.api.inference_stream import InferenceStream
from tiercel.api.translation.choice_accumulator import (
    ChoiceAccumulator,
    Segment,
    SegmentEventTranslator,
)
from tiercel.api.translation.fields import Json
from tiercel.api.translation.response_formatter import encode_named_sse, send_generation, send_json
from tiercel.errors import ApiError
from tiercel.rpc.common import Message, Usage
from tiercel.rpc.generation import TokenIds, Tokenize, TokenLogprob

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTA_TYPES_AND_FIELDS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class _MessagesFormatter(SegmentEventTranslator):
    def __init__(self, stream: InferenceStream, body: MessagesRequest) -> None:
        super().__init__()
        self._stream = stream
        self._omits_reasoning = bool(body.thinking and body.thinking.display == "omitted")

    def format_stream_start(self) -> bytes:
        message = self._format_message([], Usage(self._stream.accepted.prompt_tokens))
        return encode_named_sse([{"type": "message_start", "message": message}])

    def format_event(self, event: Message) -> bytes:
        return encode_named_sse(self.translate_event(event))

    def format_response(self, choices: list[ChoiceAccumulator], usage: Usage) -> Json:
        [self.accumulator] = choices
        blocks = [
            self._format_block(segment, segment.text) for segment in self.accumulator.segments
        ]
        return self._format_message(blocks, usage) | self._format_stop_fields()

    def on_segment_start(self, segment: Segment) -> list[Json]:
        block = self._format_block(segment, "")
        return [{"type": "content_block_start", "index": segment.index, "content_block": block}]

    def on_segment_delta(
        self, segment: Segment, text: str, logprobs: list[TokenLogprob]
    ) -> list[Json]:
        if segment.kind == "reasoning" and self._omits_reasoning:
            return [{"type": "ping"}]
        delta_type, field = _DELTA_TYPES_AND_FIELDS[segment.kind]
        delta = {"type": delta_type, field: text}
        return [{"type": "content_block_delta", "index": segment.index, "delta": delta}]

    def on_segment_end(self, segment: Segment) -> list[Json]:
        return [{"type": "content_block_stop", "index": segment.index}]

    def on_completion(self, usage: Usage) -> list[Json]:
        delta = {
            "type": "message_delta",
            "delta": self._format_stop_fields(),
            "usage": _format_usage(usage),
        }
        return [delta, {"type": "message_stop"}]

    def on_failure(self, error: ApiError) -> list[Json]:
        return [errors.format_anthropic_error(error)]

    def _format_block(self, segment: Segment, text: str) -> Json:
        if segment.kind == "text":
            return {"type": "text", "text": text}
        if segment.kind == "reasoning":
            reasoning = "" if self._omits_reasoning else text
            return {"type": "thinking", "thinking": reasoning, "signature": ""}
        arguments = msgspec.Raw(b"{}")
        with suppress(ValueError, RecursionError):  # Truncated arguments are not valid JSON.
            arguments = msgspec.json.decode(text, type=msgspec.Raw)
        return {"type": "tool_use", "id": segment.call_id, "name": segment.name, "input": arguments}

    def _format_stop_fields(self) -> Json:
        finish_event = self.accumulator.finish_event
        reason = "stop_sequence" if finish_event.stop_string else _STOP_REASONS[finish_event.reason]
        return {"stop_reason": reason, "stop_sequence": finish_event.stop_string}

    def _format_message(self, content: list[Json], usage: Usage) -> Json:
        return {
            "id": f"msg_{self._stream.id}",
            "type": "message",
            "role": "assistant",
            "model": self._stream.model.name,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _format_usage(usage),
        }


def _format_usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.output_tokens,
    }


class MessagesResource:
    @parse_input(MessagesRequest)
    def on_post(self, request: Request, response: falcon.Response, body: MessagesRequest) -> None:
        """Create a message, in the format of Anthropic's API."""
        stream = InferenceStream(request, body, body.to_generation(request))
        send_generation(response, stream, _MessagesFormatter(stream, body), body.stream)

    @parse_input(CountTokensRequest)
    def on_post_count(
        self, request: Request, response: falcon.Response, body: CountTokensRequest
    ) -> None:
        """Count the input tokens of a message."""
        stream = InferenceStream(request, body, Tokenize(body.to_conversation(request)))
        [tokens] = stream.collect_events(TokenIds)
        send_json(response, {"input_tokens": len(tokens.ids)})
