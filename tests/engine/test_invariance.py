"""A request's logits do not depend on its batch, chunks, cache state or thread count."""

import numpy as np
import pytest

from tests.support.engine import generate_outputs, start_engine
from tests.support.models import (
    SAMPLE_TEXT,
    SMALL_MODEL,
    load_reference_tokenizer,
    save_random_llama,
)
from tiercel.ops import Processor, supported_isas

OUTPUT_LENGTH = 70  # The output crosses a page boundary.


@pytest.fixture(
    scope="module", params=["real", *supported_isas(), pytest.param("gpu", marks=pytest.mark.gpu)]
)
def case(request, tmp_path_factory):
    """A random model on each device, or the real one on the fastest instruction set."""
    device = None
    if request.param != "real":
        device = (
            request.getfixturevalue("gpu")
            if request.param == "gpu"
            else Processor(1, request.param)
        )
        source = save_random_llama(
            tmp_path_factory.mktemp("model"), tokenizer=False, vocab_size=1000
        )
        tokens = np.random.default_rng(0).integers(1000, size=530).tolist()
    else:
        source, tokens = SMALL_MODEL, load_reference_tokenizer().encode(SAMPLE_TEXT[:4000])

    def start_case_engine(**options):
        return start_engine(source, device=device, **options)

    prompt = tokens[:150]
    other_prompts = [tokens[200:230], prompt[:100] + tokens[300:340], tokens[400:530], prompt]
    [expected] = generate_outputs(start_case_engine(), [prompt], OUTPUT_LENGTH)

    def assert_identical(output):
        assert output.tokens == expected.tokens
        assert np.array_equal(output.logits[-OUTPUT_LENGTH:], expected.logits)

    return start_case_engine, prompt, other_prompts, assert_identical


def test_logits_identical_in_batch(case):
    start_case_engine, prompt, other_prompts, assert_identical = case
    *_, duplicate, output = generate_outputs(
        start_case_engine(), [*other_prompts, prompt], OUTPUT_LENGTH
    )
    assert_identical(duplicate)
    assert_identical(output)
    # Requests that arrive together compute their common prefix once.
    assert output.cached_token_count == len(prompt) - 1


@pytest.mark.parametrize(("max_num_batched_tokens", "threads"), [(1, 2), (7, 1), (64, 3)])
def test_logits_identical_across_chunk_sizes_and_threads(case, max_num_batched_tokens, threads):
    start_case_engine, prompt, _, assert_identical = case
    assert_identical(
        *generate_outputs(
            start_case_engine(max_num_batched_tokens=max_num_batched_tokens, threads=threads),
            [prompt],
            OUTPUT_LENGTH,
        )
    )


def test_logits_identical_after_prefix_hit(case):
    start_case_engine, prompt, other_prompts, assert_identical = case
    engine = start_case_engine()
    generate_outputs(engine, [other_prompts[1]], 1)
    for options, expected_hit in [
        ({}, 100),
        ({}, 149),
        ({"prompt_logprobs": True}, 0),
        ({"tenant": 1}, 0),
    ]:
        [output] = generate_outputs(engine, [prompt], OUTPUT_LENGTH, **options)
        assert_identical(output)
        assert output.cached_token_count == expected_hit


def test_logits_identical_after_preemption(case):
    start_case_engine, prompt, other_prompts, assert_identical = case
    engine = start_case_engine(page_count=7, max_model_len=256)
    assert_identical(generate_outputs(engine, [other_prompts[2], prompt], OUTPUT_LENGTH)[1])
    stats = engine.get_stats()
    assert stats.num_preemptions > 0
    assert stats.num_used_pages == 0
