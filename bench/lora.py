"""Random LoRA adapters of rank 16 that modify every matrix of every layer."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from bench.baselines.common import CACHE_DIRECTORY, get_cache_key
from bench.model_info import ModelInfo
from tiercel.models.architectures import read_model_config
from tiercel.models.tensor_table import list_layer_matrices

_RANK = 16


def create_random_adapter(model: ModelInfo, seed: int) -> Path:
    directory = CACHE_DIRECTORY / f"adapter-{seed}-{get_cache_key(model)}"
    if (directory / "adapter_config.json").exists():
        return directory
    config, random, tensors = read_model_config(model.directory), np.random.default_rng(seed), {}
    for matrix in list_layer_matrices(config):
        for name, rows in matrix.sources:
            for factor, size in (("A", (_RANK, matrix.columns)), ("B", (rows, _RANK))):
                values = random.normal(0, 0.01, size).astype(np.float32)
                tensors[f"base_model.model.model.{name}.lora_{factor}.weight"] = values
    directory.mkdir(parents=True, exist_ok=True)
    save_file(tensors, directory / "adapter_model.safetensors")
    (directory / "adapter_config.json").write_text(json.dumps({"r": _RANK, "lora_alpha": _RANK}))
    return directory
