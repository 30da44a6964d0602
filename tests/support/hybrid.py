"""Small random models of the families that have recurrent layers."""

import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.architectures import BASE_CONFIG, estimate_max_kl
from tests.support.models import randomize_weights

LAYER_COUNT = 3
_QWEN = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 64,
    "rms_norm_eps": 0.01,  # large enough to matter
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.25},
}
_MROPE = {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
_QWEN_3_5 = _QWEN | {"rope_parameters": _QWEN["rope_parameters"] | _MROPE}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
_QWEN_EXPERTS = _EXPERTS | {"shared_expert_intermediate_size": 40}
_LFM2 = {
    "hidden_size": 160,
    "layer_types": ["conv", "full_attention", "conv"],
    "norm_eps": 0.01,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
}
HYBRID_DECODERS = {
    "qwen3_5": _QWEN_3_5 | {"head_dim": 256, "tie_word_embeddings": True},
    "qwen3_5_moe": _QWEN_3_5 | _QWEN_EXPERTS | {"attention_bias": True},
    "qwen3_next": _QWEN | _QWEN_EXPERTS | {"mlp_only_layers": [0], "linear_conv_kernel_dim": 3},
    "lfm2": _LFM2 | {"conv_bias": True, "block_multiple_of": 32, "block_ffn_dim_multiplier": 1.5},
    "lfm2_moe": _LFM2 | _EXPERTS | {"num_dense_layers": 1, "routed_scaling_factor": 1.5},
}
# In bf16, only the attention layer rounds. Otherwise, each recurrent layer counts twice,
# because its output is a product of several rounded projections.
MAX_HYBRID_KL = {
    precision: estimate_max_kl(precision, layer_count)
    for precision, layer_count in (("bf16", 1), ("q8", 5), ("q4", 5))
}


def randomize_hybrid(model):
    """The heads' memories range from a few tokens to hundreds."""
    adds_one = model.config.model_type.startswith("qwen")
    with torch.no_grad():
        for name, tensor in randomize_weights(model).state_dict().items():
            if name.endswith(("conv1d.weight", "conv.conv.weight")):
                tensor.normal_(std=tensor.shape[-1] ** -0.5)
            elif name.endswith("A_log"):
                tensor.uniform_(-6, 0)
            elif name.endswith("expert_bias"):
                tensor.normal_(std=0.1)
            elif adds_one and name.endswith("norm.weight") and "linear_attn" not in name:
                tensor -= 1
    return model


def save_hybrid_model(directory, family, **overrides):
    """Qwen3.5 gets its published layout: a multimodal checkpoint, here with one vision tensor."""
    is_multimodal = family.startswith("qwen3_5")
    fields = BASE_CONFIG | {"num_hidden_layers": LAYER_COUNT, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        family + "_text" * is_multimodal, **fields | HYBRID_DECODERS[family] | overrides
    )
    model = randomize_hybrid(transformers.AutoModelForCausalLM.from_config(config))
    model.bfloat16().save_pretrained(directory)
    if is_multimodal:
        _convert_to_multimodal(directory, family)
    return directory


def _convert_to_multimodal(directory, family):
    weights_path, config_path = directory / "model.safetensors", directory / "config.json"
    tensors = {
        re.sub(r"^model\.(language_model\.)?", "model.language_model.", name): tensor
        for name, tensor in load_file(weights_path).items()
    }
    tensors["model.visual.merger.norm.weight"] = torch.ones(8)
    save_file(tensors, weights_path, {"format": "pt"})
    text_config = json.loads(config_path.read_text())
    [text_class] = text_config.pop("architectures")
    config = {
        "architectures": [text_class.replace("CausalLM", "ConditionalGeneration")],
        "model_type": family,
        "text_config": text_config,
        "tie_word_embeddings": text_config["tie_word_embeddings"],
    }
    config_path.write_text(json.dumps(config))
