"""Compares the outputs and the speed of `tiercel.LLM` with those of a server.

The server gets all inputs in one request, which is its fastest way to run them.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from functools import partial
from random import Random
from typing import Any

import msgspec

from bench import prompts
from bench.cases import EMBEDDING_MODEL, SMALL_MODEL
from bench.errors import BenchError
from bench.process import launch_server
from bench.servers import TIERCEL_EXECUTABLE
from tiercel import LLM
from tiercel.client.transport import ANONYMOUS, post_json

_OPTIONS: dict[str, Any] = {"max_tokens": 16, "ignore_eos": True, "seed": 0}

# Takes the inputs, and returns each one's text or vector.
_Runner = Callable[[list[str]], list[Any]]


def _call_llm(llm: LLM, is_embedding: bool, texts: list[str]) -> list[Any]:
    if is_embedding:
        return [result.embedding.tobytes() for result in llm.embed(texts, progress=False)]
    return [result.text for result in llm.generate(texts, progress=False, **_OPTIONS)]


def _call_server(url: str, is_embedding: bool, texts: list[str]) -> list[Any]:
    path, body = "/v1/completions", _OPTIONS | {"prompt": texts}
    if is_embedding:
        path, body = "/v1/embeddings", {"input": texts, "encoding_format": "base64"}
    with post_json(url, path, body | {"model": "m"}, ANONYMOUS) as response:
        reply = json.load(response)
    if is_embedding:
        return [msgspec.convert(item["embedding"], bytes) for item in reply["data"]]
    return [choice["text"] for choice in reply["choices"]]


def _compare_runners(
    runners: dict[str, _Runner], input_count: int, trial_count: int
) -> list[float]:
    """Return each runner's best inputs per second. An additional first trial warms up."""
    rates = dict.fromkeys(runners, 0.0)
    for trial in range(1 + trial_count):
        random, outputs = Random(trial), []
        texts = [prompts.generate_text(random.randint(5, 25), random) for _ in range(input_count)]
        for name, run_inputs in runners.items():
            start_time = time.perf_counter()
            outputs.append(run_inputs(texts))
            if trial:
                rates[name] = max(rates[name], input_count / (time.perf_counter() - start_time))
        if outputs[0] != outputs[1]:
            raise BenchError(f"the outputs of {' and '.join(runners)} differ in trial {trial}")
    return list(rates.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=3)
    trial_count = parser.parse_args().trials
    for model, input_count in ((SMALL_MODEL, 64), (EMBEDDING_MODEL, 512)):
        is_embedding = model == EMBEDDING_MODEL
        with tempfile.TemporaryDirectory() as home, LLM(model, device="cpu") as llm:
            command = [TIERCEL_EXECUTABLE, "--home", home, "serve", f"m={model}", "--device", "cpu"]
            with launch_server(command, "/readyz") as server:
                runners: dict[str, _Runner] = {
                    "LLM": partial(_call_llm, llm, is_embedding),
                    "the server": partial(_call_server, server.url, is_embedding),
                }
                llm_rate, server_rate = _compare_runners(runners, input_count, trial_count)
        print(f"{model}: LLM {llm_rate:.1f}, server {server_rate:.1f} inputs/s", flush=True)


if __name__ == "__main__":
    main()
