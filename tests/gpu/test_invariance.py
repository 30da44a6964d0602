"""Batch invariance of the attention paths that only the GPU backend has."""

from functools import partial

import numpy as np
import pytest

from tests.support.architectures import DECODERS, MAX_KL, load_rounded_reference, save_random_model
from tests.support.engine import generate_outputs, start_engine
from tests.support.models import compute_mean_kl, compute_reference_logits
from tiercel.ops import Sampling

TOKENS = np.random.default_rng(0).integers(2, 1001, 700).tolist()
LONG_CONTEXT_FIELDS = {"max_position_embeddings": 1024, "num_hidden_layers": 2}


@pytest.mark.parametrize(
    ("name", "precision", "kv_bits"),
    [("qwen3", "q8", 16), ("mistral", "q4", 16), ("mistral", "q8", 8)],
)
def test_logits_unchanged_by_shared_segments_and_drafts(
    gpu, int8_kv_gpu, tmp_path, name, precision, kv_bits
):
    device = gpu if kv_bits == 16 else int8_kv_gpu
    start_gpu_engine = partial(start_engine, tmp_path, device=device, precision=precision)
    model_type, fields = DECODERS[name]
    save_random_model(tmp_path, model_type, fields | LONG_CONTEXT_FIELDS | {"head_dim": 32})
    prompt, sampling = TOKENS[:530], Sampling(temperature=0, logit_bias={5: 100})
    [unbatched] = generate_outputs(start_gpu_engine(speculation=False), [prompt], 8, sampling)
    expected = compute_reference_logits(
        load_rounded_reference(tmp_path, precision), prompt + unbatched.tokens[:-1]
    )
    assert compute_mean_kl(expected[-8:], unbatched.logits) < MAX_KL[precision]

    engine = start_gpu_engine(max_num_batched_tokens=100)
    other_prompts = [TOKENS[:515] + TOKENS[600 + i : 603 + i] for i in range(8)]
    *_, batched = generate_outputs(engine, [*other_prompts, prompt], 8, sampling)
    assert batched.cached_token_count >= 512
    np.testing.assert_array_equal(batched.logits, unbatched.logits)
    [drafted] = generate_outputs(engine, [prompt], 24, sampling)
    np.testing.assert_array_equal(drafted.logits[:8], unbatched.logits)
    assert engine.get_stats().num_accepted_tokens > 0
