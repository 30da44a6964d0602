"""Finds the tensors that store each quantized weight, and checks them against its scheme."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import msgspec
import numpy as np

from tiercel.errors import StartError
from tiercel.models.checkpoint_tensor import Tensor
from tiercel.models.quantization.codes import (
    E4M3_VALUES,
    RowReader,
    decode_fp4_pairs,
    look_up_codes,
    transpose_tensor,
    unpack_columns,
    unpack_rows,
)
from tiercel.models.quantization.scheme import Encoding, QuantizationConfig, WeightScheme
from tiercel.models.quantization.tensors import InvalidWeight, QuantizedExperts, QuantizedMatrix
from tiercel.models.safetensors_index import FLOAT_DTYPES, SafetensorsTensor

_INDEX_DTYPES = ("I32", "I64")
_AWQ_FIELD_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)
# A part of the weight `m.weight` is named `m.weight_scale` or, in AWQ and GPTQ, `m.scales`.
_PACKED_CODES_NAME = re.compile(r"(?P<module>.*\.)qweight|(?P<weight>.*)_(packed|blocks)")


class _WeightParts:
    """The stored tensors of one matrix. A part is a suffix of the weight's or the module's name."""

    def __init__(
        self, tensors: Mapping[str, SafetensorsTensor], name: str, expert_index: int | None
    ) -> None:
        self._tensors, self._name, self._expert_index = tensors, name, expert_index

    def get_name(self, part: str) -> str:
        return (self._name.removesuffix(".weight") if part.startswith(".") else self._name) + part

    def find_part(self, *parts: str) -> str | None:
        """Return the first of `parts` that the checkpoint contains."""
        return next((part for part in parts if self.get_name(part) in self._tensors), None)

    def get_tensor(self, part: str, dtypes: tuple[str, ...]) -> SafetensorsTensor:
        name = self.get_name(part)
        if not (tensor := self._tensors.get(name)):
            raise StartError(f"the checkpoint has no tensor {name}")
        if tensor.dtype not in dtypes:
            raise StartError(f"{name} has dtype {tensor.dtype}; expected {' or '.join(dtypes)}")
        if self._expert_index is None:
            return tensor
        if not tensor.shape or self._expert_index >= tensor.shape[0]:
            raise StartError(f"{name} has shape {tensor.shape}; expected one entry for each expert")
        return tensor.select_subtensor(self._expert_index)

    def get_matrix(self, part: str, dtype: str) -> SafetensorsTensor:
        tensor = self.get_tensor(part, (dtype,))
        if part == "_blocks" and len(tensor.shape) == 3:  # [rows, blocks, bytes per block]
            tensor = replace(tensor, shape=(tensor.shape[0], tensor.shape[1] * tensor.shape[2]))
        if len(tensor.shape) != 2 or 0 in tensor.shape:
            raise StartError(f"{self.get_name(part)} has shape {tensor.shape}; expected a matrix")
        return tensor

    def get_shaped(self, part: str, dtypes: tuple[str, ...], *shape: int) -> SafetensorsTensor:
        """Return the part with `shape`. The checkpoint may omit trailing dimensions of size 1."""
        tensor = self.get_tensor(part, dtypes)
        if tensor.shape + (1,) * (len(shape) - len(tensor.shape)) != shape:
            raise StartError(f"{self.get_name(part)} has shape {tensor.shape}; expected {shape}")
        return replace(tensor, shape=shape)


def _count_blocks(shape: tuple[int, int], scheme: WeightScheme) -> tuple[int, int]:
    (rows, columns), (block_rows, block_columns) = shape, scheme.block_shape
    return -(-rows // (block_rows or rows)), -(-columns // (block_columns or columns))


def _count_words(code_count: int, bits: int) -> int:
    return -(-code_count * bits // 32)


def _open_scales(parts: _WeightParts, part: str, grid: tuple[int, int]) -> RowReader:
    scales = parts.get_shaped(part, (*FLOAT_DTYPES, "F8_E4M3", "F8_E8M0", "U8"), *grid)
    return (replace(scales, dtype="F8_E8M0") if scales.dtype == "U8" else scales).__getitem__


def _add_group_indices(matrix: QuantizedMatrix, parts: _WeightParts, part: str) -> QuantizedMatrix:
    """Return `matrix` with the act-order that its index tensor, not its scheme, specifies."""
    scheme, column_count, group_indices = matrix.scheme, matrix.shape[1], None
    if scheme.has_act_order or parts.find_part(part):
        tensor = parts.get_shaped(part, _INDEX_DTYPES, column_count)
        indices, (_, group_count) = tensor[:], _count_blocks(matrix.shape, scheme)
        sequential = np.arange(column_count) // (scheme.block_shape[1] or column_count)
        # compressed-tensors fills an unused index tensor with -1.
        if (indices != sequential).any() and (indices != -1).any():
            if indices.min() < 0 or indices.max() >= group_count:
                name = parts.get_name(part)
                raise StartError(f"{name} has an index outside the range 0 to {group_count - 1}")
            group_indices = tensor
    scheme = msgspec.structs.replace(scheme, has_act_order=group_indices is not None)
    return replace(matrix, scheme=scheme, group_indices=group_indices)


def _open_8bit(parts: _WeightParts, scheme: WeightScheme) -> QuantizedMatrix:
    codes = parts.get_matrix("", "F8_E4M3" if scheme.encoding == "fp8" else "I8")
    shape = codes.shape[0], codes.shape[1]
    grid = _count_blocks(shape, scheme)
    read_codes: RowReader = codes.__getitem__
    if scheme.encoding == "fp8":
        read_codes = look_up_codes(read_codes, E4M3_VALUES)
    # Despite its name, `_scale_inv` also multiplies the codes.
    read_scales = _open_scales(parts, parts.find_part("_scale_inv") or "_scale", grid)
    read_zero_points = None
    if not scheme.is_symmetric or parts.find_part("_zero_point"):
        read_zero_points = parts.get_shaped("_zero_point", (codes.dtype,), *grid).__getitem__
    matrix = QuantizedMatrix(shape, scheme, read_codes, read_scales, read_zero_points)
    return _add_group_indices(matrix, parts, "_g_idx")


def _open_packed_int(parts: _WeightParts, scheme: WeightScheme) -> QuantizedMatrix:
    """Signed codes and packed zero points are stored plus 2^(bits - 1)."""
    rows, columns = map(int, parts.get_shaped("_shape", _INDEX_DTYPES, 2)[:])
    if min(rows, columns) < 1:
        raise StartError(f"{parts.get_name('_shape')} contains the shape {rows, columns}")
    words = parts.get_shaped("_packed", ("I32",), rows, _count_words(columns, scheme.bits))
    grid = _count_blocks((rows, columns), scheme)
    read_zero_points: RowReader | None = None
    code_offset = 2 ** (scheme.bits - 1)
    if not scheme.is_symmetric or parts.find_part("_zero_point"):
        if parts.get_tensor("_zero_point", ("I32", "I8")).dtype == "I8":
            read_zero_points = parts.get_shaped("_zero_point", ("I8",), *grid).__getitem__
        else:
            word_rows = _count_words(grid[0], scheme.bits)
            zero_points = parts.get_shaped("_zero_point", ("I32",), word_rows, grid[1])
            read_zero_points, code_offset = unpack_rows(zero_points.__getitem__, scheme.bits), 0
    matrix = QuantizedMatrix(
        (rows, columns),
        scheme,
        unpack_columns(words.__getitem__, scheme.bits, columns),
        _open_scales(parts, "_scale", grid),
        read_zero_points,
        code_offset=code_offset,
    )
    return _add_group_indices(matrix, parts, "_g_idx")


def _open_awq_or_gptq(parts: _WeightParts, scheme: WeightScheme) -> QuantizedMatrix:
    """All parts are transposed. A word holds rows, except that GPTQ's qweight packs columns."""
    words, bits = parts.get_matrix(".qweight", "I32"), scheme.bits
    field_order = _AWQ_FIELD_ORDER if scheme.encoding == "awq" else ()
    if scheme.encoding == "awq":
        rows, columns = words.shape[1] * 32 // bits, words.shape[0]
        read_codes = unpack_rows(transpose_tensor(words), bits, field_order)
    else:
        rows, columns = words.shape[1], words.shape[0] * 32 // bits
        read_codes = unpack_columns(transpose_tensor(words), bits, columns)
    _, group_count = _count_blocks((rows, columns), scheme)
    read_scales = transpose_tensor(parts.get_shaped(".scales", FLOAT_DTYPES, group_count, rows))
    zero_points = parts.get_shaped(".qzeros", ("I32",), group_count, _count_words(rows, bits))
    read_zero_points = unpack_rows(transpose_tensor(zero_points), bits, field_order)
    if scheme.encoding == "gptq":  # A zero point of 0 wraps around to the largest code.
        read_zero_points = look_up_codes(read_zero_points, np.roll(np.arange(2**bits), -1))
    matrix = QuantizedMatrix((rows, columns), scheme, read_codes, read_scales, read_zero_points)
    return _add_group_indices(matrix, parts, ".g_idx")


def _open_fp4(parts: _WeightParts, scheme: WeightScheme) -> QuantizedMatrix:
    codes = parts.get_matrix(parts.find_part("_packed", "_blocks") or "", "U8")
    shape = codes.shape[0], 2 * codes.shape[1]
    read_codes = decode_fp4_pairs(codes.__getitem__)
    if not scheme.is_symmetric:
        raise StartError(f"{parts.get_name('')} has FP4 zero points, which are not supported")
    scale_part = parts.find_part("_scales") or "_scale"
    read_scales = _open_scales(parts, scale_part, _count_blocks(shape, scheme))
    if scheme.encoding == "mxfp4":
        return QuantizedMatrix(shape, scheme, read_codes, read_scales)
    # NVFP4 has a second scale for the tensor. compressed-tensors stores its reciprocal.
    parts.get_tensor(scale_part, ("F8_E4M3",))
    global_part = parts.find_part("_scale_2") or "_global_scale"
    global_scale = parts.get_shaped(global_part, FLOAT_DTYPES, 1)[:].astype(np.float32)
    apply_scale = np.multiply if global_part == "_scale_2" else np.divide
    return QuantizedMatrix(
        shape,
        scheme,
        read_codes,
        lambda rows: apply_scale(read_scales(rows).astype(np.float32), global_scale),
    )


_OPENERS: dict[Encoding, Callable[[_WeightParts, WeightScheme], QuantizedMatrix]] = {
    "fp8": _open_8bit,
    "int8": _open_8bit,
    "packed_int": _open_packed_int,
    "awq": _open_awq_or_gptq,
    "gptq": _open_awq_or_gptq,
    "gptq_v2": _open_awq_or_gptq,
    "mxfp4": _open_fp4,
    "nvfp4": _open_fp4,
}


def _open_matrix(parts: _WeightParts, schemes: list[WeightScheme]) -> QuantizedMatrix:
    """Use the first of `schemes` that the parts' dtypes and shapes match."""
    if part := parts.find_part(".pre_quant_scale"):
        raise StartError(f"{parts.get_name(part)} scales the input, which is not supported")
    errors = []
    for scheme in schemes:
        try:
            return _OPENERS[scheme.encoding](parts, scheme)
        except StartError as error:
            errors.append(str(error))
    reason = errors[0] if errors else f"{parts.get_name('')} is quantized"
    raise StartError(f"the weights do not match quantization_config: {reason}")


def _open_weight(
    tensors: Mapping[str, SafetensorsTensor],
    name: str,
    codes_name: str,
    schemes: list[WeightScheme],
) -> Tensor:
    shape = tensors[codes_name].shape
    expert_count = shape[0] if len(shape) > 2 else 0
    try:
        if not expert_count:
            return _open_matrix(_WeightParts(tensors, name, None), schemes)
        experts = [_WeightParts(tensors, name, index) for index in range(expert_count)]
        matrices = [_open_matrix(parts, schemes) for parts in experts]
    except StartError as error:  # It may belong to a vision encoder or an MTP head that is unused.
        return InvalidWeight((expert_count, 0, 0) if expert_count else (0, 0), str(error))
    # gpt-oss stores float experts as [columns, rows], but MXFP4 ones as [rows, columns].
    return QuantizedExperts(matrices, is_transposed=codes_name.endswith("_blocks"))


def iter_quantized_weights(
    tensors: Mapping[str, SafetensorsTensor], config: QuantizationConfig
) -> Iterator[tuple[str, Tensor]]:
    """Yield each quantized weight with the name and shape that it has in a float checkpoint."""
    all_schemes = config.list_schemes()
    for stored_name, codes in tensors.items():
        if match := _PACKED_CODES_NAME.fullmatch(stored_name):
            name = match["weight"] or f"{match['module']}weight"
        elif codes.dtype not in FLOAT_DTYPES and (
            f"{stored_name}_scale" in tensors or f"{stored_name}_scale_inv" in tensors
        ):
            name = stored_name
        else:
            continue
        schemes = all_schemes
        if len(schemes) > 1 and (predicted := config.find_scheme(name.removesuffix(".weight"))):
            schemes = [predicted, *all_schemes]
        yield name, _open_weight(tensors, name, stored_name, schemes)
