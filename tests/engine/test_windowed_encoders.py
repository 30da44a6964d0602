"""ModernBERT and EmbeddingGemma, whose sliding windows extend to both sides of a token."""

import json

import numpy as np
import pytest
import torch
import transformers

from tests.support.architectures import TOKENS, estimate_max_error, save_random_model
from tests.support.engine import compute_pooled_outputs, start_engine
from tests.support.models import MODERNBERT_MODEL, SAMPLE_TEXT, load_reference_tokenizer
from tests.support.numerics import compute_relative_error
from tiercel._engine import Pooling
from tiercel.errors import StartError
from tiercel.models.architectures import read_model_config
from tiercel.models.source import resolve_model_directory

GEMMA_CONFIG = {"use_bidirectional_attention": True, "head_dim": 80, "sliding_window_pattern": 2}
BIASES = {"norm_bias": True, "attention_bias": True, "mlp_bias": True}
# A narrow window shows an error of one position, and a wide one spans several pages.
ENCODERS = {
    "modernbert, narrow window": ("modernbert", {"local_attention": 4}),
    "modernbert, wide window": ("modernbert", BIASES | {"local_attention": 141}),
    "modernbert, swiglu": (
        "modernbert",
        {"hidden_activation": "silu", "global_rope_theta": 50.0, "local_rope_theta": 5.0},
    ),
    "gemma, narrow window": ("gemma3_text", GEMMA_CONFIG | {"sliding_window": 4}),
    "gemma, wide window": ("gemma3_text", GEMMA_CONFIG | {"sliding_window": 140}),
}


def compute_reference_outputs(directory, tokens):
    model = transformers.AutoModel.from_pretrained(directory, dtype=torch.float32)
    with torch.no_grad():
        states = model(torch.tensor([tokens])).last_hidden_state[0].numpy()
    return {Pooling.FIRST: states[0], Pooling.LAST: states[-1], Pooling.MEAN: states.mean(axis=0)}


def write_config(directory, architecture, **fields):
    (directory / "config.json").write_text(json.dumps({"architectures": [architecture]} | fields))
    return directory


@pytest.mark.parametrize("name", ENCODERS)
def test_random_model_matches_reference_and_is_batch_invariant(tmp_path, name):
    save_random_model(tmp_path, *ENCODERS[name], auto_class_suffix="")
    references = compute_reference_outputs(tmp_path, TOKENS)
    for precision in ("bf16", "q8"):
        serial_engine = start_engine(
            tmp_path, precision=precision, threads=1, max_num_batched_tokens=64
        )
        batch_engine = start_engine(tmp_path, precision=precision, max_num_batched_tokens=512)
        for pooling, expected in references.items():
            [actual] = compute_pooled_outputs(serial_engine, [TOKENS], pooling)
            assert compute_relative_error(actual, expected) < estimate_max_error(precision)
            inputs = [TOKENS[:1], TOKENS, TOKENS[:70], TOKENS]
            batched = compute_pooled_outputs(batch_engine, inputs, pooling)
            np.testing.assert_array_equal(batched[1::2], [actual, actual])


def test_real_modernbert_matches_reference_past_window():
    tokens = load_reference_tokenizer(MODERNBERT_MODEL).encode(SAMPLE_TEXT[:1500])
    assert len(tokens) > 2 * 128
    references = compute_reference_outputs(resolve_model_directory(MODERNBERT_MODEL), tokens)
    engine = start_engine(MODERNBERT_MODEL, threads=1)
    for pooling in (Pooling.FIRST, Pooling.MEAN):
        [actual] = compute_pooled_outputs(engine, [tokens], pooling)
        # This is a cosine similarity of 0.999.
        assert compute_relative_error(actual, references[pooling]) < 0.002**0.5
    batched = compute_pooled_outputs(engine, [tokens[:9], tokens], Pooling.MEAN)
    np.testing.assert_array_equal(batched[1], actual)


@pytest.mark.parametrize(
    "fields",
    [{}, {"global_attn_every_n_layers": 2, "global_rope_theta": 80.0, "local_rope_theta": 9.0}],
)
def test_modernbert_defaults_and_legacy_fields_match_transformers(tmp_path, fields):
    config = transformers.ModernBertConfig(architectures=["ModernBertModel"], **fields)
    current_fields = {key: value for key, value in config.to_dict().items() if key not in fields}
    expected = read_model_config(write_config(tmp_path, "ModernBertModel", **current_fields))
    assert read_model_config(write_config(tmp_path, "ModernBertModel", **fields)) == expected


@pytest.mark.parametrize(
    ("architecture", "fields", "message_part"),
    [
        ("ModernBertModel", {"hidden_activation": "relu"}, "hidden_activation 'relu'"),
        ("ModernBertModel", {"rope_scaling": {"type": "linear"}}, "rope_scaling"),
        ("ModernBertModel", {"layer_types": ["full_attention"]}, "layer_types has 1"),
        ("ModernBertModel", {"rope_parameters": {"full_attention": {"type": "ntk"}}}, "'ntk'"),
        ("ModernBertForSequenceClassification", {"id2label": {0: "a", 1: "b"}}, "id2label"),
        ("ModernBertForSequenceClassification", {"classifier_activation": "relu"}, "classifier_"),
        ("Gemma3TextModel", GEMMA_CONFIG | {"attn_logit_softcapping": 50}, "attn_logit_soft"),
    ],
)
def test_unsupported_field_is_rejected_by_name(tmp_path, architecture, fields, message_part):
    with pytest.raises(StartError, match=message_part):
        read_model_config(write_config(tmp_path, architecture, **fields))
