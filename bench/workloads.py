"""The streamed chat workloads: their requests, their scores and the hardware limit of each."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import pairwise
from random import Random

from bench import prompts
from bench.errors import BenchError
from bench.machine import HardwareLimits
from bench.model_info import Messages, ModelInfo
from bench.trial import Endpoint, TrialResult
from tiercel.client.timing import RequestTiming
from tiercel.client.transport import JsonObject

# Servers have different defaults, so the disabled filters are set explicitly.
SAMPLING_PARAMS = {"temperature": 0.7, "top_p": 0.95, "top_k": 0, "min_p": 0.0, "ignore_eos": True}

# Prompts can share their first digits by chance, and the template tokens after a shared prefix.
_CACHED_TOKENS_TOLERANCE = 10


@dataclass(frozen=True)
class StreamingWorkload:
    unit: str
    compute_score: Callable[[list[RequestTiming]], float]
    limit_function: Callable[["StreamingWorkload", ModelInfo, HardwareLimits], float] | None
    prompt_tokens: int  # Includes the chat template and shared_tokens.
    output_tokens: int
    shared_tokens: int = 0  # Length of a system prompt that is cached before timing starts.
    user_count: int = 1
    request_count: int = 1
    choice_count: int = 1
    extra_fields: JsonObject = field(default_factory=dict)

    @property
    def max_sequence_length(self) -> int:
        return self.prompt_tokens + self.output_tokens

    def compute_limit(self, model: ModelInfo, limits: HardwareLimits) -> float | None:
        return self.limit_function(self, model, limits) if self.limit_function else None

    def run_trial(self, endpoint: Endpoint, model: ModelInfo, random: Random) -> TrialResult:
        system_prompt = self._warm_up(endpoint, model, random)
        timings = self.send_requests(endpoint, model, random, system_prompt)
        total_tokens = self.output_tokens * self.choice_count
        for timing in timings:
            # llama-server reports the tokens of one choice only.
            if timing.output_tokens not in (self.output_tokens, total_tokens):
                raise BenchError(
                    f"expected {total_tokens} output tokens, got {timing.output_tokens}"
                )
        timings = [replace(timing, output_tokens=total_tokens) for timing in timings]
        return TrialResult(
            self.compute_score(timings),
            [timing.text_times[0] - timing.start_time for timing in timings],
            _get_gap_seconds(timings),
        )

    def make_body(
        self, model: ModelInfo, messages: Messages, random: Random, max_tokens: int = 0
    ) -> JsonObject:
        return {
            **SAMPLING_PARAMS,
            **self.extra_fields,
            "model": model.name,
            "messages": messages,
            "seed": random.randrange(2**31),
            "max_tokens": max_tokens or self.output_tokens,
            "n": self.choice_count,
        }

    def make_bodies(
        self, model: ModelInfo, random: Random, system_prompt: str = ""
    ) -> list[JsonObject]:
        chats = (
            prompts.generate_chat(model, self.prompt_tokens, random, system_prompt)
            for _ in range(self.request_count)
        )
        return [self.make_body(model, messages, random) for messages in chats]

    def send_requests(
        self, endpoint: Endpoint, model: ModelInfo, random: Random, system_prompt: str
    ) -> list[RequestTiming]:
        """Send the timed requests. Raise BenchError if their usage does not match the workload."""
        timings = endpoint.send_chats(
            self.make_bodies(model, random, system_prompt), self.user_count
        )
        expected_cached = self.shared_tokens or prompts.count_template_prefix_tokens(model)
        min_cached = self.shared_tokens if endpoint.reports_cached_tokens else 0
        min_cached -= _CACHED_TOKENS_TOLERANCE
        max_cached = expected_cached + _CACHED_TOKENS_TOLERANCE
        for timing in timings:
            # Some servers add a BOS token, so the prompt length may differ by one.
            if abs(timing.prompt_tokens - self.prompt_tokens) > 1 or (
                self.choice_count == 1 and not min_cached <= timing.cached_tokens <= max_cached
            ):
                raise BenchError(
                    f"expected {self.prompt_tokens} prompt tokens and about {expected_cached} "
                    f"cached tokens, got {timing.prompt_tokens} and {timing.cached_tokens}"
                )
        return timings

    def _warm_up(self, endpoint: Endpoint, model: ModelInfo, random: Random) -> str:
        """Send one untimed request per user. Return the shared system prompt, or "" if none."""
        if self.shared_tokens:
            system_prompt = prompts.generate_system_prompt(model, self.shared_tokens, random)
            token_count = self.prompt_tokens
        else:
            system_prompt, token_count = "", prompts.count_template_prefix_tokens(model) + 36
        chats = (
            prompts.generate_chat(model, token_count, random, system_prompt)
            for _ in range(self.user_count)
        )
        bodies = [self.make_body(model, messages, random, max_tokens=4) for messages in chats]
        if self.shared_tokens:
            endpoint.cache_prefix(endpoint, bodies[0], self.user_count)
        endpoint.send_chats(bodies, self.user_count)
        return system_prompt


class StructuredOutputWorkload(StreamingWorkload):
    def run_trial(self, endpoint: Endpoint, model: ModelInfo, random: Random) -> TrialResult:
        """Run without and with the schema in ABBA order, which cancels a linear drift in speed."""
        unconstrained = replace(self, extra_fields={})
        results = [
            StreamingWorkload.run_trial(workload, endpoint, model, random)
            for workload in (unconstrained, self, self, unconstrained)
        ]
        return replace(
            results[1],
            score=(results[1].score + results[2].score) / 2,
            unconstrained_score=(results[0].score + results[3].score) / 2,
        )


class EditWorkload(StreamingWorkload):
    def send_requests(
        self, endpoint: Endpoint, model: ModelInfo, random: Random, system_prompt: str
    ) -> list[RequestTiming]:
        body = self.make_body(model, prompts.generate_edit_chat(150, random), random)
        return endpoint.send_chats([body | {"temperature": 0}], user_count=1)


class MultiTurnWorkload(StreamingWorkload):
    def send_requests(
        self, endpoint: Endpoint, model: ModelInfo, random: Random, system_prompt: str
    ) -> list[RequestTiming]:
        """Extend each chat with seeded text, so that every server receives the same prompts."""
        chats = [prompts.generate_chat(model, 100, random) for _ in range(self.user_count)]
        timings = []
        for _ in range(self.request_count // self.user_count):
            bodies = [self.make_body(model, messages, random) for messages in chats]
            timings += endpoint.send_chats(bodies, self.user_count)
            for messages in chats:
                messages += [
                    {"role": role, "content": prompts.generate_text(30, random)}
                    for role in ("assistant", "user")
                ]
        return timings


@dataclass(frozen=True)
class ConcurrentPrefillWorkload(StreamingWorkload):
    long_prompt_tokens: int = 4000  # This prompt arrives while the other requests are streaming.

    @property
    def max_sequence_length(self) -> int:
        return self.long_prompt_tokens + 1

    def send_requests(
        self, endpoint: Endpoint, model: ModelInfo, random: Random, system_prompt: str
    ) -> list[RequestTiming]:
        """Return the streams' timings, limited to the interval of the long prompt's prefill."""
        long_chat = prompts.generate_chat(model, self.long_prompt_tokens, random)
        long_body = self.make_body(model, long_chat, random, max_tokens=1)
        with ThreadPoolExecutor(1) as pool:
            streams = pool.submit(super().send_requests, endpoint, model, random, system_prompt)
            time.sleep(1)
            [prefill] = endpoint.send_chats([long_body], user_count=1)

        def is_during_prefill(timestamp: float) -> bool:
            return prefill.start_time - 0.1 < timestamp < prefill.end_time

        return [
            replace(timing, text_times=list(filter(is_during_prefill, timing.text_times)))
            for timing in streams.result()
        ]


def _get_gap_seconds(timings: list[RequestTiming]) -> list[float]:
    return [end - start for timing in timings for start, end in pairwise(timing.text_times)]


def _compute_p99_gap_ms(timings: list[RequestTiming]) -> float:
    gaps = sorted(_get_gap_seconds(timings))
    return 1000 * gaps[len(gaps) * 99 // 100]


def _compute_decode_rate(timings: list[RequestTiming]) -> float:
    """Return output tokens per second after the first token, which excludes the prefill."""
    if any(len(timing.text_times) < 2 for timing in timings):
        raise BenchError("cannot compute a decode rate: a response has only one event with text")
    seconds = sum(timing.end_time - timing.text_times[0] for timing in timings)
    return sum(timing.output_tokens - 1 for timing in timings) / seconds


def _compute_prefill_rate(timings: list[RequestTiming]) -> float:
    seconds = sum(timing.text_times[0] - timing.start_time for timing in timings)
    return sum(timing.prompt_tokens - timing.cached_tokens for timing in timings) / seconds


def _compute_throughput(timings: list[RequestTiming]) -> float:
    """Return output tokens per second over the whole trial, including the prefill."""
    start_time = min(timing.start_time for timing in timings)
    end_time = max(timing.end_time for timing in timings)
    return sum(timing.output_tokens for timing in timings) / (end_time - start_time)


def _count_request_ops(workload: StreamingWorkload, model: ModelInfo) -> float:
    """Return the arithmetic operations in one request.

    A token outside the shared prefix costs 2 operations per layer weight, and 4 per query element
    for each earlier position. An output token also costs 2 per lm_head weight.
    """
    # The last token is sampled, but is never an input.
    length = workload.prompt_tokens + workload.output_tokens - 1
    attention_ops = model.attention_ops_per_position * (workload.shared_tokens + length) / 2
    token_ops = 2 * model.layer_weight_count + attention_ops
    lm_head_ops = 2 * (model.weight_count - model.layer_weight_count)
    return (length - workload.shared_tokens) * token_ops + workload.output_tokens * lm_head_ops


def _compute_decode_limit(
    workload: StreamingWorkload, model: ModelInfo, limits: HardwareLimits
) -> float:
    """Return the rate if each step reads one byte per weight and produces one token per user.

    Only the selected experts count. Each cached key and value element counts as one byte, once for
    a shared prefix, and recurrent state does not count. Speculation, narrower weights, or users
    that select the same experts unusually often can exceed this limit.
    """
    private_tokens = workload.prompt_tokens + workload.output_tokens / 2 - workload.shared_tokens
    kv_tokens = workload.shared_tokens + workload.user_count * private_tokens
    step_bytes = model.count_step_weights(workload.user_count)
    step_bytes += kv_tokens * model.kv_elements_per_position
    return workload.user_count * limits.bytes_per_second / step_bytes


def _compute_prefill_limit(
    workload: StreamingWorkload, model: ModelInfo, limits: HardwareLimits
) -> float:
    """Return the rate if every operation runs at the peak int8 rate."""
    return workload.prompt_tokens * limits.ops_per_second / _count_request_ops(workload, model)


def _compute_throughput_limit(
    workload: StreamingWorkload, model: ModelInfo, limits: HardwareLimits
) -> float:
    """Return the lower of the compute and bandwidth limits, assuming that they overlap fully."""
    requests_per_second = limits.ops_per_second / _count_request_ops(workload, model)
    return min(
        workload.output_tokens * requests_per_second, _compute_decode_limit(workload, model, limits)
    )


_PERSON_SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer"},
        "mood": {"enum": ["calm", "worried", "cheerful"]},
        "story": {"type": "string"},
    },
    "required": ["name", "age", "mood", "story"],
    "additionalProperties": False,
}
# With this minItems, every response reaches max_tokens before the array ends.
_ARRAY_SCHEMA = {"type": "array", "items": _PERSON_SCHEMA, "minItems": 50}
# Tiercel's and llama-server's fields for a schema that is not added to the prompt.
_SCHEMA_FIELDS = {"structured_outputs": {"json": _ARRAY_SCHEMA}, "json_schema": _ARRAY_SCHEMA}

_OUTPUT_UNIT = "out tok/s"
_SINGLE = StreamingWorkload(
    _OUTPUT_UNIT, _compute_decode_rate, _compute_decode_limit, prompt_tokens=64, output_tokens=96
)
_PREFILL = StreamingWorkload(
    "prompt tok/s",
    _compute_prefill_rate,
    _compute_prefill_limit,
    prompt_tokens=1900,
    output_tokens=1,
)
_CROWD = StreamingWorkload(
    _OUTPUT_UNIT,
    _compute_throughput,
    _compute_throughput_limit,
    prompt_tokens=136,
    output_tokens=96,
    user_count=16,
    request_count=16,
)
STREAMING_WORKLOADS = {
    "single": _SINGLE,
    "prefill": _PREFILL,
    "single-8k": replace(_SINGLE, prompt_tokens=8000),
    "single-32k": replace(_SINGLE, prompt_tokens=32_000),
    "prefill-8k": replace(_PREFILL, prompt_tokens=8000),
    "prefill-32k": replace(_PREFILL, prompt_tokens=32_000),
    "crowd": _CROWD,
    "agents": replace(
        _CROWD, prompt_tokens=1536, output_tokens=48, shared_tokens=1500, request_count=32
    ),
    "edit": EditWorkload(
        _OUTPUT_UNIT, _compute_decode_rate, None, prompt_tokens=320, output_tokens=128
    ),
    "json": StructuredOutputWorkload(**vars(replace(_CROWD, extra_fields=_SCHEMA_FIELDS))),
    "users-4": replace(_CROWD, user_count=4, request_count=4),
    "users-64": replace(_CROWD, user_count=64, request_count=64),
    "long": replace(_CROWD, prompt_tokens=8000, user_count=1, request_count=1),
    "turns": MultiTurnWorkload(
        _OUTPUT_UNIT,
        _compute_throughput,
        None,
        prompt_tokens=600,
        output_tokens=32,
        user_count=4,
        request_count=20,
    ),
    "n-8": StreamingWorkload(
        _OUTPUT_UNIT, _compute_throughput, None, prompt_tokens=136, output_tokens=96, choice_count=8
    ),
    "logprobs": replace(_SINGLE, extra_fields={"logprobs": True, "top_logprobs": 5}),
    "latency": ConcurrentPrefillWorkload(
        "ms at p99",
        _compute_p99_gap_ms,
        None,
        prompt_tokens=64,
        output_tokens=200,
        user_count=4,
        request_count=4,
    ),
}
