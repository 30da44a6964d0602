"""Measure Tiercel's and llama.cpp's KL divergence from float32: `python -m bench.fidelity [MODEL]`.

The text is Python's language reference, in 4 chunks of 512 tokens. As in llama-perplexity, only the
second half of each chunk is scored.
"""

import select
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.baselines import llama_cpp
from bench.cases import MEDIUM_MODEL
from bench.machine import CORE_COUNT
from bench.model_info import ModelInfo
from tiercel.models.devices import Device
from tiercel.models.memory_plan import DeviceMemory
from tiercel.models.precision import count_weight_bytes
from tiercel.node.loaded_model import LoadedModel
from tiercel.ops import Sampling
from tiercel.rpc.nodes import WeightsSpec
from tiercel.settings import Settings

_CHUNK_TOKENS, _CHUNK_COUNT = 512, 4
_SCORED_POSITIONS = slice(_CHUNK_TOKENS // 2, _CHUNK_TOKENS - 1)


def _run_llama_cpp(gguf: Path) -> tuple[list[list[int]], NDArray[Any]]:
    """Return the tokens of each chunk, and the log-probabilities at the scored positions."""
    with tempfile.TemporaryDirectory() as directory:
        text, logits = Path(directory, "text"), Path(directory, "logits")
        text.write_text(topics["execmodel"] + topics["objects"] + topics["naming"])
        command = [
            *(llama_cpp.build_binary("llama-perplexity"), "-m", gguf, "-f", text),
            *("-c", str(_CHUNK_TOKENS), "--chunks", str(_CHUNK_COUNT), "-t", str(CORE_COUNT)),
            *("--save-all-logits", logits),
        ]
        subprocess.run(command, check=True, capture_output=True)  # type: ignore[arg-type]
        file_values = np.fromfile(logits, np.int32, offset=len(b"_logits_"))
    vocab_size, tokens_end = file_values[1], 3 + _CHUNK_TOKENS * _CHUNK_COUNT
    # Each row is a float32 scale, a float32 offset and 16-bit quantized log-probabilities.
    rows = file_values[tokens_end:].reshape(-1, 2 + (vocab_size + 1) // 2)
    scale, offset = np.split(rows[:, :2].view(np.float32), 2, axis=1)
    quantized = rows[:, 2:].view(np.uint16)[:, :vocab_size]
    return file_values[3:tokens_end].reshape(_CHUNK_COUNT, -1).tolist(), quantized * scale + offset


def _run_transformers(model: ModelInfo, chunks: list[list[int]]) -> NDArray[Any]:
    import torch
    from transformers import AutoModelForCausalLM

    reference = AutoModelForCausalLM.from_pretrained(model.directory, dtype=torch.float32)
    with torch.no_grad():
        return np.concatenate(
            [reference(torch.tensor([chunk])).logits[0, _SCORED_POSITIONS] for chunk in chunks]
        )


def _run_tiercel(loaded: LoadedModel, chunks: list[list[int]]) -> Iterator[Any]:
    for request_id, chunk in enumerate(chunks):
        loaded.engine.submit_request(
            request_id, chunk, 1, Sampling(), prompt_logprobs=True, return_logits=True
        )
        logits: list[Any] = []
        while len(logits) < _CHUNK_TOKENS:
            select.select([loaded.engine], [], [])
            logits += [output[7] for output in loaded.engine.drain_outputs()]
        yield from (np.frombuffer(row, np.float32) for row in logits[_SCORED_POSITIONS])


def _compute_mean_kl(reference_logits: NDArray[Any], logits: Any) -> float:
    def compute_log_softmax(row: NDArray[Any]) -> Any:
        shifted = row.astype(np.float64) - row.max()
        return shifted - np.log(np.exp(shifted).sum())

    pairs = zip(
        map(compute_log_softmax, reference_logits), map(compute_log_softmax, logits), strict=True
    )
    return float(np.mean([(np.exp(p) * (p - q)).sum() for p, q in pairs]))


def main(model_name: str = MEDIUM_MODEL) -> None:
    model, settings = ModelInfo(model_name), Settings(context=2 * _CHUNK_TOKENS, device="cpu")
    files = {
        quantization: llama_cpp.convert_to_gguf(model, quantization)
        for quantization in ("Q8_0", "Q4_K_M")
    }
    llama_results = {quantization: _run_llama_cpp(file) for quantization, file in files.items()}
    chunks = llama_results["Q8_0"][0]
    reference_logits = _run_transformers(model, chunks)

    def print_row(label: str, size_bytes: int, logits: Any) -> None:
        mean_kl = _compute_mean_kl(reference_logits, logits)
        print(f"| {label} | {size_bytes / 1e6:.0f} | {mean_kl:.4f} |", flush=True)

    print("| Weights | MB | KL |\n|---|---|---|")
    for quantization, file in files.items():
        print_row(f"llama.cpp {quantization}", file.stat().st_size, llama_results[quantization][1])
    weights_by_label = {
        precision: WeightsSpec(model_name, precision) for precision in ("bf16", "q8", "q4")
    }
    weights_by_label |= {
        f"from {quantization}": WeightsSpec(str(file)) for quantization, file in files.items()
    }
    for label, weights in weights_by_label.items():
        loaded = LoadedModel(weights, Device(settings), DeviceMemory(2**40))
        print_row(
            f"Tiercel {label}", count_weight_bytes(loaded.config), _run_tiercel(loaded, chunks)
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
