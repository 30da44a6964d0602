"""Cache groups on the GPU. The emulator aborts if a kernel accesses a page behind the window."""

import numpy as np
import pytest

from tests.support.architectures import GEMMA_CONFIG, MAX_KL, save_random_model
from tests.support.engine import generate_outputs, start_engine
from tests.support.models import compute_mean_kl, compute_reference_logits, load_reference_model
from tiercel import _engine
from tiercel.models.architectures import read_model_config

MAX_MODEL_LEN, STEP_TOKENS = 768, 90
TOKENS = np.random.default_rng(0).integers(2, 1001, 1000).tolist()
FIELDS = {"head_dim": 32, "num_hidden_layers": 2, "max_position_embeddings": MAX_MODEL_LEN}
MODELS = {
    "mixed": ("gemma3_text", GEMMA_CONFIG | FIELDS),
    "sliding only": ("mistral", FIELDS | {"sliding_window": 70}),
}


@pytest.mark.parametrize("name", MODELS)
def test_logits_unchanged_when_freed_pages_are_reused(gpu, tmp_path, name):
    save_random_model(tmp_path, *MODELS[name])
    # The first prompt's window leaves its first 512-token segment entirely. The second prompt's
    # window crosses a segment boundary and then leaves the segment during decode.
    prompts, max_tokens = [TOKENS[:700], TOKENS[400:975]], 12
    engine = start_engine(tmp_path, device=gpu, max_model_len=MAX_MODEL_LEN)
    expected_outputs = generate_outputs(engine, prompts, max_tokens)

    layout = _engine.KvCacheLayout(read_model_config(tmp_path, "auto", 0))
    page_count = layout.count_required_pages(MAX_MODEL_LEN, STEP_TOKENS)
    engine = start_engine(
        tmp_path,
        device=gpu,
        max_model_len=MAX_MODEL_LEN,
        page_count=page_count,
        max_num_batched_tokens=STEP_TOKENS,
    )
    outputs = generate_outputs(engine, prompts, max_tokens)

    model = load_reference_model(tmp_path)
    for prompt, output, expected in zip(prompts, outputs, expected_outputs, strict=True):
        np.testing.assert_array_equal(output.logits, expected.logits)
        reference = compute_reference_logits(model, prompt + output.tokens[:-1])[-max_tokens:]
        assert compute_mean_kl(reference, output.logits) < MAX_KL["q8"]
