"""Converts a GGUF file's metadata to transformers' config.json."""

from typing import Any

from tiercel.errors import StartError, quote_text
from tiercel.models.gguf.encoders import convert_modernbert_fields
from tiercel.models.gguf.gemma4 import convert_gemma4_fields
from tiercel.models.gguf.hybrid import HYBRID_CLASSES, convert_hybrid_fields
from tiercel.models.gguf_index import GgufTensor

Json = dict[str, Any]

_SIGMOID_GATING = 2  # gguf.ExpertGatingFuncType.SIGMOID

_MODEL_CLASSES = {
    "llama": "MistralForCausalLM",  # Llama with an optional sliding window
    "mistral3": "Ministral3ForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "gemma3": "Gemma3ForCausalLM",
    "gemma4": "Gemma4ForCausalLM",
    "phi3": "Phi3ForCausalLM",
    "smollm3": "SmolLM3ForCausalLM",
    "gpt2": "GPT2LMHeadModel",
    "granite": "GraniteForCausalLM",
    "granitemoe": "GraniteMoeForCausalLM",
    "qwen3moe": "Qwen3MoeForCausalLM",
    "glm4moe": "Glm4MoeForCausalLM",
    "gpt-oss": "GptOssForCausalLM",
    **HYBRID_CLASSES,
    "modern-bert": "ModernBertModel",
    "gemma-embedding": "Gemma3TextModel",
}
# The classes of files that have experts. Mixtral has no GGUF architecture of its own.
_MOE_CLASSES = {"llama": "MixtralForCausalLM"} | {
    name: _MODEL_CLASSES[name]
    for name in (
        "granitemoe",
        "qwen3moe",
        "glm4moe",
        "gpt-oss",
        "gemma4",
        "qwen35moe",
        "qwen3next",
        "lfm2moe",
    )
}
# The converter permutes the query and key rows of these architectures.
INTERLEAVED_ROPE_ARCHITECTURES = ("llama", "mistral3", "smollm3", "granite", "granitemoe")
_CONFIG_FIELDS = {
    "block_count": ("num_hidden_layers", "n_layer"),
    "context_length": ("max_position_embeddings", "n_positions"),
    "embedding_length": ("hidden_size", "n_embd"),
    "feed_forward_length": ("intermediate_size", "n_inner"),
    "attention.head_count": ("num_attention_heads", "n_head"),
    "attention.layer_norm_epsilon": ("layer_norm_epsilon",),
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps",),
    "rope.freq_base": ("rope_theta",),
    "rope.freq_base_swa": ("rope_local_base_freq",),
    "final_logit_softcapping": ("final_logit_softcapping",),
    "embedding_scale": ("embedding_multiplier",),
    "residual_scale": ("residual_multiplier",),
    "attention.scale": ("attention_multiplier",),
    "logit_scale": ("logits_scaling",),
    "expert_count": ("num_local_experts", "n_routed_experts"),
    "expert_used_count": ("num_experts_per_tok",),
    "expert_feed_forward_length": ("moe_intermediate_size",),
    "expert_shared_count": ("n_shared_experts",),
    "expert_group_count": ("n_group",),
    "expert_group_used_count": ("topk_group",),
    "expert_weights_scale": ("routed_scaling_factor",),
    "leading_dense_block_count": ("first_k_dense_replace",),
}
# `yarn_attn_factor` is omitted. The converter copies it from a config's `attn_factor`, which is not
# YaRN's magnitude: transformers and llama.cpp both derive that from `factor`.
_ROPE_FIELDS = {
    "type": "rope_type",
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "attn_factor": "attention_factor",
    "yarn_truncate": "truncate",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
}


def convert_config(architecture: str, metadata: Json, tensors: dict[str, GgufTensor]) -> Json:
    """Return the content of config.json, and remove from `tensors` those that are not loaded."""
    if architecture not in _MODEL_CLASSES:
        raise StartError(
            f"the GGUF architecture {quote_text(architecture)} is not supported; "
            f"supported architectures: {', '.join(_MODEL_CLASSES)}"
        )
    fields = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()}
    model_classes = _MOE_CLASSES if fields.get("expert_count") else _MODEL_CLASSES
    if architecture not in model_classes:
        raise StartError(
            f"expert_count {fields['expert_count']} is not supported for {architecture}"
        )
    if "prism.hadamard.version" in metadata:  # The matrices then expect transformed inputs.
        raise StartError("prism.hadamard is not supported")
    gating = fields.get("expert_gating_func", _SIGMOID_GATING)
    if architecture in ("glm4moe", "lfm2moe") and gating != _SIGMOID_GATING:
        raise StartError(f"expert_gating_func {gating} is not supported for {architecture}")
    config = {
        name: fields[key]
        for key, names in _CONFIG_FIELDS.items()
        if key in fields
        for name in names
    }
    num_heads = config["num_attention_heads"]
    head_size = fields.get("attention.key_length", config["hidden_size"] // num_heads)
    rope = {
        name: fields[f"rope.scaling.{key}"]
        for key, name in _ROPE_FIELDS.items()
        if f"rope.scaling.{key}" in fields
    }
    rope["rope_type"] = rope.get("rope_type", "none").replace("none", "default")
    if "rope_freqs.weight" in tensors:  # Llama 3's scaling, precomputed
        divisors = tensors.pop("rope_freqs.weight")[:].tolist()
        rope = {"short_factor": divisors, "long_factor": divisors, "attention_factor": 1.0}
    for length in ("short", "long"):
        if factors := tensors.pop(f"rope_factors_{length}.weight", None):
            rope[f"{length}_factor"] = factors[:].tolist()
    if "short_factor" in rope:
        rope["rope_type"] = "longrope"
    config |= {
        "architectures": [model_classes[architecture]],
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "num_key_value_heads": fields.get("attention.head_count_kv", num_heads),
        "head_dim": head_size,
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
        "sliding_window": fields.get("attention.sliding_window") or None,
        "partial_rotary_factor": fields.get("rope.dimension_count", head_size) / head_size,
        "original_max_position_embeddings": rope.get("original_max_position_embeddings"),
        "rope_scaling": rope,
        "is_causal": fields.get("attention.causal", True),
    }
    if architecture == "mistral3":  # The file omits mscale, which is 1 in the published models.
        rope["mscale"], rope["mscale_all_dim"] = 1, fields.get("rope.scaling.yarn_log_multiplier")
        rope["llama_4_scaling_beta"] = fields.get("attention.temperature_scale")
    if architecture == "modern-bert":
        config |= convert_modernbert_fields(fields, tensors)
    if architecture in ("gemma3", "gemma-embedding"):
        config["use_bidirectional_attention"] = architecture == "gemma-embedding"
        # The file omits the scalar; only the 27B model's differs.
        is_27b = config["num_hidden_layers"] == 62
        config["query_pre_attn_scalar"] = config["hidden_size"] / num_heads if is_27b else head_size
        pattern = fields.get("attention.sliding_window_pattern", 6)
        if isinstance(pattern, list):
            config["layer_types"] = [
                f"{'sliding' if flag else 'full'}_attention" for flag in pattern
            ]
        else:
            config["sliding_window_pattern"] = pattern
    elif architecture == "gemma4":
        config |= convert_gemma4_fields(fields, config, tensors)
    elif architecture in ("granite", "granitemoe"):
        if not fields.get("rope.scaling.finetuned", True):  # This disables Granite's RoPE.
            raise StartError("rope.scaling.finetuned false is not supported")
        config.setdefault("attention_multiplier", head_size**-0.5)
    elif architecture == "qwen3moe":  # The file omits norm_topk_prob, which llama.cpp assumes.
        config["norm_topk_prob"] = True
    elif architecture == "gpt-oss":
        rope.setdefault("truncate", False)  # Older converters omit it.
    elif architecture == "glm4moe":
        config |= _convert_glm4_moe_fields(fields, tensors)
    elif architecture in HYBRID_CLASSES:
        config["num_hidden_layers"] = layer_count = _remove_prediction_layers(fields, tensors)
        config |= convert_hybrid_fields(architecture, fields, tensors, layer_count)
        if sections := fields.get("rope.dimension_sections"):
            rope["mrope_section"] = sections[:3]  # The converter appends an unused axis.
    return config


def _remove_prediction_layers(fields: Json, tensors: dict[str, GgufTensor]) -> int:
    """Remove the multi-token prediction layers, which are last. Return how many others remain."""
    layer_count: int = fields["block_count"] - fields.get("nextn_predict_layers", 0)
    for name in list(tensors):
        if name.startswith("blk.") and int(name.split(".")[1]) >= layer_count:
            del tensors[name]
    return layer_count


def _convert_glm4_moe_fields(fields: Json, tensors: dict[str, GgufTensor]) -> Json:
    return {
        "num_hidden_layers": _remove_prediction_layers(fields, tensors),
        "norm_topk_prob": fields.get("expert_weights_norm", False),
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "use_qk_norm": "blk.0.attn_q_norm.weight" in tensors,
    }
