"""Mixture-of-experts models on the GPU, compared with transformers."""

from functools import partial

import numpy as np
import pytest

from tests.support.architectures import MAX_KL, TOKENS, load_rounded_reference, save_random_model
from tests.support.engine import compute_logits, generate_outputs, start_engine
from tests.support.gemma4 import save_random_gemma4
from tests.support.models import compute_reference_logits, load_reference_model
from tests.support.moe import MOE_DECODERS, compute_typical_kl
from tiercel._engine import FinishReason


@pytest.mark.parametrize(
    ("family", "precision"),
    [
        ("granitemoe", "q8"),
        ("mixtral", "q4"),
        ("qwen3_moe", "q8"),
        ("glm4_moe", "bf16"),
        ("gpt_oss", "q8"),
    ],
)
def test_matches_reference_in_each_grouped_kernel(gpu, tmp_path, family, precision):
    save_random_model(tmp_path, family, MOE_DECODERS[family])
    start = partial(start_engine, tmp_path, device=gpu, precision=precision)
    expected = compute_reference_logits(load_rounded_reference(tmp_path, precision), TOKENS)
    unchunked = compute_logits(start(), TOKENS)
    assert compute_typical_kl(expected, unchunked) < MAX_KL[precision]

    # The prompt's last chunk has 3 tokens, which are padded to a batch of 4.
    chunked = compute_logits(start(max_num_batched_tokens=27), TOKENS[:57])
    assert compute_typical_kl(expected[:57], chunked) < MAX_KL[precision]
    if precision != "bf16":
        np.testing.assert_array_equal(chunked, unchunked[:57])


@pytest.mark.parametrize(
    ("family", "layer_count"), [("glm4_moe", 1), ("gpt_oss", 1), ("gemma4", 2)]
)
def test_offloaded_experts_match_reference_and_are_batch_invariant(
    gpu, tmp_path, family, layer_count
):
    if family == "gemma4":
        save_random_gemma4(tmp_path, "moe")
    else:
        save_random_model(tmp_path, family, MOE_DECODERS[family])
    start = partial(start_engine, tmp_path, device=gpu, offloaded_layer_count=layer_count)
    [unbatched] = generate_outputs(start(), [TOKENS[:40]], 7)
    tokens = TOKENS[:40] + unbatched.tokens[:-1]
    expected = compute_reference_logits(load_reference_model(tmp_path), tokens)[-7:]
    assert compute_typical_kl(expected, unbatched.logits) < MAX_KL["q8"]
    batched = generate_outputs(start(max_num_batched_tokens=27), [TOKENS[50:53], TOKENS[:40]], 7)
    np.testing.assert_array_equal(batched[1].logits, unbatched.logits)


def test_sinks_and_clamps_match_reference_in_split_attention(gpu, tmp_path):
    fields = MOE_DECODERS["gpt_oss"] | {"max_position_embeddings": 1024, "num_hidden_layers": 2}
    model = load_reference_model(save_random_model(tmp_path, "gpt_oss", fields))
    for layer in model.model.layers:
        layer.self_attn.sinks.data += 6  # comparable to the sum over 520 keys
        layer.mlp.experts.gate_up_proj_bias.data.normal_(std=10)  # often past the limit of 7
        layer.mlp.experts.down_proj.data /= 16
    model.save_pretrained(tmp_path)
    prompt = (TOKENS * 3)[:520]
    [output] = generate_outputs(start_engine(tmp_path, device=gpu, precision="bf16"), [prompt], 5)
    expected = compute_reference_logits(model, prompt + output.tokens[:-1])[-5:]
    assert compute_typical_kl(expected, output.logits) < MAX_KL["bf16"]


def test_non_finite_router_logits_do_not_affect_other_sequences(gpu, tmp_path):
    model = load_reference_model(save_random_model(tmp_path, "glm4_moe", MOE_DECODERS["glm4_moe"]))
    model.model.embed_tokens.weight.data[1] = np.inf
    model.save_pretrained(tmp_path)
    engine, prompt = start_engine(tmp_path, device=gpu), [5, 6, 7]
    failed, batched = generate_outputs(engine, [[1] * 9, prompt], 2)
    assert failed.finish_reason is FinishReason.FAILED
    np.testing.assert_array_equal(batched.logits, generate_outputs(engine, [prompt], 2)[0].logits)
