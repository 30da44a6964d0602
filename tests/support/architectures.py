"""Small random models of each supported architecture, and their error bounds."""

import numpy as np
import torch
import transformers

from tests.support.engine import compute_logits, pack_model, start_engine
from tests.support.models import (
    compute_mean_kl,
    compute_reference_logits,
    load_reference_model,
    randomize_weights,
)
from tests.support.numerics import compute_relative_error
from tiercel import _engine
from tiercel.models.architectures import read_model_config
from tiercel.models.checkpoint import normalize_tensor_name
from tiercel.models.expert_tensors import split_expert_tensors
from tiercel.models.row_sources import fuse_rows
from tiercel.models.tensor_table import list_tensors
from tiercel.ops import Processor

BASE_CONFIG = {
    "vocab_size": 1001,
    "hidden_size": 96,
    "intermediate_size": 90,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "pad_token_id": 1,
}
TOKENS = np.random.default_rng(0).integers(2, 1001, 200).tolist()
SLIDING_WINDOW = {"use_sliding_window": True, "sliding_window": 70}


def make_rope_config(rope_type, **fields):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 500.0} | fields}


LLAMA_3_ROPE = make_rope_config(
    "llama3",
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=64,
)
YARN_ROPE = make_rope_config("yarn", factor=4.0, original_max_position_embeddings=128)
LONG_ROPE = make_rope_config(
    "longrope", partial_rotary_factor=0.75, short_factor=[1.5] * 9, long_factor=list(range(1, 10))
)
GEMMA_CONFIG = {
    "head_dim": 80,
    "sliding_window": 70,
    "sliding_window_pattern": 2,
    "query_pre_attn_scalar": 50,
}
GRANITE_CONFIG = {
    "embedding_multiplier": 6.0,
    "residual_multiplier": 0.7,
    "attention_multiplier": 0.15,
    "logits_scaling": 1.25,
    "rms_norm_eps": 0.1,  # large enough to matter
    "tie_word_embeddings": True,
}
DECODERS = {
    "llama, odd sizes": (
        "llama",
        {"hidden_size": 100, "head_dim": 24, "tie_word_embeddings": True},
    ),
    "llama, biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama 3": ("llama", LLAMA_3_ROPE),
    "llama, linear rope": ("llama", make_rope_config("linear", factor=4.0)),
    "mistral": ("mistral", {"sliding_window": 50, "head_dim": 160}),
    "qwen2": ("qwen2", SLIDING_WINDOW | YARN_ROPE | {"max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 48}),
    "gemma 3": (
        "gemma3_text",
        GEMMA_CONFIG | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "phi 3": ("phi3", {"sliding_window": 99, "original_max_position_embeddings": 512}),
    "phi 4 mini": ("phi3", LONG_ROPE | {"original_max_position_embeddings": 256}),
    "smollm3": ("smollm3", SLIDING_WINDOW | {"no_rope_layer_interval": 2}),
    "granite": ("granite", GRANITE_CONFIG | {"attention_bias": True, "mlp_bias": True}),
    "gpt-2": ("gpt2", {}),
}

# The relative RMS error of rounding is step / sqrt(12). An int8 vector of about 100 normal values
# has 127 steps in 3 standard deviations. A q4 group of 32 has 15 steps in a range of 4.1.
INT8_ERROR = 3 / 127 / 12**0.5
Q4_ERROR = 4.1 / 15 / 12**0.5


def estimate_max_error(precision, layer_count=2):
    """Return a bound on the relative error of a random model's hidden states and logits.

    Independent rounding errors add in quadrature. Attention rounds queries, keys, values and
    probabilities to at least 8 bits. Except in bf16, five products per layer (the gate is one) and
    lm_head round both operands. For q4, the reference must be load_rounded_reference(). The factor
    of 1.6 covers the gain of softmax and of the gate, and the variance of a mean over few tokens.
    """
    rounding_count = 4 * layer_count + (precision != "bf16") * 2 * (5 * layer_count + 1)
    return 1.6 * INT8_ERROR * rounding_count**0.5


def estimate_max_kl(precision, layer_count=2):
    """The KL divergence is half the variance of the logits' error. Their own variance is 1.09."""
    return 1.09 * estimate_max_error(precision, layer_count) ** 2 / 2


# 5e-4 for bf16, and 2e-3 otherwise.
MAX_KL = {precision: estimate_max_kl(precision) for precision in ("bf16", "q8", "q4")}


def save_random_model(
    directory,
    model_type,
    fields,
    auto_class_suffix="ForCausalLM",
    dtype=torch.bfloat16,
    max_shard_size="1GB",
):
    gqa = {} if model_type in ("gpt2", "bert", "xlm-roberta") else {"num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(model_type, **BASE_CONFIG | gqa | fields)
    model = getattr(transformers, f"AutoModel{auto_class_suffix}").from_config(config)
    randomize_weights(model).to(dtype).save_pretrained(directory, max_shard_size=max_shard_size)
    return directory


def load_rounded_reference(directory, precision):
    """Return the model in transformers, with the values of its q4 tensors as they were packed.

    The error of q4 weights alone gives a KL divergence that would hide a wrong RoPE or window. This
    reference shares that error, and each matrix's error is checked here instead.
    """
    model, cpu = load_reference_model(directory), Processor(1)
    if precision != "q4":
        return model
    packed = pack_model(cpu, directory, read_model_config(directory, precision))
    parameters = split_expert_tensors(
        {normalize_tensor_name(name): p.data for name, p in model.named_parameters()}
    )
    for spec in list_tensors(packed.config):
        if packed.config.formats.get(spec.name) != "q4":
            continue
        data = np.frombuffer(packed.tensors[spec.name], np.uint8).copy()
        rounded = _engine.Matmul(cpu, data, spec.rows, spec.columns, "q4")(np.eye(spec.columns)).T
        parts = [parameters[f"{source.name}.weight"][:].numpy() for source in spec.sources]
        if packed.config.checkpoint.is_transposed and spec.layer_index is not None:
            parts = [part.T for part in parts]
        if spec.is_gated:  # Undo the interleaving in blocks of 32 rows, and the padding.
            halves = rounded.reshape(-1, 2, 32, spec.columns).swapaxes(0, 1)
            size = sum(map(len, parts)) // 2
            rounded = np.concatenate(halves.reshape(2, -1, spec.columns)[:, :size])
        if spec.interleaved_rows:
            indices = np.split(np.arange(spec.rows), [len(parts[0])])
            rounded = rounded[np.argsort(fuse_rows(spec, indices)[:])]
        assert compute_relative_error(rounded, np.concatenate(parts)) < Q4_ERROR, spec.name
        offsets = np.cumsum([len(part) for part in parts])
        for part, values in zip(parts, np.split(rounded, offsets[:-1]), strict=True):
            part[:] = values
    return model


def measure_kl_divergence(directory, precision="bf16", **options):
    """Return the mean KL divergence of the engine's predictions for TOKENS from transformers'."""
    expected = compute_reference_logits(load_rounded_reference(directory, precision), TOKENS)
    engine = start_engine(directory, precision=precision, **options)
    return compute_mean_kl(expected, compute_logits(engine, TOKENS))
