"""The parts of an encoder's GGUF file that a decoder's lacks: its pooling and its output layers."""

import json
from pathlib import Path
from typing import Any

import msgspec

from tiercel.errors import StartError
from tiercel.models.gguf_index import INDEX_FILE_NAME, GgufIndex, GgufTensor

Json = dict[str, Any]

_POOLING_MODES = {1: "mean", 2: "cls", 3: "lasttoken"}  # by gguf.PoolingType
# The names in transformers of ModernBERT's prediction head and classifier.
_HEAD_NAMES = {"cls": "head.dense", "cls.norm": "head.norm", "cls.output": "classifier"}
_DENSE_MODULES = {"dense_2.weight": "2_Dense", "dense_3.weight": "3_Dense"}  # of EmbeddingGemma


def convert_modernbert_fields(fields: Json, tensors: dict[str, GgufTensor]) -> Json:
    """Return the fields of config.json that differ from a decoder's."""
    config = {
        # The converter copies norm_eps to this key. transformers ignores the source of the other.
        "norm_eps": fields["attention.layer_norm_rms_epsilon"],
        "norm_bias": "output_norm.bias" in tensors,
        "local_attention": fields["attention.sliding_window"],
        "global_attn_every_n_layers": fields.get("attention.sliding_window_pattern", 3),
        "global_rope_theta": fields["rope.freq_base"],
        "local_rope_theta": fields.get("rope.freq_base_swa", 10_000),
        "hidden_activation": fields.get("hidden_activation", "gelu"),
        "rope_scaling": None,
    }
    if classifier := tensors.get("cls.output.weight"):
        label_count = classifier.shape[0] if len(classifier.shape) == 2 else 1
        config |= {
            "architectures": ["ModernBertForSequenceClassification"],
            "id2label": dict.fromkeys(range(label_count), ""),
            # Older converters omit both fields. These defaults are llama.cpp's.
            "classifier_pooling": _get_pooling_mode(fields.get("classifier.pooling_type", 1)),
            "classifier_activation": fields.get("classifier.activation", "gelu"),
            "classifier_bias": "cls.bias" in tensors,
        }
    return config


def extract_head_tensors(tensors: dict[str, GgufTensor], hidden_size: int) -> dict[str, GgufTensor]:
    """Remove ModernBERT's head from `tensors`, and return it under its names in transformers."""
    head = {
        f"{name}.{suffix}": tensor
        for gguf_name, name in _HEAD_NAMES.items()
        for suffix in ("weight", "bias")
        if (tensor := tensors.pop(f"{gguf_name}.{suffix}", None))
    }
    if weight := head.get("classifier.weight"):  # Quantization drops a leading dimension of 1.
        head["classifier.weight"] = msgspec.structs.replace(weight, shape=(1, hidden_size))
    return head


def write_modules(
    directory: Path, pooling_type: int | None, tensors: dict[str, GgufTensor]
) -> None:
    """Write the sentence-transformers files, and remove the modules' weights from `tensors`.

    A file does not record whether the model normalizes its vectors. llama.cpp's server does.
    """
    module_configs: dict[str, Json] = {
        "1_Pooling": {"pooling_mode": _get_pooling_mode(pooling_type or 1)}
    }
    for name, path in _DENSE_MODULES.items():
        if weight := tensors.pop(name, None):
            module_configs[path] = {
                "out_features": weight.shape[0],
                "bias": False,
                "activation_function": "Identity",
            }
            (directory / path).mkdir()
            index = GgufIndex([weight.path], {"linear.weight": weight})
            (directory / path / INDEX_FILE_NAME).write_bytes(msgspec.json.encode(index))
    for path, config in module_configs.items():
        (directory / path).mkdir(exist_ok=True)
        (directory / path / "config.json").write_text(json.dumps(config))
    modules = [{"type": path.partition("_")[2], "path": path} for path in module_configs]
    (directory / "modules.json").write_text(json.dumps([*modules, {"type": "Normalize"}]))


def _get_pooling_mode(pooling_type: int) -> str:
    if pooling_type not in _POOLING_MODES:
        raise StartError(f"pooling_type {pooling_type} is not supported")
    return _POOLING_MODES[pooling_type]
