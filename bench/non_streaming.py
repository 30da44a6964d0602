"""The workloads whose responses are not streamed. Each sends one request at a time."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Any

from bench import prompts
from bench.errors import BenchError
from bench.machine import HardwareLimits
from bench.model_info import ModelInfo
from bench.trial import Endpoint, TrialResult
from bench.workloads import SAMPLING_PARAMS
from tiercel.client.transport import JsonObject, post_json


@dataclass(frozen=True)
class NonStreamingWorkload:
    unit: str
    path: str
    make_body: Callable[[ModelInfo, Random], JsonObject]
    count_items: Callable[[Any], int]  # Counts the tokens, texts or scores in a response.
    request_count: int
    expected_item_count: int = 0  # Items in every response; 0 if the count varies.

    def run_trial(self, endpoint: Endpoint, model: ModelInfo, random: Random) -> TrialResult:
        def send_request(body: JsonObject) -> bytes:
            body = body | {"model": model.name}
            with post_json(endpoint.url, self.path, body, endpoint.credentials) as response:
                return response.read()

        warmup_body, *bodies = (
            self.make_body(model, random) for _ in range(1 + self.request_count)
        )
        send_request(warmup_body)
        start_time = time.perf_counter()
        responses = list(map(send_request, bodies))
        seconds = time.perf_counter() - start_time
        counts = [self.count_items(json.loads(response)) for response in responses]
        if self.expected_item_count and set(counts) != {self.expected_item_count}:
            raise BenchError(
                f"expected {self.expected_item_count} items per response, got {counts}"
            )
        return TrialResult(sum(counts) / seconds)

    def compute_limit(self, model: ModelInfo, limits: HardwareLimits) -> float | None:
        """Return texts per second at the peak int8 rate for embeddings, and None otherwise."""
        if self.path != "/v1/embeddings":
            return None
        texts = [text for seed in range(8) for text in self.make_body(model, Random(seed))["input"]]
        op_count = sum(
            length * (2 * model.layer_weight_count + length * model.attention_ops_per_position)
            for length in map(model.count_tokens, texts)
        )
        return len(texts) * limits.ops_per_second / op_count


def _generate_texts(count: int, random: Random, max_words: int = 120) -> list[str]:
    return [prompts.generate_text(random.randint(10, max_words), random) for _ in range(count)]


def _make_embedding_workload(
    text_count: int, max_words: int, request_count: int
) -> NonStreamingWorkload:
    def make_body(model: ModelInfo, random: Random) -> JsonObject:
        texts = _generate_texts(text_count, random, max_words)
        return {"input": texts, "encoding_format": "base64"}  # The OpenAI SDK's default format.

    return NonStreamingWorkload(
        "texts/s",
        "/v1/embeddings",
        make_body,
        lambda response: len(response["data"]),
        request_count,
        expected_item_count=text_count,
    )


def _make_generation_workload(
    path: str, make_fields: Callable[[str], JsonObject], usage_field: str = "output_tokens"
) -> NonStreamingWorkload:
    def make_body(model: ModelInfo, random: Random) -> JsonObject:
        return SAMPLING_PARAMS | make_fields(prompts.generate_chat(model, 64, random)[1]["content"])

    return NonStreamingWorkload(
        "out tok/s", path, make_body, lambda response: response["usage"][usage_field], 4
    )


def _make_rerank_body(model: ModelInfo, random: Random) -> JsonObject:
    return {"query": prompts.generate_text(8, random), "documents": _generate_texts(32, random)}


def _make_echo_body(model: ModelInfo, random: Random) -> JsonObject:
    prompt = prompts.generate_text(200, random)
    return {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": 0}


def _make_chat_fields(text: str) -> JsonObject:
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 64}


def _make_tool_fields(text: str) -> JsonObject:
    schema = {
        "type": "object",
        "properties": {"title": {"type": "string"}, "story": {"type": "string"}},
        "required": ["title", "story"],
    }
    tool = {"type": "function", "function": {"name": "save_story", "parameters": schema}}
    return _make_chat_fields(text) | {"tools": [tool], "tool_choice": "required"}


NON_STREAMING_WORKLOADS = {
    "embed": _make_embedding_workload(text_count=32, max_words=120, request_count=8),
    "embed-one": _make_embedding_workload(text_count=1, max_words=12, request_count=200),
    "rerank": NonStreamingWorkload(
        "pairs/s",
        "/v1/rerank",
        _make_rerank_body,
        lambda response: len(response["results"]),
        request_count=8,
        expected_item_count=32,
    ),
    "echo": NonStreamingWorkload(
        "scores/s",
        "/v1/completions",
        _make_echo_body,
        lambda response: len(response["choices"][0]["logprobs"]["tokens"]),
        request_count=4,
    ),
    "tools": _make_generation_workload(
        "/v1/chat/completions", _make_tool_fields, "completion_tokens"
    ),
    "completions": _make_generation_workload(
        "/v1/completions", lambda text: {"prompt": text, "max_tokens": 64}, "completion_tokens"
    ),
    "responses": _make_generation_workload(
        "/v1/responses", lambda text: {"input": text, "max_output_tokens": 64}
    ),
    "messages": _make_generation_workload("/v1/messages", _make_chat_fields),
}
