"""POST /api/chat and /api/generate."""

import time
from contextlib import suppress
from datetime import UTC, datetime

import falcon
import msgspec

from tiercel.api.files.images import ImageReader
from tiercel.api.files.source import HttpAttachmentSource
from tiercel.api.http.errors import format_ollama_error
from tiercel.api.http.request import Request, parse_input
from tiercel.api.ollama.keep_alive import load_or_unload_model, start_inference
from tiercel.api.ollama.models import find_model
from tiercel.api.ollama.request import OllamaChatRequest, OllamaGenerateRequest, OllamaRequest
from tiercel.api.openai.choices import format_logprob_entries
from tiercel.api.translation.choice_accumulator import (
    ChoiceAccumulator,
    Segment,
    SegmentEventTranslator,
)
from tiercel.api.translation.fields import Json
from tiercel.api.translation.response_formatter import collect_choices, send_json, send_stream
from tiercel.errors import ApiError
from tiercel.rpc.common import Message, Usage
from tiercel.rpc.control import ModelSelector
from tiercel.rpc.generation import Generation, TokenLogprob


class _OllamaFormatter(SegmentEventTranslator):
    """Formats a stream's lines. A response that is not streamed is its last line, with all text."""

    def __init__(self, body: OllamaRequest) -> None:
        super().__init__()
        self._model, self._is_chat = body.model, isinstance(body, OllamaChatRequest)
        self._call_count = 0
        # In nanoseconds, like Ollama's durations. The last two are 0 until their event.
        self._start_time, self._accept_time, self._first_output_time = time.monotonic_ns(), 0, 0

    def record_acceptance(self) -> None:
        self._accept_time = time.monotonic_ns()

    def record_event(self, event: Message) -> Message:
        self._first_output_time = self._first_output_time or time.monotonic_ns()
        return event

    def format_stream_start(self) -> bytes:
        return b""

    def format_keep_alive(self) -> bytes:
        return _encode_lines([self.format_line()])  # Clients parse a blank line as JSON too.

    def format_event(self, event: Message) -> bytes:
        return _encode_lines(self.translate_event(self.record_event(event)))

    def format_response(self, choices: list[ChoiceAccumulator], usage: Usage) -> Json:
        [choice] = choices
        self.accumulator = choice
        calls = [call for segment in choice.segments for call in self._format_calls(segment)]
        line = self.format_line(
            choice.get_text(), choice.get_text("reasoning"), calls, choice.get_logprobs()
        )
        return line | self._format_summary(usage)

    def format_line(
        self,
        text: str = "",
        reasoning: str = "",
        calls: list[Json] | None = None,
        logprobs: list[TokenLogprob] | None = None,
    ) -> Json:
        line: Json = {"model": self._model, "created_at": datetime.now(UTC), "done": False}
        fields = ({"thinking": reasoning} if reasoning else {}) | (
            {"tool_calls": calls} if calls else {}
        )
        if self._is_chat:
            line["message"] = {"role": "assistant", "content": text, **fields}
        else:
            line |= {"response": text, **fields}
        if entries := format_logprob_entries(logprobs or []):
            line["logprobs"] = entries
        return line

    def on_segment_start(self, segment: Segment) -> list[Json]:
        return []

    def on_segment_delta(
        self, segment: Segment, text: str, logprobs: list[TokenLogprob]
    ) -> list[Json]:
        if segment.kind == "text":
            return [self.format_line(text, logprobs=logprobs)]
        # A call is sent whole. Until then, empty lines keep the connection alive.
        return [self.format_line(reasoning=text if segment.kind == "reasoning" else "")]

    def on_segment_end(self, segment: Segment) -> list[Json]:
        return [self.format_line(calls=calls)] if (calls := self._format_calls(segment)) else []

    def on_completion(self, usage: Usage) -> list[Json]:
        return [self.format_line() | self._format_summary(usage)]

    def on_failure(self, error: ApiError) -> list[Json]:
        return [format_ollama_error(error)]

    def _format_calls(self, segment: Segment) -> list[Json]:
        """Return the segment's call. The format cannot express one with truncated arguments."""
        if segment.kind == "call":
            with suppress(msgspec.DecodeError, RecursionError):
                arguments = msgspec.json.decode(segment.text, type=Json)
                function = {"index": self._call_count, "name": segment.name, "arguments": arguments}
                self._call_count += 1
                return [{"id": segment.call_id, "function": function}]
        return []

    def _format_summary(self, usage: Usage) -> Json:
        finished, first_output_time = self.accumulator.finish_event, self._first_output_time
        end_time = time.monotonic_ns()
        summary: Json = {
            "done": True,
            "done_reason": "length" if finished.reason == "length" else "stop",
            "total_duration": end_time - self._start_time,
            "load_duration": self._accept_time - self._start_time,
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_cached_count": usage.cached_tokens,
            "prompt_eval_duration": first_output_time - self._accept_time,
            "eval_count": usage.output_tokens,
            "eval_duration": end_time - first_output_time,
        }
        if finished.prompt_token_ids:
            summary["context"] = finished.prompt_token_ids + (finished.token_ids or [])
        return summary


def _encode_lines(lines: list[Json]) -> bytes:
    return b"".join(msgspec.json.encode(line) + b"\n" for line in lines)


def _send_generation(
    request: Request,
    response: falcon.Response,
    body: OllamaRequest,
    selector: ModelSelector,
    generation: Generation | None,
) -> None:
    """A `generation` of None only loads or unloads the model."""
    formatter = _OllamaFormatter(body)
    if generation is None:
        reason = load_or_unload_model(request, body, selector)
        send_json(response, formatter.format_line() | {"done": True, "done_reason": reason})
        return
    stream = start_inference(request, body, selector, generation)
    formatter.record_acceptance()
    if body.stream:
        send_stream(
            response, stream, formatter, "application/x-ndjson", formatter.format_keep_alive
        )
    else:
        choices = collect_choices(stream, map(formatter.record_event, stream.iter_events()), 1)
        send_json(response, formatter.format_response(choices, stream.usage))


class OllamaChatResource:
    @parse_input(OllamaChatRequest)
    def on_post(self, request: Request, response: falcon.Response, body: OllamaChatRequest) -> None:
        """Reply to a conversation, in Ollama's format."""
        selector, _ = find_model(request, body)
        images = ImageReader(HttpAttachmentSource(request))
        generation = body.to_generation(images) if body.messages else None
        _send_generation(request, response, body, selector, generation)


class OllamaGenerateResource:
    @parse_input(OllamaGenerateRequest)
    def on_post(
        self, request: Request, response: falcon.Response, body: OllamaGenerateRequest
    ) -> None:
        """Reply to a prompt, in Ollama's format."""
        selector, model = find_model(request, body)
        generation = None
        if body.prompt or body.suffix or body.images:
            images = ImageReader(HttpAttachmentSource(request))
            generation = body.to_generation(images, not model or model.task != "completion")
        _send_generation(request, response, body, selector, generation)
