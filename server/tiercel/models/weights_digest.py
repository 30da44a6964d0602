"""Identifies a model's weights by their content, without loading them."""

import hashlib
import os
from pathlib import Path

from tiercel.models.architectures import read_model_config
from tiercel.models.files import list_weight_files
from tiercel.models.precision import get_precision
from tiercel.models.source import resolve_adapter_directory, resolve_model_directory
from tiercel.rpc.nodes import WeightsSpec

_SAMPLE_COUNT, _SAMPLE_BYTES = 1024, 256  # for each file


def compute_weights_digest(weights: WeightsSpec) -> str:
    """Hash the precision, and samples of the checkpoint and its adapters. May raise StartError.

    The result does not depend on paths or timestamps, so it is the same on another machine.
    """
    directory = resolve_model_directory(weights.source)
    precision = get_precision(read_model_config(directory, weights.precision))
    digest = hashlib.sha256(f"{precision} {weights.merged} {sorted(weights.adapters)}".encode())
    paths = list_weight_files(directory)
    for _, source in sorted(weights.adapters.items()):
        paths += sorted(resolve_adapter_directory(source).glob("adapter_*"))
    for path in paths:
        digest.update(_read_samples(path))
    return digest.hexdigest()[:16]


def _read_samples(path: Path) -> bytes:
    with path.open("rb") as file:
        size = path.stat().st_size
        offsets = range(0, size, max(_SAMPLE_BYTES, size // _SAMPLE_COUNT))
        return b"".join(os.pread(file.fileno(), _SAMPLE_BYTES, offset) for offset in offsets)
