"""A draft model saves steps, and leaves the output bit-identical."""

import numpy as np
import pytest

from tests.support.engine import generate_outputs, load_draft, start_engine
from tests.support.models import (
    MEDIUM_MODEL,
    SMALL_MODEL,
    load_reference_tokenizer,
    save_random_llama,
)
from tests.support.speculation import assert_equal_outputs, generate_with_traces
from tiercel.node.structured.vocabulary import GrammarVocabulary, serialize_grammar
from tiercel.ops import Sampling

VOCAB_SIZE = 256
GREEDY = Sampling(temperature=0)
# Two unrelated models then agree on about half of their tokens.
BIASED = Sampling(logit_bias={7: 9, 8: 8, 9: 7}, frequency_penalty=0.01, seed=3)
PROMPTS = [list(range(10, 160)), [9] * 5, [*range(10, 100), 1]]


def save_model(directory, vocab_size=VOCAB_SIZE, **overrides):
    return save_random_llama(directory, tokenizer=False, vocab_size=vocab_size, **overrides)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("other"), hidden_size=32, num_hidden_layers=1)


def start_drafting_engine(target, draft, draft_token_count=3, **options):
    return start_engine(
        target, threads=1, draft=draft, draft_token_count=draft_token_count, **options
    )


def start_plain_engine(source, **options):
    return start_engine(source, threads=1, speculation=False, **options)


def test_real_draft_model_is_lossless_and_accepted():
    message = {"role": "user", "content": "Explain how a hash table works."}
    chat = load_reference_tokenizer().apply_chat_template([message], add_generation_prompt=True)
    plain, draft = start_plain_engine(MEDIUM_MODEL), load_draft(SMALL_MODEL)
    for sampling in (GREEDY, Sampling(temperature=0.7, top_p=0.95, seed=5)):
        expected = generate_outputs(plain, [chat["input_ids"]], 32, sampling)
        for draft_token_count in (0, 2):
            engine = start_drafting_engine(MEDIUM_MODEL, draft, draft_token_count)
            outputs = generate_outputs(engine, [chat["input_ids"]], 32, sampling)
            assert_equal_outputs(outputs, expected)
        assert engine.get_stats().num_accepted_tokens >= 8


@pytest.mark.parametrize("sampling", [GREEDY, BIASED, Sampling(top_k=20, top_p=0.9, seed=7)])
def test_identical_draft_samples_the_same_tokens(target, sampling):
    engine = start_drafting_engine(target, load_draft(target))
    generate_outputs(engine, PROMPTS, 81, sampling)
    stats = engine.get_stats()
    assert stats.num_accepted_tokens == stats.num_draft_tokens > 150


@pytest.mark.parametrize(
    ("options", "draft_options"),
    [
        ({}, {}),
        ({"max_num_batched_tokens": 7}, {}),
        ({"page_count": 6, "max_model_len": 320}, {}),  # The target preempts.
        ({}, {"page_count": 4}),  # The draft runs out of pages.
        ({}, {"max_model_len": 170}),
    ],
)
def test_draft_logits_and_outputs_survive_rollback(target, other_model, options, draft_options):
    engine = start_drafting_engine(target, load_draft(other_model, **draft_options), **options)
    outputs, entries = generate_with_traces(engine, PROMPTS, 100, BIASED)
    assert_equal_outputs(
        outputs, generate_outputs(start_plain_engine(target), PROMPTS, 100, BIASED)
    )
    stats = engine.get_stats()
    assert 0 < stats.num_accepted_tokens < stats.num_draft_tokens

    prompts, _, logits = zip(*entries, strict=True)
    expected = generate_outputs(start_plain_engine(other_model), prompts, 1)
    np.testing.assert_array_equal(logits, [output.logits[0] for output in expected])


def test_draft_reuses_prefixes_only_within_a_tenant(target, other_model):
    engine = start_drafting_engine(target, load_draft(other_model), 1)

    def count_draft_rows(prompts, tenant):
        initial_count = engine.get_stats().num_draft_model_rows
        outputs = generate_outputs(engine, prompts, 10, BIASED, tenant=tenant)
        return engine.get_stats().num_draft_model_rows - initial_count, outputs[0].tokens

    prompt = [token % 200 for token in range(700)]
    row_count, reply = count_draft_rows([prompt], tenant=1)
    assert row_count >= 700
    next_turn = [*prompt, *reply, 1, 2, 3]
    assert count_draft_rows([next_turn], tenant=1)[0] < 30
    assert 700 <= count_draft_rows([next_turn] * 3, tenant=2)[0] < 1400


@pytest.mark.parametrize("vocab_size", [VOCAB_SIZE - 37, VOCAB_SIZE + 70])
def test_vocabulary_padding_may_differ(target, tmp_path, vocab_size):
    sampling = Sampling(logit_bias={7: 6, VOCAB_SIZE - 1: 6}, repetition_penalty=1.1, seed=1)
    prompts = [[VOCAB_SIZE - 2, 3]]
    engine = start_drafting_engine(target, load_draft(save_model(tmp_path, vocab_size)))
    outputs, entries = generate_with_traces(engine, prompts, 100, sampling)
    assert_equal_outputs(
        outputs, generate_outputs(start_plain_engine(target), prompts, 100, sampling)
    )
    assert VOCAB_SIZE - 1 in outputs[0].tokens
    assert {len(logits) for *_, logits in entries} == {min(vocab_size, VOCAB_SIZE)}
    assert engine.get_stats().num_accepted_tokens > 0


@pytest.mark.parametrize(
    ("rules", "supports_drafts"),
    [
        ('start: (/[a-c]{3,9}/ ", and ")+', True),
        ("start: /[a-c]{90}/", True),
        ('start: head "end"\nhead[stop="."]: /[a-c]{1,50}/', False),
    ],
)
def test_draft_model_works_with_a_grammar(target, other_model, rules, supports_drafts):
    vocabulary = GrammarVocabulary([b"\xff"] + [bytes([byte]) for byte in range(1, 256)], [0])
    grammar = vocabulary.compile_grammar(serialize_grammar([{"lark_grammar": rules}]))
    sampling = Sampling(logit_bias={ord("a"): 3, 0: -100}, seed=2)

    def generate(engine):
        state = grammar.create_state()
        return generate_with_traces(
            engine, [[5]], 200, sampling, grammar_state=state, stop_token_ids=[0]
        )

    outputs, entries = generate(start_drafting_engine(target, load_draft(other_model)))
    assert_equal_outputs(outputs, generate(start_plain_engine(target))[0])
    assert bool(entries) == supports_drafts


def test_poor_draft_model_rarely_runs(target, other_model):
    engine = start_drafting_engine(target, load_draft(other_model), 0)
    _, entries = generate_with_traces(engine, [[5]], 900, Sampling(seed=1))
    assert 0 < len(entries) < 200


@pytest.mark.parametrize(
    ("options", "draft_options", "message_part"),
    [
        ({"draft_token_count": 8}, {}, r"draft_token_count \(8\)"),
        ({}, {"page_count": 0}, "page_count must be"),
    ],
)
def test_invalid_draft_options_are_rejected(target, options, draft_options, message_part):
    with pytest.raises(ValueError, match=message_part):
        start_drafting_engine(target, load_draft(target, **draft_options), **options)
