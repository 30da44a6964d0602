"""The operations of Gemma 4, hybrid models, Ministral 3 and windowed encoders on the GPU."""

from functools import partial

import numpy as np
import pytest
import torch
import transformers

from tests.support.architectures import (
    MAX_KL,
    TOKENS,
    estimate_max_error,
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
from tests.support.gemma4 import get_max_kl, save_random_gemma4
from tests.support.hybrid import MAX_HYBRID_KL, save_hybrid_model
from tests.support.models import compute_mean_kl, compute_reference_logits, load_reference_model
from tests.support.moe import compute_typical_kl
from tests.support.numerics import compute_relative_error
from tiercel._engine import Pooling
from tiercel.ops import Sampling

REPETITIVE = Sampling(temperature=0, logit_bias={5: 100})  # so that drafts are accepted


@pytest.mark.parametrize("form", ["e", "dense", "moe"])
def test_gemma4_matches_reference_in_prefill_and_decode(gpu, tmp_path, form):
    reference = load_reference_model(save_random_gemma4(tmp_path, form))
    compute_kl = compute_typical_kl if form == "moe" else compute_mean_kl
    engine = start_engine(tmp_path, device=gpu, precision="bf16", max_num_batched_tokens=50)
    [output] = generate_outputs(engine, [TOKENS[:80]], 9)
    expected = compute_reference_logits(reference, TOKENS[:80] + output.tokens[:-1])[-9:]
    assert compute_kl(expected, output.logits) < get_max_kl(reference, "bf16")


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_next", "lfm2"])
def test_hybrid_matches_reference_and_is_batch_invariant(gpu, tmp_path, family):
    reference = load_reference_model(save_hybrid_model(tmp_path, family))
    start = partial(start_engine, tmp_path, device=gpu)
    prompt = TOKENS[:70]
    logits = compute_logits(start(precision="bf16", max_num_batched_tokens=40), prompt)
    expected = compute_reference_logits(reference, prompt)
    assert compute_typical_kl(expected, logits) < MAX_HYBRID_KL["bf16"]

    [unbatched] = generate_outputs(start(speculation=False), [prompt], 20, REPETITIVE)
    engine = start(max_num_batched_tokens=27)
    batched = generate_outputs(engine, [TOKENS[80:83], prompt], 20, REPETITIVE)[1]
    [cached] = generate_outputs(engine, [prompt], 20, REPETITIVE)
    assert cached.cached_token_count > 0
    assert engine.get_stats().num_accepted_tokens > 0
    np.testing.assert_array_equal(batched.logits, unbatched.logits)
    np.testing.assert_array_equal(cached.logits, unbatched.logits)


def test_ministral3_query_scale_matches_reference(gpu, tmp_path):
    rope_config = make_rope_config(
        "yarn", factor=16.0, original_max_position_embeddings=50, llama_4_scaling_beta=0.3
    )
    fields = {"head_dim": 32, "num_key_value_heads": 2, "max_position_embeddings": 800}
    save_random_model(tmp_path, "ministral3", fields | rope_config)
    assert measure_kl_divergence(tmp_path, device=gpu) < MAX_KL["bf16"]


@pytest.mark.parametrize(("window", "token_count"), [(4, 140), (141, 640)])
def test_symmetric_window_matches_reference(gpu, tmp_path, window, token_count):
    fields = {"local_attention": window, "max_position_embeddings": 1024}
    save_random_model(tmp_path, "modernbert", fields, auto_class_suffix="")
    tokens = (TOKENS * 4)[:token_count]
    model = transformers.AutoModel.from_pretrained(tmp_path, dtype=torch.float32)
    with torch.no_grad():
        states = model(torch.tensor([tokens])).last_hidden_state[0].numpy()
    engine = start_engine(tmp_path, device=gpu, precision="bf16", max_num_batched_tokens=1024)
    for pooling, expected in {Pooling.FIRST: states[0], Pooling.MEAN: states.mean(axis=0)}.items():
        [actual] = compute_pooled_outputs(engine, [tokens], pooling)
        assert compute_relative_error(actual, expected) < estimate_max_error("bf16")
