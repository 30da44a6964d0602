"""The GPU's integer matmul and attention, at the sizes that select each kernel and tiling."""

import numpy as np
import pytest

from tests.support.gpu import ON_EMULATOR, requires_hardware
from tests.support.numerics import (
    add_sampling_margin,
    compute_reference_attention,
    compute_relative_error,
    get_int8_error,
    make_attention_inputs,
    make_normal_array,
)
from tiercel.ops import KVCache, Matrix

# The column counts have the odd factors 1, 3, 7, 15 and 37, which select the Hartley transform's
# size. The count of 100 is padded.
SHAPES = [(64, 64), (200, 100), (130, 192), (640, 448), (64, 960), (70, 2368), (64, 4096)]
MODEL_SHAPES = [(4096, 14336), (28672, 4096), (2048, 8192), (3072, 2048), (3584, 18944)]


@pytest.mark.parametrize(
    ("rows", "columns"),
    [*SHAPES, *(pytest.param(*shape, marks=requires_hardware) for shape in MODEL_SHAPES)],
)
@pytest.mark.parametrize("format", ["q8", "q4"])
def test_matmul_is_bit_identical_to_cpu(gpu, rows, columns, format):
    token_counts = [1, 3, 16, 17, 40]
    if not ON_EMULATOR:
        token_counts += [130, 256]
    elif columns < 500:
        token_counts += [130]
    weights = make_normal_array(rows, columns)
    inputs = make_normal_array(max(token_counts), columns, seed=1)
    expected = Matrix(gpu.cpu, weights, format=format)(inputs)
    matrix = Matrix(gpu, weights, format=format)
    for token_count in token_counts:
        np.testing.assert_array_equal(matrix(inputs[:token_count]), expected[:token_count])


@pytest.mark.parametrize(
    "columns", [1024, 1536, 2048, 2560, 3072, 3584, 4096, 5120, 6144, 8192, 12288, 14336]
)
def test_fixed_width_rotation_is_bit_identical_to_cpu(gpu, columns):
    # With more tokens than the GPU has resident blocks, a block rotates several rows.
    token_count = (32 if columns < 3000 else 16) if ON_EMULATOR else 1000
    weights = make_normal_array(16, columns)
    inputs = make_normal_array(token_count, columns, seed=1)
    inputs[1], inputs[2, -1], inputs[3, 5] = 0, np.nan, 1e4
    balance = np.linspace(0.5, 2, columns)
    actual = Matrix(gpu, weights, balance)(inputs)
    np.testing.assert_array_equal(actual, Matrix(gpu.cpu, weights, balance)(inputs))
    assert np.isnan(actual).any(axis=1).nonzero()[0].tolist() == [2]


@pytest.mark.parametrize(
    ("rows", "columns"),
    [(320, 192), (130, 1216), pytest.param(6144, 4096, marks=requires_hardware)],
)
def test_unrotated_q4_matmul_is_batch_invariant(gpu, rows, columns):
    matrix = Matrix(gpu, make_normal_array(rows, columns), format="q4_unrotated")
    inputs = make_normal_array(80, columns, seed=1)
    batched = matrix(inputs)
    for token_count in [1, 9, 20]:
        np.testing.assert_array_equal(matrix(inputs[-token_count:]), batched[-token_count:])


@pytest.mark.parametrize("kv_bits", [8, 16])
@pytest.mark.parametrize(
    ("token_count", "query_heads", "kv_heads", "head_size"),
    [
        (1100, 2, 1, 64),
        (530, 3, 1, 126),
        (520, 1, 1, 256),
        (520, 1, 1, 512),
        pytest.param(5000, 32, 8, 128, marks=requires_hardware),
        pytest.param(2500, 14, 2, 64, marks=requires_hardware),
        pytest.param(2500, 8, 4, 256, marks=requires_hardware),
    ],
)
def test_split_attention_is_bit_identical_to_unsplit(
    gpu, int8_kv_gpu, token_count, query_heads, kv_heads, head_size, kv_bits
):
    queries, keys, values = make_attention_inputs(token_count, query_heads, kv_heads, head_size)
    pages = np.random.default_rng(0).permutation(token_count // 64 + 1).tolist()
    cache = KVCache(
        gpu if kv_bits == 16 else int8_kv_gpu,
        pages=len(pages),
        query_heads=query_heads,
        kv_heads=kv_heads,
        head_size=head_size,
    )
    cache.write(pages, 0, keys, values)
    first_position = token_count - 256
    unsplit = cache.attend(pages, first_position, queries[first_position:])
    expected = compute_reference_attention(queries, keys, values)[first_position:]
    # Queries, keys, probabilities and values are each rounded to fp16, by at most 2^-11, or all but
    # the probabilities to int8. The errors are independent, so they add in quadrature.
    int8_error = add_sampling_margin(np.sqrt(3) * get_int8_error(head_size), unsplit.size)
    assert compute_relative_error(unsplit, expected) < (2**-10 if kv_bits == 16 else int8_error)
    before_boundary = max(first_position, (token_count - 1) // 512 * 512 - 2)
    ranges = [
        (token_count - 1, 1),
        (first_position, 3),
        (token_count - 30, 30),
        (before_boundary, 4),
    ]
    for start, count in ranges:
        result = cache.attend(pages, start, queries[start : start + count])
        np.testing.assert_array_equal(
            result, unsplit[start - first_position : start - first_position + count]
        )


@pytest.mark.parametrize("magnitude", [1e-3, 1, 300])
def test_int8_attention_keeps_precision_beside_outlier_channels(int8_kv_gpu, magnitude):
    queries, keys, values = make_attention_inputs(100, 2, 1, 128)
    values = magnitude * values
    values[..., 5] *= 30
    cache = KVCache(int8_kv_gpu, pages=2, query_heads=2, kv_heads=1, head_size=128)
    cache.write([0, 1], 0, keys, values)
    actual = cache.attend([0, 1], 0, queries)[..., 6:]
    expected = compute_reference_attention(queries, keys, values)[..., 6:]
    # The rotation spreads the outlier, so the step grows with the RMS of 2.8 and not with its 30.
    assert compute_relative_error(actual, expected) < np.hypot(2**0.5, 2.8) * get_int8_error(128)
