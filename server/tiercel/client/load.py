"""Generates load of a given token count on a server whose tokenizer is unknown."""

import math
import random
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

from tiercel.client.timing import RequestTiming, time_chat_requests
from tiercel.client.transport import Credentials, JsonObject, ServerError

# Each word is one token in most vocabularies. A random order prevents prefix cache hits.
_WORDS = (
    "time year people way day man thing woman life child world school state family group country "
    "problem hand part place case week company system program question work number night point "
    "water room mother area money story fact month lot right study book eye job word business side"
)
_PROBE_WORD_COUNTS = (16, 80)


@dataclass(frozen=True)
class Percentiles:
    """Nearest-rank percentiles."""

    p50: float
    p90: float
    p99: float

    @classmethod
    def from_values(cls, values: list[float]) -> Self | None:
        ordered = sorted(values)
        ranks = (math.ceil(len(ordered) * percent / 100) for percent in (50, 90, 99))
        return cls(*(ordered[rank - 1] for rank in ranks)) if ordered else None


@dataclass(frozen=True)
class LoadResult:
    """The field names are the keys of `tiercel bench --json`."""

    model: str
    users: int
    requests: int
    seconds: float
    prompt_tokens: int  # summed over all requests, as reported by the server
    cached_tokens: int
    output_tokens: int
    output_tokens_per_second: float
    first_token_seconds: Percentiles | None
    gap_seconds: Percentiles | None  # between events with text
    request_seconds: Percentiles | None


class LoadGenerator:
    def __init__(self, url: str, credentials: Credentials, model: str) -> None:
        """Send short requests to warm up the server and to calibrate tokens per word."""
        self._url, self._credentials, self._model = url, credentials, model
        self._extra_fields: JsonObject = {"ignore_eos": True}
        try:
            short_count, long_count = self._probe_prompt_tokens()
        except ServerError as error:
            if error.status not in (400, 422):
                raise
            self._extra_fields = {}  # `ignore_eos` is not part of the OpenAI API.
            short_count, long_count = self._probe_prompt_tokens()
        added_words = _PROBE_WORD_COUNTS[1] - _PROBE_WORD_COUNTS[0]
        self._tokens_per_word = (
            (long_count - short_count) / added_words if long_count > short_count else 1
        )
        self._template_tokens = short_count - _PROBE_WORD_COUNTS[0] * self._tokens_per_word

    def run_load(
        self, users: int, requests: int, prompt_tokens: int, output_tokens: int
    ) -> LoadResult:
        word_count = max(1, round((prompt_tokens - self._template_tokens) / self._tokens_per_word))
        bodies = [self._build_body(word_count, output_tokens) for _ in range(requests)]
        return summarize_timings(
            self._model, users, time_chat_requests(self._url, bodies, users, self._credentials)
        )

    def _probe_prompt_tokens(self) -> list[int]:
        bodies = [self._build_body(word_count, 2) for word_count in _PROBE_WORD_COUNTS]
        return [
            timing.prompt_tokens
            for timing in time_chat_requests(self._url, bodies, 1, self._credentials)
        ]

    def _build_body(self, word_count: int, output_tokens: int) -> JsonObject:
        text = " ".join(random.choices(_WORDS.split(), k=word_count))
        messages = [{"role": "user", "content": text}]
        body = {"model": self._model, "messages": messages, "max_tokens": output_tokens}
        return body | self._extra_fields


def summarize_timings(model: str, users: int, timings: list[RequestTiming]) -> LoadResult:
    start_time = min(timing.start_time for timing in timings)
    seconds = max(timing.end_time for timing in timings) - start_time
    output_tokens = sum(timing.output_tokens for timing in timings)
    return LoadResult(
        model=model,
        users=min(users, len(timings)),
        requests=len(timings),
        seconds=seconds,
        prompt_tokens=sum(timing.prompt_tokens for timing in timings),
        cached_tokens=sum(timing.cached_tokens for timing in timings),
        output_tokens=output_tokens,
        output_tokens_per_second=output_tokens / seconds,
        first_token_seconds=Percentiles.from_values(
            [timing.text_times[0] - timing.start_time for timing in timings]
        ),
        gap_seconds=Percentiles.from_values(
            [end - start for timing in timings for start, end in pairwise(timing.text_times)]
        ),
        request_seconds=Percentiles.from_values(
            [timing.end_time - timing.start_time for timing in timings]
        ),
    )
