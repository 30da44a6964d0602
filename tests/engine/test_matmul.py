from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support.engine import copy_with_thread_count
from tests.support.numerics import (
    FLOAT32_ROUNDOFF,
    add_sampling_margin,
    compute_relative_error,
    get_int8_error,
    make_normal_array,
)
from tiercel.ops import TILE, Matrix, Processor, supported_isas

Q4_GROUP_SIZE = 32
TOKEN_COUNTS = [1, 8, 9, 20, 70]


def get_q8_tolerance(columns, output_count):
    """Return the relative error of a q8 matmul, which quantizes both of its operands."""
    return add_sampling_margin(np.sqrt(2) * get_int8_error(max(TILE, columns)), output_count)


def dequantize_q4(weights):
    """Return the values that q4 stores for `weights`.

    A rotated one-hot input has one magnitude if the width is a power of two, so it is then
    quantized exactly.
    """
    return Matrix(Processor(1), weights, format="q4")(np.eye(weights.shape[1])).T


def round_to_bfloat16(values):
    return torch.tensor(values).bfloat16().double().numpy()


@pytest.mark.parametrize(
    ("token_count", "rows", "columns"),
    [(40, 1, 1), (1, 64, 64), (5, 70, 100), (13, 200, 960), (97, 130, 576), (7, 64, 11008)],
)
def test_q8_matches_float64(device, token_count, rows, columns):
    weights = make_normal_array(rows, columns)
    x = make_normal_array(token_count, columns, seed=1)
    error = compute_relative_error(Matrix(device, weights)(x), x.astype(np.float64) @ weights.T)
    assert error < get_q8_tolerance(columns, token_count * rows)


def test_q4_quantization_error():
    weights = make_normal_array(256, 512)
    # The range of 32 normal values has an RMS of 4.2, which a min-max grid divides into 15 steps.
    squared_error = (4.2 / 15) ** 2 / 12
    # That mean of 32 squared uniform errors has a relative standard deviation of sqrt(0.8 / 32),
    # and the best of the candidate grids is more than one of those below the mean.
    squared_error *= 1 - np.sqrt(0.8 / Q4_GROUP_SIZE)
    assert compute_relative_error(dequantize_q4(weights), weights) < np.sqrt(squared_error)


@pytest.fixture(scope="module")
def q4_weights():
    weights = make_normal_array(70, 2048)
    return weights, dequantize_q4(weights)


@pytest.mark.parametrize("token_count", TOKEN_COUNTS)
def test_q4_matches_dequantized_weights(device, q4_weights, token_count):
    weights, dequantized = q4_weights
    x = make_normal_array(token_count, weights.shape[1], seed=1)
    actual = Matrix(device, weights, format="q4")(x)
    # Only the input's rounding to int8 remains.
    tolerance = add_sampling_margin(get_int8_error(x.shape[1]), actual.size)
    assert compute_relative_error(actual, x.astype(np.float64) @ dequantized.T) < tolerance


@pytest.mark.parametrize("token_count", TOKEN_COUNTS)
def test_bf16_matches_rounded_weights(device, token_count):
    columns = 2304
    weights = make_normal_array(70, columns)
    x = round_to_bfloat16(make_normal_array(token_count, columns, seed=1))  # as a GPU rounds it
    actual = Matrix(device, weights, format="bf16")(x)
    # The products are exact, and each addition rounds a float32 partial sum.
    tolerance = columns * FLOAT32_ROUNDOFF
    assert compute_relative_error(actual, x @ round_to_bfloat16(weights).T) < tolerance


def test_rotation_limits_error_from_input_outlier(device):
    columns, outlier = 960, 100
    weights, x = make_normal_array(64, columns), make_normal_array(8, columns, seed=1)
    x[:, 17], weights[:, 17] = outlier, 0
    # The error grows with the input's norm, by a factor of 3.4. Without a rotation it would grow
    # with the input's maximum, to 100 / 127 / sqrt(12) = 23%.
    tolerance = get_q8_tolerance(columns, 8 * 64) * np.sqrt(1 + outlier**2 / columns)
    assert compute_relative_error(Matrix(device, weights)(x), x @ weights.T) < tolerance


def test_balance_preserves_product_and_reduces_error():
    column_scales = np.exp(2 * make_normal_array(256, seed=2))
    weights = make_normal_array(64, 256) / column_scales
    x = make_normal_array(8, 256, seed=1) * column_scales
    cpu, expected, tolerance = Processor(1), x @ weights.T, get_q8_tolerance(256, 8 * 64)
    assert compute_relative_error(Matrix(cpu, weights, 1 / column_scales)(x), expected) < tolerance
    assert compute_relative_error(Matrix(cpu, weights)(x), expected) > 10 * tolerance


def test_result_is_independent_of_batch_and_thread_count(device):
    weights, x = make_normal_array(130, 320), make_normal_array(110, 320, seed=1)
    expected = Matrix(copy_with_thread_count(device, 3), weights)(x)
    matrix = Matrix(copy_with_thread_count(device, 1), weights)
    for token_count in [*range(1, 18), 100]:
        np.testing.assert_array_equal(matrix(x[-token_count:]), expected[-token_count:])


@pytest.mark.parametrize("format", ["q8", "q4", "q4_unrotated", "bf16"])
def test_packed_bytes_are_independent_of_isa(format):
    weights = make_normal_array(100, 960)
    matrices = [Matrix(Processor(2, isa), weights, format=format) for isa in supported_isas()]
    assert len({matrix.packed.tobytes() for matrix in matrices}) == 1


def test_zero_and_empty_inputs(device):
    matrix = Matrix(device, make_normal_array(10, 20))
    assert not matrix(np.zeros((2, 20))).any()
    assert matrix(np.zeros((0, 20))).shape == (0, 10)


def test_rejects_invalid_arguments():
    cpu = Processor(1)
    with pytest.raises(ValueError, match=r"x must be \[tokens, 20\], got \[1, 21\]"):
        Matrix(cpu, make_normal_array(10, 20))(make_normal_array(1, 21))
    with pytest.raises(ValueError, match="not finite"):
        Matrix(cpu, np.full((2, 2), np.nan))
    with pytest.raises(ValueError, match=r"format must be .*, got 'q3'"):
        Matrix(cpu, np.ones((2, 2)), format="q3")
    with pytest.raises(ValueError, match=r"portable\), got 'z80'"):
        Processor(1, "z80")


def test_documented_example_runs():
    document = Path(__file__).parents[2] / "docs" / "numpy-api.md"
    variables = {}
    exec(document.read_text().split("```")[1].removeprefix("python"), variables)
    assert variables["result"].top[0][0] == variables["logits"][-1].argmax()
