"""Draft tokens save steps, and leave the output bit-identical."""

import ctypes
import time
import weakref

import numpy as np
import pytest

from tests.support.engine import generate_outputs, start_engine
from tests.support.models import SAMPLE_TEXT, SMALL_MODEL, load_reference_tokenizer
from tests.support.server import wait_until
from tiercel import _engine
from tiercel.models.source import resolve_model_directory
from tiercel.node.structured.vocabulary import GrammarVocabulary, serialize_grammar
from tiercel.node.tokenizer import Tokenizer
from tiercel.ops import Sampling

EOS_TOKEN = 2
ORDER_SCHEMA = {
    "type": "object",
    "properties": {
        "customer_name": {"enum": ["Ada", "Adam"]},
        "number_of_items": {"type": "boolean"},
    },
    "required": ["customer_name", "number_of_items"],
    "additionalProperties": False,
}
GRAMMARS = {
    "schema": {
        "json_schema": {
            "type": "array",
            "items": ORDER_SCHEMA,
            "minItems": 2,
            "maxItems": 3,
            "x-guidance": {"whitespace_flexible": False},
        }
    },
    "lazy": {"lark_grammar": 'start: (head " and so the story goes on")+\nhead[lazy]: /[a-c]+;/'},
    "no rollback": {
        "lark_grammar": 'start: head " was the first part"\nhead[stop="."]: /[a-c]{1,5}/'
    },
}


def compare_with_plain_decoding(source, run, **options):
    """Assert equal outputs with and without speculation. Return the speculating engine's stats."""
    engines = [start_engine(source, speculation=on, **options) for on in (True, False)]
    for speculative, plain in zip(*map(run, engines), strict=True):
        assert (speculative.tokens, speculative.finish_reason) == (
            plain.tokens,
            plain.finish_reason,
        )
        np.testing.assert_array_equal(speculative.logits, plain.logits)
    assert engines[1].get_stats().num_draft_tokens == 0
    return engines[0].get_stats()


def test_ngram_drafts_accepted_when_copying_text():
    message = {
        "role": "user",
        "content": f"Repeat this text exactly:\n\n{' '.join(SAMPLE_TEXT.split()[20:90])}",
    }
    prompt = load_reference_tokenizer().apply_chat_template([message], add_generation_prompt=True)[
        "input_ids"
    ]
    prompt += load_reference_tokenizer().encode(" ".join(SAMPLE_TEXT.split()[20:24]))
    stats = compare_with_plain_decoding(
        SMALL_MODEL, lambda engine: generate_outputs(engine, [prompt], 60, Sampling(temperature=0))
    )
    assert stats.num_accepted_tokens > 30


@pytest.mark.parametrize(
    "options", [{}, {"max_num_batched_tokens": 5}, {"page_count": 5, "max_model_len": 256}]
)
def test_rejected_drafts_with_penalties_limits_and_preemption(tiny_model, options):
    """Three likely tokens produce many n-gram matches, of which many are wrong."""
    sampling = Sampling(logit_bias={7: 14, 8: 12, 9: 11}, frequency_penalty=0.01, seed=3)
    prompts = [[7, 8] * 30, [9] * 5, [7, 8] * 30 + [1]]

    def run(engine):
        first = generate_outputs(engine, prompts, 130, sampling)
        continuation = [prompts[0] + first[0].tokens[:100]]  # from the KV that draft tokens wrote
        return first + generate_outputs(engine, continuation, 50, sampling, stop_token_ids=[9])

    stats = compare_with_plain_decoding(tiny_model, run, **options)
    assert 0 < stats.num_accepted_tokens < stats.num_draft_tokens
    assert stats.num_used_pages == 0


@pytest.fixture(scope="module")
def vocabulary():
    tokenizer = Tokenizer(resolve_model_directory(SMALL_MODEL))
    token_bytes = [
        b"\xff" * (t in tokenizer.special_tokens) + tokenizer.decoder.get_token_bytes(t)
        for t in range(49152)
    ]
    return GrammarVocabulary(token_bytes, [EOS_TOKEN])


@pytest.mark.parametrize("name", GRAMMARS)
def test_grammar_rolls_back_rejected_drafts(tiny_model, vocabulary, name):
    grammar = vocabulary.compile_grammar(serialize_grammar([GRAMMARS[name]]))

    def run(engine):
        options = {"max_tokens": 90, "stop_token_ids": [EOS_TOKEN]}
        return [
            generate_outputs(
                engine,
                [[5]],
                sampling=Sampling(seed=seed),
                grammar_state=grammar.create_state(),
                **options,
            )[0]
            for seed in range(12)
        ]

    stats = compare_with_plain_decoding(tiny_model, run)
    assert name != "no rollback" or stats.num_draft_tokens == 0


def test_forced_text_is_drafted(vocabulary):
    grammar = vocabulary.compile_grammar(serialize_grammar([GRAMMARS["schema"]]))
    prompt = load_reference_tokenizer().encode("The orders, as JSON:\n")
    stats = compare_with_plain_decoding(
        SMALL_MODEL,
        lambda engine: generate_outputs(
            engine,
            [prompt],
            60,
            Sampling(temperature=0),
            grammar_state=grammar.create_state(),
            stop_token_ids=[EOS_TOKEN],
        ),
    )
    assert stats.num_accepted_tokens >= 5


def test_forced_text_allows_any_tokenization(tiny_model, vocabulary):
    text = "the international conference"
    grammar = vocabulary.compile_grammar(serialize_grammar([{"lark_grammar": f'start: "{text}"'}]))
    engine = start_engine(tiny_model)
    outputs = [
        generate_outputs(
            engine,
            [[5]],
            40,
            Sampling(seed=seed),
            grammar_state=grammar.create_state(),
            stop_token_ids=[EOS_TOKEN],
        )[0]
        for seed in range(5)
    ]
    assert {load_reference_tokenizer().decode(output.tokens[:-1]) for output in outputs} == {text}
    assert len({tuple(output.tokens) for output in outputs}) > 1


def test_engine_deletion_frees_busy_matchers(tiny_model):
    token_bytes = _engine.TokenBytes([bytes([token % 256]) for token in range(49152)])
    matchers = weakref.WeakSet()

    class SlowMatcher:
        def __init__(self):
            matchers.add(self)

        def unsafe_compute_mask_ptr(self, pointer, size):
            time.sleep(0.01)
            ctypes.memset(pointer, 0xFF, size)

        def deep_copy(self):
            return SlowMatcher()

        def is_error(self):
            return False

        consume_token = rollback = lambda self, _: True

    engine, grammar = start_engine(tiny_model), _engine.Grammar(token_bytes, SlowMatcher())
    for request_id in range(4):
        engine.submit_request(
            request_id, [5], 1000, Sampling(), grammar_state=grammar.create_state()
        )
    wait_until(lambda engine=engine: engine.get_stats().num_steps > 4)
    assert len(matchers) > 1
    del engine, grammar  # It would deadlock if it held the GIL while it joins the bitmask threads.
    wait_until(lambda: not matchers)
