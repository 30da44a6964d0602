"""Applies the tensor scale of NVFP4 weights, which a GGUF file stores as a separate tensor."""

import re

from gguf import GGMLQuantizationType
from msgspec.structs import replace

from tiercel.errors import StartError
from tiercel.models.gguf_index import GgufTensor

_WEIGHT_NAME = re.compile(r"(?P<module>.*?)(\.(?P<expert>\d+))?\.weight")


def fold_tensor_scales(tensors: dict[str, GgufTensor]) -> dict[str, GgufTensor]:
    """Return `tensors` with each NVFP4 matrix's scale in its `scale` field, instead of beside it.

    Experts must already be split, as in `blk.0.ffn_up_exps.7.weight`. Input scales are dropped,
    because the engine quantizes activations itself.
    """
    result = dict(tensors)
    for name, tensor in tensors.items():
        match = _WEIGHT_NAME.fullmatch(name)
        if not match or tensor.ggml_type != GGMLQuantizationType.NVFP4:
            continue
        scale_name, index = f"{match['module']}.scale", int(match["expert"] or 0)
        result.pop(f"{match['module']}.input_scale", None)
        result.pop(scale_name, None)
        if scales := tensors.get(scale_name):
            if len(scales.shape) != 1 or (
                index >= scales.shape[0] if match["expert"] else scales.shape != (1,)
            ):
                raise StartError(f"{scale_name} has shape {scales.shape}; expected one per matrix")
            scale = float(scales[index : index + 1][0])
            if not abs(scale) < float("inf"):
                raise StartError(f"{scale_name} contains a value that is not finite")
            result[name] = replace(tensor, scale=scale)
    return result
