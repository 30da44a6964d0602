"""Image embeddings in the decoder match transformers, and keep its outputs batch-invariant."""

import sys
from functools import cache

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from tests.support.architectures import TOKENS, estimate_max_kl, save_random_model
from tests.support.engine import generate_outputs, load_draft, start_engine
from tests.support.image_prompts import (
    IMAGE_FAMILIES,
    ImagePrompt,
    build_image_prompt,
    generate_with_images,
    measure_relative_kl,
    run_reference,
    save_multimodal_model,
)
from tests.support.models import compute_mean_kl
from tests.support.mtp import add_random_mtp_head
from tests.support.speculation import assert_equal_outputs, generate_with_traces
from tiercel import _engine
from tiercel.models.architectures import read_model_config
from tiercel.node.structured.vocabulary import GrammarVocabulary, serialize_grammar
from tiercel.ops import Sampling

# Unrelated random models then agree on about half of their tokens.
BIASED = Sampling(logit_bias={7: 9, 8: 8, 9: 7}, frequency_penalty=0.01, seed=3)
PARTS = (40, (6, 9, 1), 3, (8, 3, 2), 30)
# They have plain RoPE, recurrent state with M-RoPE, DeepStack, and bidirectional attention.
DISTINCT_FAMILIES = ("idefics3", "qwen3_5", "qwen3_vl", "gemma3")


@pytest.fixture(scope="module")
def get_model(tmp_path_factory):
    """Return a function from a family to its reference, and to a function that starts an engine."""

    @cache
    def save_model(family):
        directory = tmp_path_factory.mktemp("model")

        def start(**options):
            return start_engine(directory, **{"threads": 1} | options)

        return save_multimodal_model(directory, family), start, directory

    return save_model


@pytest.mark.parametrize("family", IMAGE_FAMILIES)
def test_logits_match_reference(get_model, family):
    reference, start, _ = get_model(family)
    assert measure_relative_kl(start(precision="bf16", max_num_batched_tokens=60), reference) < 1


@pytest.mark.parametrize(
    ("family", "fault"),
    [
        ("gemma3", {"bidirectional_layers": "sliding_window"}),
        ("gemma4 dense", {"bidirectional_layers": "all"}),
        ("gemma4 dense", {"bidirectional_layers": "none"}),
        ("gemma4 e", {"pad_token_id": 0}),
    ],
)
def test_bound_detects_wrong_image_config(get_model, family, fault):
    reference, start, directory = get_model(family)
    config = read_model_config(directory, "bf16")
    engine = start(model_config=replace(config, images=replace(config.images, **fault)))
    assert measure_relative_kl(engine, reference) > 1


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_vl"])
def test_bound_detects_swapped_rope_axes(get_model, family):
    reference, start, directory = get_model(family)
    config = read_model_config(directory, "bf16")
    layers = list(config.layers)
    rope = layers[1].mixer.rope
    rope = replace(rope, axes=tuple(-axis % 3 for axis in rope.axes))
    layers[1] = replace(layers[1], mixer=replace(layers[1].mixer, rope=rope))
    engine = start(model_config=replace(config, layers=tuple(layers)))
    assert measure_relative_kl(engine, reference) > 1


@pytest.mark.parametrize("family", IMAGE_FAMILIES)
def test_logits_are_batch_invariant(get_model, family):
    reference, start, _ = get_model(family)
    prompt = build_image_prompt(reference, *PARTS)
    others = [ImagePrompt(TOKENS[5:9], []), build_image_prompt(reference, 3, (2, 27, 4))]
    sampling = Sampling(seed=1, logit_bias={7: 30})  # The repetition gives n-gram drafts.
    expected = generate_with_images(start(speculation=False), [*others, prompt], 40, sampling)
    # An image fills a step, and the last two prompts are the choices of one request.
    engine = start(threads=2, max_num_batched_tokens=54)
    outputs = generate_with_images(engine, [*others, prompt, prompt], 40, sampling)
    assert_equal_outputs(outputs, [*expected, expected[-1]])
    assert outputs[-1].cached_token_count > len(prompt.tokens) - PARTS[-1]  # past both images
    assert engine.get_stats().num_accepted_tokens > 0


@pytest.mark.parametrize("family", DISTINCT_FAMILIES)
def test_prefix_cache_matches_only_equal_images(get_model, family):
    reference, start, _ = get_model(family)
    engine = start()
    generate_with_images(engine, [build_image_prompt(reference, *PARTS)], 1)
    for parts, tenant, expected_hit in [
        (PARTS, 0, 150),
        ((40, (6, 9, 1), 3, (8, 3, 5), 30), 0, 97),  # another second image of the same size
        ((40, (6, 9, 6), 3, (8, 3, 2), 30), 0, 40),
        ((40, (9, 6, 1), 3, (8, 3, 2), 30), 0, 40),  # the same digest with another grid
        (PARTS, 1, 0),
    ]:
        prompt = build_image_prompt(reference, *parts)
        [output] = generate_with_images(engine, [prompt], 3, tenant=tenant)
        assert_equal_outputs([output], generate_with_images(start(), [prompt], 3))
        if family == "qwen3_5" and parts != PARTS:  # A hit needs a snapshot of the state too.
            assert output.cached_token_count <= expected_hit
        else:
            assert output.cached_token_count == expected_hit
    # Placeholder tokens without an image are text.
    [output] = generate_outputs(engine, [prompt.tokens], 3)
    assert_equal_outputs([output], generate_outputs(start(), [prompt.tokens], 3))


@pytest.mark.parametrize(("family", "expected_hit"), [("idefics3", 93), ("gemma3", 40)])
def test_only_a_causal_hit_ends_inside_an_image(get_model, family, expected_hit):
    reference, start, _ = get_model(family)
    engine, prompt = start(), build_image_prompt(reference, *PARTS[:2])
    first, second = (generate_with_images(engine, [prompt], 3) for _ in range(2))
    assert_equal_outputs(second, first)
    assert second[0].cached_token_count == expected_hit


@pytest.mark.parametrize("family", DISTINCT_FAMILIES)
def test_logits_are_identical_after_preemption(get_model, family):
    reference, start, _ = get_model(family)
    prompts = [build_image_prompt(reference, 40, (6, 9, seed), 30) for seed in (1, 2)]
    page_count = 12 if family == "gemma3" else 6
    engine = start(page_count=page_count, max_model_len=256, speculation=False)
    assert_equal_outputs(
        generate_with_images(engine, prompts, 120), generate_with_images(start(), prompts, 120)
    )
    assert engine.get_stats().num_preemptions > 0


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_draft_model_and_grammar_leave_output_unchanged(get_model, tmp_path, family):
    reference, start, _ = get_model(family)
    tokens = [b"\xff"] + [bytes([byte]) for byte in range(1, 128)]
    vocabulary = GrammarVocabulary(tokens + [b"%d" % index for index in range(128, 1001)], [0])
    rules = r"start: /[\x07-\x09]{40}/"
    grammar = vocabulary.compile_grammar(serialize_grammar([{"lark_grammar": rules}]))
    prompt = build_image_prompt(reference, *PARTS[:2])
    engine = start(draft=load_draft(save_random_model(tmp_path, "llama", {})), draft_token_count=3)
    outputs, expected = (
        generate_with_images(each, [prompt], 30, BIASED, grammar_state=grammar.create_state())
        for each in (engine, start(speculation=False))
    )
    assert_equal_outputs(outputs, expected)
    assert set(outputs[0].tokens) <= {7, 8, 9}
    assert engine.get_stats().num_draft_model_rows > 0


@torch.no_grad()
def test_mtp_head_reads_images_and_leaves_output_unchanged(tmp_path):
    reference = save_multimodal_model(tmp_path, "qwen3_5")
    head, _ = add_random_mtp_head(tmp_path)
    prompt = build_image_prompt(reference, 5, (6, 9, 1), 3)
    config = read_model_config(tmp_path, "bf16", use_mtp=True)
    engine = start_engine(
        tmp_path, model_config=config, threads=1, draft_token_count=2, max_num_batched_tokens=25
    )
    outputs, entries = generate_with_traces(
        engine, [prompt.tokens], 12, BIASED, **prompt.get_options()
    )
    plain_engine = start_engine(tmp_path, precision="bf16", threads=1, speculation=False)
    assert_equal_outputs(outputs, generate_with_images(plain_engine, [prompt], 12, BIASED))

    # The head gets each hidden state with the next token's embedding, at the former's position.
    tokens, _, logits = next(entry for entry in entries if entry[1] == 0)
    captured = {}
    reference.model.language_model.register_forward_hook(
        lambda _, __, inputs, output: captured.update(inputs, hidden=output.last_hidden_state),
        with_kwargs=True,
    )
    run_reference(reference, prompt, tokens[len(prompt.tokens) :])
    positions = {"position_ids": captured["position_ids"][..., :-1]}
    head.model.register_forward_pre_hook(
        lambda _, arguments, inputs: (arguments, inputs | positions), with_kwargs=True
    )
    hidden_states = head(captured["inputs_embeds"][:, 1:], captured["hidden"][:, :-1])
    expected = reference.lm_head(hidden_states[0, -1]).numpy()
    assert compute_mean_kl(expected, logits) < estimate_max_kl("bf16", 6)


@pytest.mark.parametrize(
    ("spans", "step_tokens", "message_part"),
    [
        ([(-1, 4, 96)], 256, r"images\[0\] has 4 tokens from position -1"),
        ([(197, 4, 96)], 256, "within positions 0 to 199"),
        ([(2**31 - 1, 4, 96)], 256, "within positions 0 to 199"),
        ([(10, 4, 96), (13, 4, 96)], 256, r"images\[1\].* within positions 14 to 199"),
        ([(10, 4, 95)], 256, r"embeddings \(95\) must be 96"),
        ([(10, 40, 96)], 39, r"\(40\) exceeds --step-tokens \(39\)"),
        ([(10, 71, 96)], 256, r"\(71\) exceeds sliding_window \(70\)"),
    ],
)
def test_invalid_spans_are_rejected(get_model, spans, step_tokens, message_part):
    engine = get_model("gemma3")[1](max_num_batched_tokens=step_tokens)
    images = [
        _engine.ImageSpan(start, np.zeros((count, width), np.float32), b"a", 1, count)
        for start, count, width in spans
    ]
    with pytest.raises(ValueError, match=message_part):
        engine.submit_request(0, TOKENS, 1, Sampling(), images=images)


@pytest.mark.parametrize(
    ("embeddings", "digest", "rows", "message_part"),
    [
        (np.zeros((6, 8)), b"", 3, "digest is empty"),
        (np.zeros((6, 8)), b"a", 0, "rows must be between"),
        (np.zeros((5, 8)), b"a", 3, r"shape \[5, 8\]"),
    ],
)
def test_invalid_span_arguments_are_rejected(embeddings, digest, rows, message_part):
    with pytest.raises(ValueError, match=message_part):
        _engine.ImageSpan(0, embeddings, digest, rows, 2)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("family", DISTINCT_FAMILIES)
def test_non_finite_embeddings_fail_only_their_request(get_model, family, value):
    reference, start, _ = get_model(family)
    invalid, valid = (build_image_prompt(reference, 40, (6, 9, seed), 30) for seed in (1, 2))
    invalid.images[0][1][:] = value
    engine, others = start(), [valid, ImagePrompt(TOKENS[:45], [])]
    [failed] = generate_with_images(engine, [invalid], 3)
    assert failed.finish_reason == _engine.FinishReason.FAILED
    assert_equal_outputs(
        generate_with_images(engine, others, 3), generate_with_images(start(), others, 3)
    )


def test_engine_releases_embeddings_after_the_request(get_model):
    reference, start, _ = get_model("idefics3")
    engine, prompt = start(), build_image_prompt(reference, *PARTS[:2])
    embeddings = prompt.images[0][1]
    reference_count = sys.getrefcount(embeddings)
    generate_with_images(engine, [prompt], 2)
    assert sys.getrefcount(embeddings) == reference_count
