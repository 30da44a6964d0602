"""Reads a PEFT LoRA adapter. A variant that computes a different function is rejected by name."""

import hashlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tiercel.errors import StartError
from tiercel.models.checkpoint import Checkpoint, normalize_tensor_name
from tiercel.models.config import ModelConfig
from tiercel.models.expert_tensors import is_moe_tensor
from tiercel.models.files import read_json, require_values
from tiercel.models.row_sources import FloatArray, fuse_rows, to_float32
from tiercel.models.tensor_table import list_layer_matrices
from tiercel.ops import RowSource

_TENSOR_NAME = re.compile(r"base_model\.model\.(?P<module>.*)\.lora_(?P<factor>[AB])\.weight")
_UNSUPPORTED_OPTIONS = (
    *("use_dora", "use_qalora", "use_bdlora", "alora_invocation_tokens", "layer_replication"),
    *("target_parameters", "arrow_config", "kasa_config"),
)
# The other initializations modify the base model's weights.
_SUPPORTED_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")


class _AdapterConfig(msgspec.Struct):
    peft_type: str = "LORA"
    lora_alpha: float = 8
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool = False
    init_lora_weights: bool | str = True

    def compute_scale(self, module: str, rank: int) -> float:
        patterns = (self.alpha_pattern or {}).items()
        alphas = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
        return float(next(alphas, self.lora_alpha) / (rank**0.5 if self.use_rslora else rank))


class LoraCheckpoint:
    def __init__(self, directory: Path, config: ModelConfig) -> None:
        adapter_config = _read_adapter_config(directory / "adapter_config.json")
        if not (path := directory / "adapter_model.safetensors").exists():
            raise StartError(f"{directory} has no {path.name}; other formats are not supported")

        self._matrices = list_layer_matrices(config)
        shapes = {
            source.name: (source.rows, matrix.columns)
            for matrix in self._matrices
            for source in matrix.sources
        }
        # By the base matrix's name in its checkpoint: lora_a [rank, columns], lora_b [rows, rank].
        self._weights: dict[str, tuple[FloatArray, FloatArray]] = {}
        checkpoint, digest = Checkpoint(path), hashlib.sha256()
        for name, tensor in sorted(checkpoint.tensors.items()):
            if is_moe_tensor(name):
                raise StartError(
                    f"cannot apply {name}; LoRA on the router or the routed experts of a "
                    "mixture-of-experts layer is not supported"
                )
            match = _TENSOR_NAME.fullmatch(name)
            source_name = normalize_tensor_name(match["module"]) if match else ""
            if source_name in config.checkpoint.unused_names:
                continue
            if not match or source_name not in shapes:
                raise StartError(f"cannot apply {name}; only the layers' matrices can be adapted")
            if match["factor"] == "A":
                (rows, columns), rank = shapes[source_name], tensor.shape[0]
                lora_a = to_float32(checkpoint.get_tensor(name, rank, columns)[:])
                unscaled = checkpoint.get_tensor(name.replace("lora_A", "lora_B"), rows, rank)[:]
                scale = adapter_config.compute_scale(match["module"], rank)
                lora_b = to_float32(unscaled) * np.float32(scale)
                if not (np.isfinite(lora_a).all() and np.isfinite(lora_b).all()):
                    raise StartError(f"{name} contains a value that is not finite")
                self._weights[source_name] = lora_a, lora_b
                digest.update(source_name.encode() + lora_a.tobytes() + lora_b.tobytes())
        if not self._weights:
            raise StartError(f"{path} contains no LoRA weights")
        self.digest = digest.hexdigest()

    def has_update(self, source_name: str) -> bool:
        return source_name in self._weights

    def merge_into(self, source_name: str, weights: RowSource) -> RowSource:
        """Return `weights` plus this adapter's update to the checkpoint matrix `source_name`."""
        factors = self._weights.get(source_name)
        return _MergedRows(weights, *factors) if factors else weights

    def iter_fused_weights(self) -> Iterator[tuple[str, FloatArray, FloatArray]]:
        """Yield the name, lora_a and lora_b of each engine matrix that the adapter changes.

        For a fused matrix, lora_a stacks those of its parts and lora_b is block diagonal.
        """
        for matrix in self._matrices:
            empty_a = np.zeros((0, matrix.columns), np.float32)
            factors = [
                self._weights.get(name, (empty_a, np.zeros((rows, 0), np.float32)))
                for name, rows in matrix.sources
            ]
            fused_a, b_blocks, offset = np.concatenate([lora_a for lora_a, _ in factors]), [], 0
            for lora_a, lora_b in factors:
                padding = offset, len(fused_a) - offset - len(lora_a)
                b_blocks.append(np.pad(lora_b, ((0, 0), padding)))
                offset += len(lora_a)
            if len(fused_a):
                yield matrix.name, fused_a, fuse_rows(matrix, b_blocks)[:]


class _MergedRows:
    def __init__(self, weights: RowSource, lora_a: FloatArray, lora_b: FloatArray) -> None:
        self._weights, self._lora_a, self._lora_b = weights, lora_a, lora_b
        self.shape = weights.shape

    def __getitem__(self, rows: slice) -> FloatArray:
        merged: FloatArray = to_float32(self._weights[rows]) + self._lora_b[rows] @ self._lora_a
        return merged


def _read_adapter_config(path: Path) -> _AdapterConfig:
    options, config = read_json(path, dict[str, Any]), read_json(path, _AdapterConfig)
    require_values(config, peft_type="LORA")
    for option in filter(options.get, _UNSUPPORTED_OPTIONS):
        raise StartError(f"{option} is not supported")
    if config.init_lora_weights not in _SUPPORTED_INITIALIZATIONS:
        raise StartError(f"init_lora_weights {config.init_lora_weights!r} is not supported")
    return config
