"""Draft models and MTP heads leave the output of a GPU bit-identical."""

from functools import partial

import pytest

from tests.support.architectures import TOKENS
from tests.support.engine import generate_outputs, load_draft, start_engine
from tests.support.hybrid import save_hybrid_model
from tests.support.mtp import add_random_mtp_head
from tests.support.speculation import assert_equal_outputs
from tiercel.models.architectures import read_model_config
from tiercel.ops import Sampling

# Unrelated random models then agree on about half of their tokens.
BIASED = Sampling(logit_bias={7: 9, 8: 8, 9: 7}, frequency_penalty=0.01, seed=3)
PROMPTS = [TOKENS[:30], TOKENS[120:125]]


@pytest.mark.parametrize("proposer", ["mtp", "draft model"])
def test_output_is_unchanged(gpu, tmp_path, proposer):
    target = save_hybrid_model(tmp_path / "target", "qwen3_5", head_dim=64)
    if proposer == "mtp":
        add_random_mtp_head(target)
        options = {"model_config": read_model_config(target, use_mtp=True)}
    else:
        options = {"draft": load_draft(save_hybrid_model(tmp_path / "draft", "lfm2"))}
    start = partial(start_engine, target, device=gpu, max_num_batched_tokens=20)
    engine = start(draft_token_count=3, **options)
    assert_equal_outputs(
        generate_outputs(engine, PROMPTS, 16, BIASED),
        generate_outputs(start(speculation=False), PROMPTS, 16, BIASED),
    )
    stats = engine.get_stats()
    assert stats.num_draft_model_rows > 0
    assert 0 < stats.num_accepted_tokens < stats.num_draft_tokens
