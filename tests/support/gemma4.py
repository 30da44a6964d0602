"""Small random models of each form of Gemma 4."""

import json

import torch
import transformers

from tests.support.architectures import BASE_CONFIG, TOKENS, estimate_max_kl
from tests.support.models import compute_mean_kl, compute_reference_logits, randomize_weights
from tests.support.moe import compute_typical_kl

_SLIDING, _FULL = "sliding_attention", "full_attention"
# The layout of the published configs, which transformers no longer saves.
_COMMON_FIELDS = BASE_CONFIG | {
    "intermediate_size": 64,
    "layer_types": [_SLIDING, _FULL],
    "num_key_value_heads": 2,
    "head_dim": 48,
    "global_head_dim": 96,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "sliding_window": 70,
    "rms_norm_eps": 0.05,  # large enough to matter
    "final_logit_softcapping": 3.0,
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "rope_parameters": {
        _SLIDING: {"rope_type": "default", "rope_theta": 300.0},
        _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 900.0},
    },
}
GEMMA4_FORMS = {
    "e": {
        "num_hidden_layers": 5,
        "layer_types": [_SLIDING, _SLIDING, _FULL, _SLIDING, _FULL],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "attention_k_eq_v": False,
        "num_global_key_value_heads": None,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": 1001,
    },
    "dense": {"head_dim": 256, "global_head_dim": 512, "use_bidirectional_attention": "vision"},
    "moe": {
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 3,
        "moe_intermediate_size": 32,
    },
    "unified": {"model_type": "gemma4_unified_text", "attention_bias": True},
}


def get_max_kl(model, precision):
    return estimate_max_kl(precision, model.config.get_text_config().num_hidden_layers)


def measure_kl(reference, logits):
    """Return the KL divergence from `reference` of the logits for TOKENS."""
    has_experts = getattr(reference.config, "enable_moe_block", False)
    compute_kl = compute_typical_kl if has_experts else compute_mean_kl
    return compute_kl(compute_reference_logits(reference, TOKENS), logits)


def randomize_gemma4(model):
    """Unlike Gemma 3's, the norms do not add 1, and the key norm also scales the scores."""
    with torch.no_grad():
        for name, tensor in randomize_weights(model).state_dict().items():
            if tensor.dim() == 1 and not name.endswith("bias"):
                tensor.normal_(mean=1, std=0.3)
            if name.endswith("k_norm.weight"):
                tensor *= len(tensor) ** -0.5
            if name.endswith("layer_scalar"):
                tensor.uniform_(0.3, 0.9)
    return model


def save_random_gemma4(directory, form, **overrides):
    fields = {"model_type": "gemma4_text"} | _COMMON_FIELDS | GEMMA4_FORMS[form] | overrides
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**fields)
    )
    randomize_gemma4(model).bfloat16().save_pretrained(directory)
    config = fields | {"architectures": [type(model).__name__]}
    (directory / "config.json").write_text(json.dumps(config))
    return directory
