"""Ministral 3 as a small random model, compared with transformers."""

import json

import numpy as np
import pytest
import transformers
from safetensors import safe_open

from tests.support.architectures import (
    BASE_CONFIG,
    MAX_KL,
    TOKENS,
    make_rope_config,
    measure_kl_divergence,
    save_random_model,
)
from tests.support.engine import compute_logits, start_engine
from tests.support.models import compute_mean_kl, compute_reference_logits, randomize_weights
from tiercel.models.architectures import read_model_config

ORIGINAL_LENGTH = len(TOKENS) // 4  # TOKENS then have four different query scales.
TEXT_CONFIG = {"head_dim": 32, "num_key_value_heads": 2, "max_position_embeddings": 800}
MINISTRAL3_CONFIG = TEXT_CONFIG | make_rope_config(
    "yarn",
    factor=16.0,
    original_max_position_embeddings=ORIGINAL_LENGTH,
    mscale=1.0,
    mscale_all_dim=1.0,
    llama_4_scaling_beta=0.3,
)
VISION_CONFIG = {
    "model_type": "pixtral",
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}


def test_text_model_matches_reference_past_original_length(tmp_path):
    save_random_model(tmp_path, "ministral3", MINISTRAL3_CONFIG)
    assert read_model_config(tmp_path).max_model_len == TEXT_CONFIG["max_position_embeddings"]
    assert measure_kl_divergence(tmp_path) < MAX_KL["bf16"]
    unchunked, chunked = (
        compute_logits(start_engine(tmp_path, max_num_batched_tokens=count), TOKENS)
        for count in (256, 7)
    )
    np.testing.assert_array_equal(unchunked, chunked)


def test_defaults_match_transformers(tmp_path):
    architectures = ["Ministral3ForCausalLM"]
    transformers.Ministral3Config(architectures=architectures).save_pretrained(tmp_path)
    expected = read_model_config(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"architectures": architectures}))
    assert read_model_config(tmp_path) == expected


@pytest.mark.parametrize(
    ("model_type", "is_tied"), [("ministral3", True), ("ministral3", False), ("mistral", False)]
)
def test_multimodal_checkpoint_serves_text(tmp_path, model_type, is_tied):
    text = BASE_CONFIG | (MINISTRAL3_CONFIG if model_type == "ministral3" else TEXT_CONFIG)
    config = transformers.Mistral3Config(
        text_config=text | {"model_type": model_type, "tie_word_embeddings": is_tied},
        vision_config=dict(VISION_CONFIG),
        tie_word_embeddings=is_tied,
    )
    model_class = transformers.Mistral3ForConditionalGeneration
    randomize_weights(model_class(config)).bfloat16().save_pretrained(tmp_path)
    with safe_open(tmp_path / "model.safetensors", "pt") as file:
        names = file.keys()
    assert "language_model.model.layers.0.mlp.up_proj.weight" in names  # the published layout
    fields = json.loads((tmp_path / "config.json").read_text())
    del fields["tie_word_embeddings"]
    (tmp_path / "config.json").write_text(json.dumps(fields))

    expected = compute_reference_logits(model_class.from_pretrained(tmp_path).float(), TOKENS)
    actual = compute_logits(start_engine(tmp_path, precision="bf16"), TOKENS)
    assert compute_mean_kl(expected, actual) < MAX_KL["bf16"]
