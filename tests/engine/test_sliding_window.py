"""Sliding-window layers free the pages behind the window, and the logits do not change."""

import numpy as np
import pytest

from tests.support.architectures import GEMMA_CONFIG, save_random_model
from tests.support.engine import generate_outputs, start_engine
from tiercel import _engine
from tiercel.models.architectures import read_model_config
from tiercel.models.memory_plan import DeviceMemory, plan_memory
from tiercel.ops import TILE
from tiercel.settings import Settings

MAX_MODEL_LEN = 4096
TOKENS = np.random.default_rng(0).integers(2, 1001, MAX_MODEL_LEN).tolist()
# The window and the sequence of layer types are those of Gemma 3 1B.
GEMMA_1B = GEMMA_CONFIG | {
    "head_dim": 32,
    "num_hidden_layers": 26,
    "sliding_window": 512,
    "sliding_window_pattern": 6,
    "max_position_embeddings": 32768,
}
MODELS = {
    "mixed": ("gemma3_text", GEMMA_1B | {"num_hidden_layers": 6, "sliding_window": 100}),
    "sliding only": ("mistral", {"sliding_window": 100, "max_position_embeddings": MAX_MODEL_LEN}),
}


@pytest.fixture(scope="module", params=MODELS)
def directory(request, tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("model"), *MODELS[request.param])


def start_with_pages(directory, page_count=1000):
    return start_engine(directory, max_model_len=MAX_MODEL_LEN, page_count=page_count)


def generate_alone(directory, prompt, max_tokens):
    return generate_outputs(start_with_pages(directory), [prompt], max_tokens)[0]


def test_smallest_pool_gives_identical_logits(directory):
    layout = _engine.KvCacheLayout(read_model_config(directory, "auto", 0))
    page_count = layout.count_required_pages(MAX_MODEL_LEN, 256)
    full_page_count = layout.count_required_pages(1, 256) * MAX_MODEL_LEN // TILE
    assert 3 * page_count < full_page_count
    prompts = [TOKENS[:4000], TOKENS[:3000] + TOKENS[:900]]
    outputs = generate_outputs(start_with_pages(directory, page_count), prompts, 96)
    for prompt, output in zip(prompts, outputs, strict=True):
        assert np.array_equal(output.logits, generate_alone(directory, prompt, 96).logits)
    with pytest.raises(ValueError, match=rf"needs {page_count} KV pages"):
        start_with_pages(directory, page_count - 1)


def test_prefix_hits_give_identical_logits(directory):
    engine = start_with_pages(directory)
    [first] = generate_outputs(engine, [TOKENS[:3000]], 200)
    for prompt, expected_hit in [
        (TOKENS[:3000] + first.tokens[:150] + [0], 3150),  # the next turn of a conversation
        (TOKENS[:2500] + [0] * 30, 2500),  # another question about the same text
        (TOKENS[:640] + [0] * 2000, 0),  # The window at 640 was freed.
        (TOKENS[:640] + [1] * 2000, 640),  # The previous request cached it again.
    ]:
        [output] = generate_outputs(engine, [prompt], 3)
        assert output.cached_token_count == expected_hit
        assert np.array_equal(output.logits, generate_alone(directory, prompt, 3).logits)


def test_gemma3_context_fits_in_a_quarter_of_full_attention_memory(tmp_path):
    full_attention = GEMMA_1B | {"sliding_window_pattern": 1}
    configs = [
        read_model_config(save_random_model(tmp_path / name, "gemma3_text", fields), "auto", 0)
        for name, fields in [("sliding", GEMMA_1B), ("full", full_attention)]
    ]
    full_bytes = _engine.KvCacheLayout(configs[1]).get_page_bytes(on_gpu=False) * 32_000 // TILE
    settings = Settings(kv_mib=full_bytes // 4 >> 20, step_tokens=256, max_running=128)
    sliding, full = (plan_memory(config, settings, DeviceMemory(2**34)) for config in configs)
    assert sliding.max_model_len >= 32_000
    assert full.max_model_len <= 8_000
