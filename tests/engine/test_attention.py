import numpy as np
import pytest

from tests.support.numerics import (
    add_sampling_margin,
    compute_reference_attention,
    compute_relative_error,
    get_int8_error,
    make_attention_inputs,
    make_normal_array,
)
from tiercel.ops import KVCache, Processor


def apply_rope(x, frequencies):
    """Apply RoPE to [tokens, heads, head_size], as a complex multiplication."""
    real, imaginary = np.split(x, 2, axis=-1)
    z = (real + 1j * imaginary) * np.exp(1j * np.arange(len(x))[:, None, None] * frequencies)
    return np.concatenate([z.real, z.imag], axis=-1)


def get_attention_tolerance(head_size, output_count):
    """Return the relative error of int8 attention on the CPU. A GPU's fp16 has less."""
    # Scores have unit variance, so the relative error of the queries or of the keys is also that
    # of the softmax weights. The values add a third, equal term.
    operand_error = np.sqrt(3) * get_int8_error(head_size)
    # A page's largest weight maps to at least 127. Of 64 log-normal weights, the largest is about
    # 4 times their RMS.
    weight_error = 4 / 127 / np.sqrt(12)
    return add_sampling_margin(np.hypot(operand_error, weight_error), output_count)


@pytest.mark.parametrize("use_rope", [False, True])
@pytest.mark.parametrize(
    ("token_count", "query_heads", "kv_heads", "head_size"),
    [
        (1, 1, 1, 64),
        (200, 6, 2, 64),
        (70, 4, 4, 80),
        (130, 8, 1, 128),
        (66, 20, 1, 256),
        (3, 2, 1, 192),
    ],
)
def test_matches_torch(device, token_count, query_heads, kv_heads, head_size, use_rope):
    queries, keys, values = make_attention_inputs(token_count, query_heads, kv_heads, head_size)
    frequencies = 1e4 ** -(np.arange(0, head_size, 2) / head_size)
    cache = KVCache(
        device,
        pages=5,
        query_heads=query_heads,
        kv_heads=kv_heads,
        head_size=head_size,
        layers=2,
        rope_frequencies=frequencies.tolist() if use_rope else [],
    )
    pages = [3, 0, 4, 1]
    cache.write(pages, 0, keys, values, layer=1)
    cache.write(pages, 0, values, keys, layer=0)
    actual = cache.attend(pages, 0, queries, layer=1)
    if use_rope:
        queries, keys = apply_rope(queries, frequencies), apply_rope(keys, frequencies)
    error = compute_relative_error(actual, compute_reference_attention(queries, keys, values))
    assert error < get_attention_tolerance(head_size, actual.size)


@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_query_selects_the_key_that_it_equals(device, head_size):
    """A rotated one-hot vector has one magnitude, so its products overflow any 16-bit sum."""
    keys = 30 * np.eye(head_size)[:, None]
    values = make_normal_array(head_size, 1, head_size)
    cache = KVCache(device, pages=4, query_heads=1, kv_heads=1, head_size=head_size)
    cache.write([0, 1, 2, 3], 0, keys, values)
    error = compute_relative_error(cache.attend([0, 1, 2, 3], 0, keys), values)
    assert error < add_sampling_margin(get_int8_error(head_size), values.size)


def test_long_context_matches_torch(device):
    queries, keys, values = make_attention_inputs(1700, 2, 1, 64)
    cache = KVCache(device, pages=27, query_heads=2, kv_heads=1, head_size=64)
    cache.write(range(27), 0, keys, values)
    actual = cache.attend(range(27), 1530, queries[1530:1550])
    expected = compute_reference_attention(queries, keys, values)[1530:1550]
    # The tolerance is for a whole prompt, whose first tokens have the largest outputs and the
    # smallest relative errors. These tokens have about 2%, with or without segments.
    tolerance = 1.5 * get_attention_tolerance(64, actual.size)
    assert compute_relative_error(actual, expected) < tolerance


def test_decode_equals_prefill_in_reused_and_copied_pages(device):
    queries, keys, values = make_attention_inputs(150, 6, 2, 64)
    cache = KVCache(device, pages=6, query_heads=6, kv_heads=2, head_size=64)
    cache.write([0, 1, 2], 0, keys, values)
    expected = cache.attend([0, 1, 2], 0, queries)

    pages = [5, 4, 3]
    cache.write(pages, 0, *np.full((2, 192, 2, 64), np.nan))
    for position in range(150):
        row = slice(position, position + 1)
        cache.write(pages, position, keys[row], values[row])
        np.testing.assert_array_equal(cache.attend(pages, position, queries[row]), expected[row])

    cache.write([1], 0, values[:64], keys[:64])
    cache.copy_page(4, 1)
    np.testing.assert_array_equal(cache.attend([0, 1, 2], 0, queries), expected)


def test_rejects_invalid_arguments():
    cache = KVCache(Processor(1), pages=2, query_heads=2, kv_heads=1, head_size=8)
    queries = make_normal_array(1, 2, 8)
    with pytest.raises(ValueError, match="pages must be between 0 and 1, got 2"):
        cache.attend([2], 0, queries)
    with pytest.raises(ValueError, match=r"positions \[64, 65\) are outside"):
        cache.attend([0], 64, queries)
    with pytest.raises(ValueError, match="layer must be between 0 and 0, got 1"):
        cache.attend([0], 0, queries, layer=1)
    with pytest.raises(ValueError, match=r"keys must be \[tokens, 1, 8\], got \[1, 2, 8\]"):
        cache.write([0], 0, queries, make_normal_array(1, 1, 8))
