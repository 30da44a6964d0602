"""Random inputs, float64 references and error bounds for the tests of single operations."""

import numpy as np
import torch

FLOAT32_ROUNDOFF = 2.0**-24


def make_normal_array(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def get_int8_error(width):
    """Return the relative RMS error of `width` normal values that share one int8 scale.

    The largest magnitude maps to 127, and its expected value is at most sqrt(2 ln(2 width)).
    Rounding adds an error that is uniform over one step, so its RMS is step / sqrt(12).
    """
    return np.sqrt(2 * np.log(2 * width)) / 127 / np.sqrt(12)


def add_sampling_margin(error, output_count):
    """Add three standard deviations to a relative error measured on `output_count` values."""
    return error * (1 + 3 / np.sqrt(output_count))


def make_attention_inputs(token_count, query_heads, kv_heads, head_size):
    """Return queries, keys and values. The magnitude of the values differs between tokens."""
    value_scales = np.exp(make_normal_array(token_count, 1, 1))
    return (
        make_normal_array(token_count, query_heads, head_size, seed=1),
        make_normal_array(token_count, kv_heads, head_size, seed=2),
        make_normal_array(token_count, kv_heads, head_size, seed=3) * value_scales,
    )


def compute_reference_attention(queries, keys, values):
    """Return causal attention in float64, for arrays of [tokens, heads, head_size]."""
    q, k, v = (torch.tensor(x).double().transpose(0, 1) for x in (queries, keys, values))
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return out.transpose(0, 1).numpy()
