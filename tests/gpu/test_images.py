"""Image embeddings, M-RoPE, DeepStack and bidirectional attention on the GPU."""

from functools import partial

import pytest

from tests.support.engine import start_engine
from tests.support.image_prompts import (
    build_image_prompt,
    generate_with_images,
    measure_relative_kl,
    save_multimodal_model,
)
from tests.support.speculation import assert_equal_outputs


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_images_match_reference(gpu, tmp_path, family):
    # A GPU host may have an older version, which ignores the reference's `mm_encoder_outputs`.
    pytest.importorskip("transformers", minversion="5.27")
    reference = save_multimodal_model(tmp_path, family)
    engine = start_engine(tmp_path, device=gpu, precision="bf16", max_num_batched_tokens=60)
    assert measure_relative_kl(engine, reference) < 1


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_images_are_batch_invariant(gpu, tmp_path, family):
    reference = save_multimodal_model(tmp_path, family)
    start = partial(start_engine, tmp_path, device=gpu)
    prompts = [build_image_prompt(reference, 9, (4, 6, seed), 5) for seed in (1, 2, 1)]
    outputs = generate_with_images(start(max_num_batched_tokens=24), prompts, 4)
    expected = [generate_with_images(start(), [prompt], 4)[0] for prompt in prompts[:2]]
    assert_equal_outputs(outputs, [*expected, expected[0]])
