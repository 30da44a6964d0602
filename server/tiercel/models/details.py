"""Describes a checkpoint for model listings, without reading its weights."""

import hashlib
from pathlib import Path

import msgspec

from tiercel import _engine
from tiercel.models.config import ModelConfig
from tiercel.models.files import list_weight_files, read_json
from tiercel.rpc.nodes import ModelDetails


class _FamilyField(msgspec.Struct):
    model_type: str = ""


def read_model_details(directory: Path, config: ModelConfig) -> ModelDetails:
    statuses = {path.resolve(): path.stat() for path in list_weight_files(directory)}
    identities = [(str(path), file.st_size, file.st_mtime_ns) for path, file in statuses.items()]
    return ModelDetails(
        family=read_json(directory / "config.json", _FamilyField).model_type,
        parameter_count=_count_parameters(config),
        size_bytes=sum(status.st_size for status in statuses.values()),
        modified_at=max(status.st_mtime for status in statuses.values()),
        digest=hashlib.sha256(str(identities).encode()).hexdigest(),
    )


def _count_parameters(config: ModelConfig) -> int:
    """Count the text model's weights, without biases."""
    sizes = {spec.name: spec.rows * spec.columns for spec in _engine.list_tensors(config)}
    return sum(sizes.values()) - sizes.get("lm_head", 0) * config.has_tied_embeddings
