"""Benchmark cases. A case is a workload, a model and a variant of the servers' settings."""

from typing import NamedTuple

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEDIUM_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
MOE_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
RANDOM_HYBRID_MODEL = "random-Qwen3.5-0.8B"  # bench.random_hybrid creates it.
TRUNCATED_MODEL = "SmolLM2-360M-truncated"  # bench.truncated_model creates it.
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER_MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"

START_WORKLOAD = "start"  # Measures the time from launch to readiness, and sends no request.
VARIANTS = ("q4", "bf16", "avx2", "tls", "adapter", "draft")
ISA_VARIANTS = ("avx2", "avx2_vnni", "avx512_vnni")  # These limit the baselines too.
_ENCODER_BY_WORKLOAD = {
    "embed": EMBEDDING_MODEL,
    "embed-one": EMBEDDING_MODEL,
    "rerank": RERANKER_MODEL,
}


class Case(NamedTuple):
    workload: str
    model: str
    variant: str = ""

    @classmethod
    def from_workload(cls, workload: str, model: str, variant: str = "") -> "Case":
        """Return a case on `model`, or on the workload's encoder if it requires one."""
        return cls(workload, _ENCODER_BY_WORKLOAD.get(workload, model), variant)

    def __str__(self) -> str:
        name = "" if self.workload in _ENCODER_BY_WORKLOAD else self.model
        name = name.removesuffix("-Instruct").removesuffix("-instruct")
        return " ".join(filter(None, [self.workload, name.rpartition("-")[2], self.variant]))


DEFAULT_WORKLOADS = ("single", "prefill", "crowd", "agents", "edit", "embed", START_WORKLOAD)
FAMILY_CASES = [
    Case(workload, model)
    for model in (MOE_MODEL, RANDOM_HYBRID_MODEL)
    for workload in ("single", "prefill", "crowd", "agents")
]
LONG_CONTEXT_CASES = [
    Case(f"{workload}-{length}", TRUNCATED_MODEL)
    for length in ("8k", "32k")
    for workload in ("prefill", "single")
]
_WIDE_WORKLOADS = (
    *("single", "prefill", "users-4", "crowd", "users-64", "long", "turns", "n-8", "logprobs"),
    *("echo", "tools", "completions", "responses", "messages", "embed-one", "rerank"),
)
WIDE_CASES = [
    *(Case.from_workload(workload, SMALL_MODEL) for workload in _WIDE_WORKLOADS),
    *(Case(workload, LARGE_MODEL) for workload in ("single", "users-4")),
    Case("single", LARGE_MODEL, "draft"),
    *(
        Case(workload, SMALL_MODEL, variant)
        for variant in VARIANTS
        if variant != "draft"
        for workload in ("single", "crowd")
    ),
]
