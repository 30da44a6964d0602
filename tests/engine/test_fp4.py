"""The fp4 format, compared with the gguf library's dequantization of MXFP4 and NVFP4 blocks."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as GgmlType

from tests.support.numerics import (
    add_sampling_margin,
    compute_relative_error,
    get_int8_error,
    make_normal_array,
)
from tiercel.errors import StartError
from tiercel.models.gguf.tensor_scales import fold_tensor_scales
from tiercel.models.gguf_index import GgufTensor
from tiercel.ops import Matrix, Processor, supported_isas

FP4_GROUP_SIZE = 16


def make_blocks(ggml_type, rows, columns, scale_range):
    """Return random blocks, each of which starts with a byte from `scale_range` for each group."""
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
    generator = np.random.default_rng(0)
    blocks = generator.integers(0, 256, (rows, columns // block_size, block_bytes), np.uint8)
    scales = blocks[..., : -block_size // 2]
    scales[:] = generator.integers(*scale_range, scales.shape)
    return blocks.reshape(rows, -1)


def read_packed_values(weights):
    """Return 127 times the packed weights. That input's scale is exactly 1."""
    return Matrix(Processor(1), weights, format="fp4")(127 * np.eye(weights.shape[1])).T


@pytest.mark.parametrize(
    ("ggml_type", "scale_range"), [(GgmlType.MXFP4, (105, 131)), (GgmlType.NVFP4, (0, 127))]
)
def test_packed_values_equal_dequantized_blocks(ggml_type, scale_range):
    weights = gguf.dequantize(make_blocks(ggml_type, 70, 320, scale_range), ggml_type)
    weights[3], weights[4, 16:] = 0, 0
    weights[5, :16] = np.eye(16)[0] * 3 * 2**-5
    np.testing.assert_array_equal(read_packed_values(weights), 127 * weights)


def test_rows_may_have_different_tensor_scales():
    weights = gguf.dequantize(make_blocks(GgmlType.NVFP4, 640, 320, (0, 127)), GgmlType.NVFP4)
    weights *= np.exp(5 * make_normal_array(640, 1), dtype=np.float32)
    np.testing.assert_allclose(read_packed_values(weights), 127 * weights, rtol=2**-20)


@pytest.mark.parametrize("isa", supported_isas())
def test_matmul_is_accurate_and_batch_invariant(isa):
    weights = gguf.dequantize(make_blocks(GgmlType.MXFP4, 70, 2880, (120, 124)), GgmlType.MXFP4)
    x = make_normal_array(20, 2880, seed=1)
    weights[0], weights[1], x[0], x[1] = 6, -6, 1, -1  # the largest integer sums
    matrix = Matrix(Processor(1, isa), weights, format="fp4")
    actual = matrix(x)
    np.testing.assert_allclose(actual[:2], x[:2] @ weights.T, rtol=1e-5, atol=1e-4)
    tolerance = add_sampling_margin(get_int8_error(FP4_GROUP_SIZE), actual[2:, 2:].size)
    assert compute_relative_error(actual[2:, 2:], x[2:] @ weights[2:].T) < tolerance
    for token_count in range(1, 9):
        np.testing.assert_array_equal(matrix(x[-token_count:]), actual[-token_count:])
    x[0, 5] = np.nan
    assert np.isnan(matrix(x)[0]).all()


def test_other_weights_are_rejected():
    with pytest.raises(ValueError, match="dequantized from MXFP4 or NVFP4"):
        Matrix(Processor(1), make_normal_array(2, 64), format="fp4")


def test_gguf_tensor_scales_multiply_nvfp4_weights(tmp_path):
    blocks, scales = make_blocks(GgmlType.NVFP4, 4, 64, (1, 127)), np.float32([0.3, 0.007])
    path = tmp_path / "data"
    path.write_bytes(scales.tobytes() + blocks.tobytes())
    weight = GgufTensor(str(path), scales.nbytes, blocks.nbytes, GgmlType.NVFP4, (4, 64))
    one_scale, two_scales = (GgufTensor(str(path), 0, 4 * n, GgmlType.F32, (n,)) for n in (1, 2))
    tensors = fold_tensor_scales(
        {
            "blk.0.attn_q.weight": weight,
            "blk.0.attn_q.scale": one_scale,
            "blk.0.attn_q.input_scale": one_scale,
            "blk.0.ffn_up_exps.1.weight": weight,
            "blk.0.ffn_up_exps.scale": two_scales,
        }
    )
    for tensor, scale in zip(tensors.values(), scales, strict=True):
        assert tensor.grid_format == "fp4"
        np.testing.assert_array_equal(tensor[:], gguf.dequantize(blocks, GgmlType.NVFP4) * scale)
    with pytest.raises(StartError, match=r"blk.0.attn_q.scale has shape \(2,\)"):
        fold_tensor_scales({"blk.0.attn_q.weight": weight, "blk.0.attn_q.scale": two_scales})
