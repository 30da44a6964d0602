"""Times streamed chat completions. The benchmarks measure every server with this module."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tiercel.client import stream
from tiercel.client.transport import ANONYMOUS, Credentials, JsonObject, ServerError


@dataclass(frozen=True)
class RequestTiming:
    start_time: float
    text_times: list[float]  # when each event with text arrived
    end_time: float
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int


def time_chat_requests(
    url: str, bodies: list[JsonObject], users: int, credentials: Credentials = ANONYMOUS
) -> list[RequestTiming]:
    """Stream each of `bodies` in a closed loop with `users` concurrent requests."""

    def record_response(body: JsonObject) -> tuple[float, list[tuple[float, bytes]]]:
        start_time = time.perf_counter()
        return start_time, [
            (time.perf_counter(), chunk) for chunk in stream.stream_chat(url, body, credentials)
        ]

    with ThreadPoolExecutor(users) as pool:
        recordings = list(pool.map(record_response, bodies))
    # The client shares cores with the server, so parse only after the last response ends.
    return [_parse_recording(start_time, chunks) for start_time, chunks in recordings]


def _parse_recording(start_time: float, chunks: list[tuple[float, bytes]]) -> RequestTiming:
    text_times, usage, parser = [], None, stream.SseParser()
    for arrival_time, chunk in chunks:
        for event in parser.parse_chunk(chunk):
            usage = event.usage or usage
            if event.text or event.reasoning:
                text_times.append(arrival_time)
    if not usage:
        raise ServerError("the stream ended without usage")
    end_time = chunks[-1][0]
    return RequestTiming(
        start_time,
        text_times or [end_time],  # A reply of one token may have no text.
        end_time,
        usage.prompt_tokens,
        usage.cached_tokens,
        usage.completion_tokens,
    )
