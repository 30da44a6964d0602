"""Each architecture as a small random model, compared with transformers in float32."""

import json

import numpy as np
import pytest
import torch
import transformers

from tests.support.architectures import (
    BASE_CONFIG,
    DECODERS,
    GEMMA_CONFIG,
    INT8_ERROR,
    LONG_ROPE,
    MAX_KL,
    TOKENS,
    estimate_max_kl,
    load_rounded_reference,
    make_rope_config,
    measure_kl_divergence,
    save_random_model,
)
from tests.support.engine import (
    compute_logits,
    compute_pooled_outputs,
    generate_outputs,
    start_engine,
)
from tests.support.models import (
    SAMPLE_TEXT,
    compute_mean_kl,
    compute_reference_logits,
    load_reference_model,
    load_reference_tokenizer,
    randomize_weights,
)
from tests.support.numerics import compute_relative_error
from tiercel._engine import Pooling
from tiercel.errors import StartError
from tiercel.models.architectures import read_model_config
from tiercel.models.cache import load_packed_model
from tiercel.ops import Processor

# Two layers round both operands of four matmuls and four operands of attention. The 24 errors add
# in quadrature, and each affects one sublayer's output, which is about half of the residual's
# variance.
MAX_POOLED_ERROR = INT8_ERROR * (24 / 2) ** 0.5


@pytest.mark.parametrize("name", DECODERS)
def test_decoder_matches_reference_and_is_batch_invariant(tmp_path, name):
    save_random_model(tmp_path, *DECODERS[name])
    for precision, max_kl in MAX_KL.items():
        assert measure_kl_divergence(tmp_path, precision) < max_kl
        [unbatched] = generate_outputs(
            start_engine(tmp_path, precision=precision, threads=1), [TOKENS[:150]], 9
        )
        engine = start_engine(tmp_path, precision=precision, threads=3, max_num_batched_tokens=23)
        batched = generate_outputs(engine, [TOKENS[:140], TOKENS[9:30], TOKENS[:150]], 9)
        np.testing.assert_array_equal(batched[2].logits, unbatched.logits)


@pytest.mark.parametrize("precision", MAX_KL)
def test_precision_matches_reference_on_each_isa(tmp_path, device, precision):
    save_random_model(tmp_path, *DECODERS["gemma 3"], dtype=torch.float16, max_shard_size="30KB")
    assert measure_kl_divergence(tmp_path, precision, device=device) < MAX_KL[precision]


def edit_config_json(directory, edit):
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(edit(config)))


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("mistral", {"sliding_window": 49}),
        ("llama 3", {"rms_norm_eps": 1e-3}),
        ("llama, biases", {"mlp_bias": False}),
        ("gemma 3", {"query_pre_attn_scalar": 80}),
        ("qwen3", make_rope_config("default", rope_theta=9000.0)),
    ],
)
def test_q4_bound_detects_wrong_config(tmp_path, name, fault):
    save_random_model(tmp_path, *DECODERS[name])
    expected = compute_reference_logits(load_rounded_reference(tmp_path, "q4"), TOKENS)
    edit_config_json(tmp_path, lambda config: config | fault)
    actual = compute_logits(start_engine(tmp_path, precision="q4"), TOKENS)
    assert compute_mean_kl(expected, actual) > MAX_KL["q4"]


@pytest.mark.parametrize("name", ["llama 3", "qwen2", "gemma 3", "phi 4 mini"])
def test_legacy_rope_fields_give_same_config(tmp_path, name):
    def to_legacy_fields(config):
        scaling = config.pop("rope_parameters")
        config.pop("layer_types", None)
        if "full_attention" in scaling:
            config["rope_local_base_freq"] = scaling["sliding_attention"]["rope_theta"]
            config["sliding_window_pattern"], scaling = 2, scaling["full_attention"]
        scaling["type"] = scaling.pop("rope_type")
        top_level = {
            k: scaling.pop(k) for k in ("rope_theta", "partial_rotary_factor") if k in scaling
        }
        return config | top_level | {"rope_scaling": scaling}

    current = read_model_config(save_random_model(tmp_path, *DECODERS[name]))
    edit_config_json(tmp_path, to_legacy_fields)
    assert read_model_config(tmp_path) == current


def test_long_rope_factors_apply_only_when_requested(tmp_path):
    save_random_model(tmp_path, "phi3", LONG_ROPE | {"original_max_position_embeddings": 128})
    assert read_model_config(tmp_path).max_model_len == 128
    config = read_model_config(tmp_path, "bf16", requested_length=512)
    assert measure_kl_divergence(tmp_path, model_config=config) < MAX_KL["bf16"]


def test_gemma_vision_tower_is_ignored(tmp_path):
    vision = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    text = BASE_CONFIG | GEMMA_CONFIG | {"num_key_value_heads": 2}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision)
    randomize_weights(
        transformers.Gemma3ForConditionalGeneration(config)
    ).bfloat16().save_pretrained(tmp_path)
    assert measure_kl_divergence(tmp_path) < MAX_KL["bf16"]


def test_large_qk_biases_select_16bit_keys(tmp_path):
    """Qwen2's first layers have biases in the hundreds on their low-frequency RoPE pairs."""
    model = load_reference_model(save_random_model(tmp_path, "qwen2", {"rope_theta": 1e6}))
    with torch.no_grad():
        for part in ("q_proj", "k_proj"):
            getattr(model.model.layers[0].self_attn, part).bias[23::24] = 100
            getattr(model.model.layers[0].self_attn, part).weight[23::24] *= 0.01
    model.bfloat16().save_pretrained(tmp_path)
    assert measure_kl_divergence(tmp_path, "auto") < MAX_KL["q8"]


def test_lm_head_with_large_logits_stays_bf16(tmp_path):
    model = load_reference_model(save_random_model(tmp_path, "llama", {}))
    for factor, expected_format in ((1, "q8"), (20, "bf16")):
        model.model.norm.weight.data *= factor
        model.save_pretrained(tmp_path)
        packed = load_packed_model(
            Processor(1), "m", tmp_path, read_model_config(tmp_path), tmp_path / "cache"
        )
        assert packed.config.formats["lm_head"] == expected_format


def test_distilgpt2_matches_reference():
    source = "distilbert/distilgpt2"
    tokens = load_reference_tokenizer(source).encode(SAMPLE_TEXT[:3000])[:512]
    expected = compute_reference_logits(load_reference_model(source), tokens)
    actual = compute_logits(start_engine(source), tokens)
    assert compute_mean_kl(expected, actual) < estimate_max_kl("q8", layer_count=6)


@pytest.mark.parametrize("model_type", ["bert", "xlm-roberta"])
@pytest.mark.parametrize("pooling", [Pooling.MEAN, Pooling.FIRST])
def test_encoder_matches_reference_and_is_batch_invariant(tmp_path, model_type, pooling):
    save_random_model(tmp_path, model_type, {}, auto_class_suffix="", dtype=torch.float32)
    token_type_ids = torch.tensor([[0] * 50 + [1] * 150])
    with torch.no_grad():
        model = transformers.AutoModel.from_pretrained(tmp_path)
        states = (
            model(torch.tensor([TOKENS]), token_type_ids=token_type_ids)
            .last_hidden_state[0]
            .numpy()
        )
    expected = states.mean(axis=0) if pooling is Pooling.MEAN else states[0]
    [unbatched] = compute_pooled_outputs(
        start_engine(tmp_path, max_num_batched_tokens=64),
        [TOKENS],
        pooling,
        second_segment_start=50,
    )
    assert compute_relative_error(unbatched, expected) < MAX_POOLED_ERROR
    batched = compute_pooled_outputs(
        start_engine(tmp_path), [TOKENS[:9], TOKENS, TOKENS], pooling, second_segment_start=50
    )
    np.testing.assert_array_equal(batched[1:], [unbatched, unbatched])


def test_decoder_mean_pooling_is_independent_of_chunking(tmp_path):
    save_random_model(tmp_path, *DECODERS["qwen3"])
    with torch.no_grad():
        expected = (
            load_reference_model(tmp_path).model(torch.tensor([TOKENS]))[0][0].mean(dim=0).numpy()
        )
    unchunked, chunked = (
        compute_pooled_outputs(
            start_engine(tmp_path, max_num_batched_tokens=n), [TOKENS], Pooling.MEAN
        )
        for n in (256, 7)
    )
    np.testing.assert_array_equal(unchunked, chunked)
    assert compute_relative_error(unchunked[0], expected) < MAX_POOLED_ERROR


@pytest.mark.parametrize(
    ("name", "fields", "message_part"),
    [
        ("gemma 3", {"final_logit_softcapping": 30}, "final_logit_softcapping"),
        ("gemma 3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("qwen3", {"layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ("qwen3", {"rope_parameters": {"rope_type": "dynamic"}}, "dynamic"),
        ("qwen3", {"quantization_config": {"quant_method": "hqq"}}, "quantization_config"),
        ("gpt-2", {"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ("gpt-2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
    ],
)
def test_unsupported_feature_is_rejected_by_name(tmp_path, name, fields, message_part):
    edit_config_json(save_random_model(tmp_path, *DECODERS[name]), lambda config: config | fields)
    with pytest.raises(StartError, match=message_part):
        read_model_config(tmp_path)
