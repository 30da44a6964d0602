"""Reads tensors from safetensors or GGUF files, a range of rows at a time."""

import re
from collections.abc import Iterable
from pathlib import Path

from tiercel.errors import StartError
from tiercel.models.checkpoint_tensor import Tensor, WeightGrid
from tiercel.models.expert_tensors import split_expert_tensors
from tiercel.models.files import list_weight_files
from tiercel.models.gguf_index import read_gguf_index
from tiercel.models.quantization.methods import read_quantization_config
from tiercel.models.safetensors_index import FLOAT_DTYPES, read_safetensors_index

_BASE_MODEL_PREFIX = re.compile(r"^((model|language_model|text_model|transformer|bert|roberta)\.)+")


def normalize_tensor_name(name: str) -> str:
    """Remove base-model prefixes, and replace the legacy `gamma` and `beta` suffixes."""
    name = _BASE_MODEL_PREFIX.sub("", name)
    return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")


class Checkpoint:
    def __init__(self, source: Path) -> None:
        """Index the tensors of `source`, which is a model directory or a safetensors file.

        A quantized weight appears as F32, with its name and shape in a float checkpoint.
        """
        self.tensors: dict[str, Tensor] = {}
        if index := read_gguf_index(source):
            self.tensors |= index.tensors
            return
        stored_tensors = {
            normalize_tensor_name(name): tensor
            for path in (list_weight_files(source) if source.is_dir() else [source])
            for name, tensor in read_safetensors_index(path).items()
        }
        self.tensors |= stored_tensors
        if quantization := read_quantization_config(source):
            from tiercel.models.quantization.layouts import iter_quantized_weights

            self.tensors |= iter_quantized_weights(stored_tensors, quantization)
        self.tensors = split_expert_tensors(self.tensors)

    def find_grid(self, module_names: Iterable[str]) -> WeightGrid | None:
        """Return the 4-bit grid of the matrix that fuses these modules, if it has one."""
        tensors = (self.tensors.get(f"{name}.weight") for name in module_names)
        grids = {getattr(tensor, "find_grid", lambda: None)() for tensor in tensors}
        return grids.pop() if len(grids) == 1 else None

    def get_tensor(self, name: str, *shape: int) -> Tensor:
        """Return the tensor, after checking its dtype and shape. Raises StartError."""
        tensor = self.tensors.get(name)
        if tensor is None:
            raise StartError(f"the checkpoint has no tensor {name}")
        if tensor.dtype not in FLOAT_DTYPES:
            raise StartError(
                f"{name} has dtype {tensor.dtype}; expected F32, F16 or BF16, "
                "or a tensor of scales and a quantization_config in config.json"
            )
        if tensor.shape != shape:
            raise StartError(f"{name} has shape {tensor.shape}, but the config implies {shape}")
        return tensor
