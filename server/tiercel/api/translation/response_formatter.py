"""Sends a generation's events in an API's format, as a stream or as one JSON response."""

from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

import falcon
import msgspec

from tiercel.api._sse import TextFrame
from tiercel.api.backlog import count_logprobs
from tiercel.api.inference_stream import InferenceStream
from tiercel.api.translation.choice_accumulator import ChoiceAccumulator, ChoiceEvent
from tiercel.api.translation.fields import Json
from tiercel.errors import ApiError
from tiercel.rpc.common import Message, Usage
from tiercel.rpc.control import ModelInfo
from tiercel.rpc.generation import PromptLogprobs

_SSE_KEEP_ALIVE = b": keep-alive\n\n"
_PLACEHOLDER = "<text>"
_MAX_LOGPROBS = 2**21  # in a non-streamed response, where each takes up to 500 bytes


class ResponseMetadata(Protocol):
    """The identity of a response. An InferenceStream has these attributes."""

    id: str
    created: int
    model: ModelInfo


class ResponseFormatter(Protocol):
    def format_stream_start(self) -> bytes:
        """Return the frames that start a stream."""

    def format_event(self, event: Message) -> bytes: ...
    def format_response(self, choices: list[ChoiceAccumulator], usage: Usage) -> Json: ...


def send_json(response: falcon.Response, body: object) -> None:
    response.data = msgspec.json.encode(body)


def encode_sse(body: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(body)


def encode_named_sse(events: Iterable[Json]) -> bytes:
    return b"".join(
        b"event: %b\n%b" % (event["type"].encode(), encode_sse(event)) for event in events
    )


def compile_text_frame(build_frame: Callable[[str], bytes]) -> TextFrame:
    """Precompile `build_frame(text)` into a template.

    The placeholder is found by its last occurrence, so no client-supplied string may follow the
    text in the frame.
    """
    return TextFrame(build_frame(_PLACEHOLDER), _PLACEHOLDER.encode())


def send_generation(
    response: falcon.Response,
    stream: InferenceStream,
    formatter: ResponseFormatter,
    is_streaming: bool | None,
    choice_count: int = 1,
) -> None:
    if is_streaming:
        content_type = "text/event-stream; charset=utf-8"
        send_stream(response, stream, formatter, content_type, lambda: _SSE_KEEP_ALIVE)
    else:
        choices = collect_choices(stream, stream.iter_events(), choice_count)
        send_json(response, formatter.format_response(choices, stream.usage))


def send_stream(
    response: falcon.Response,
    stream: InferenceStream,
    formatter: ResponseFormatter,
    content_type: str,
    format_keep_alive: Callable[[], bytes],
) -> None:
    response.content_type = content_type
    response.set_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
    response.stream = _StreamBody(stream, formatter, format_keep_alive)
    stream.admission.is_streaming = True


def collect_choices(
    stream: InferenceStream, events: Iterable[Message], choice_count: int
) -> list[ChoiceAccumulator]:
    """Accumulate `events`, which are those of `stream`, and abort it on an error."""
    try:
        return accumulate_choices(events, choice_count)
    except ApiError as error:
        stream.abort(error)


def accumulate_choices(events: Iterable[Message], choice_count: int) -> list[ChoiceAccumulator]:
    """Collect a generation's output events. Raise ApiError if it has too many logprobs."""
    choices, logprob_count = [ChoiceAccumulator() for _ in range(choice_count)], 0
    for event in events:
        if isinstance(event, PromptLogprobs):  # The node limits their count.
            choices[event.choice_index].prompt_logprobs = event
            continue
        assert isinstance(event, ChoiceEvent)
        choices[event.choice_index].add_event(event)
        if (logprob_count := logprob_count + count_logprobs(event)) > _MAX_LOGPROBS:
            message = (
                f"The response exceeds {_MAX_LOGPROBS} logprobs; request fewer or set 'stream'."
            )
            raise ApiError.invalid(message, "logprobs")
    return choices


class _StreamBody:
    """A WSGI body. A generator would skip its cleanup if it were closed before it started."""

    def __init__(
        self,
        stream: InferenceStream,
        formatter: ResponseFormatter,
        format_keep_alive: Callable[[], bytes],
    ) -> None:
        self._stream, self._formatter = stream, formatter
        self._format_keep_alive = format_keep_alive
        self.close = stream.close

    def __iter__(self) -> Iterator[bytes]:
        yield self._formatter.format_stream_start()
        format_event = self._formatter.format_event
        for batch in self._stream.iter_batches():
            yield b"".join(map(format_event, batch)) if batch else self._format_keep_alive()
