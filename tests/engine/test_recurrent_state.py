"""A hybrid model's logits do not depend on its batch, chunks, snapshots, preemption or drafts."""

import ctypes
import time
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.architectures import BASE_CONFIG
from tests.support.engine import compute_pooled_outputs, generate_outputs, start_engine
from tests.support.hybrid import save_hybrid_model
from tiercel import _engine
from tiercel.errors import StartError
from tiercel.models.architectures import read_model_config
from tiercel.models.memory_plan import DeviceMemory, plan_memory
from tiercel.ops import Sampling
from tiercel.settings import MIB, Settings

OUTPUT_LENGTH = 70
# Steps this small do not calibrate the cost model, so the drafts do not depend on timing.
DRAFT_STEP_TOKENS = 12
TOKENS = np.random.default_rng(0).integers(2, 1000, 500).tolist()
PROMPT = TOKENS[:150]
BRANCHING_PROMPT = PROMPT[:100] + TOKENS[300:340]
# One token is far more likely than the other, so n-gram drafts are frequent and mostly correct.
SAMPLING = Sampling(logit_bias={7: 34, 8: 30}, temperature=2, seed=3)


def generate(engine, prompts, max_tokens=OUTPUT_LENGTH, **options):
    return generate_outputs(engine, prompts, max_tokens, SAMPLING, **options)


@pytest.fixture(scope="module", params=["qwen3_5", "lfm2"])
def model(request, tmp_path_factory):
    """A random model, and its output for PROMPT when it runs alone and without drafts."""
    directory = save_hybrid_model(tmp_path_factory.mktemp(request.param), request.param)
    start = partial(start_engine, directory, threads=1)
    [expected] = generate(start(speculation=False), [PROMPT])
    return SimpleNamespace(directory=directory, start=start, expected=expected)


def assert_identical(output, expected, skipped_count=0):
    assert output.tokens == expected.tokens[skipped_count:]
    np.testing.assert_array_equal(
        output.logits[-len(output.tokens) :], expected.logits[skipped_count:]
    )


@pytest.mark.parametrize(("chunk_tokens", "threads"), [(1, 1), (7, 1), (64, 2)])
def test_logits_identical_across_chunk_sizes(model, chunk_tokens, threads):
    engine = model.start(max_num_batched_tokens=chunk_tokens, threads=threads)
    assert_identical(*generate(engine, [PROMPT]), model.expected)


def test_logits_identical_with_accepted_and_rejected_drafts(model):
    engine = model.start(max_num_batched_tokens=DRAFT_STEP_TOKENS)
    assert_identical(*generate(engine, [PROMPT]), model.expected)
    stats = engine.get_stats()
    assert 0 < stats.num_accepted_tokens < stats.num_draft_tokens


@pytest.mark.parametrize("slot_count", [1, 2, 16])
def test_logits_identical_in_batch(model, slot_count):
    prompts = [TOKENS[200:230], BRANCHING_PROMPT, TOKENS[370:], PROMPT, PROMPT]
    *_, first, second = generate(model.start(state_slot_count=slot_count), prompts)
    assert_identical(first, model.expected)
    assert_identical(second, model.expected)
    assert slot_count < 16 or second.cached_token_count == len(PROMPT) - 1


def test_logits_identical_after_snapshot_hit(model):
    engine = model.start()
    generate(engine, [BRANCHING_PROMPT], 1, snapshot_hints=[-1, 90, 10**6])
    for options, expected_hit in [
        ({}, 90),
        ({}, 149),
        ({"prompt_logprobs": True}, 0),
        ({"tenant": 1}, 0),
    ]:
        [output] = generate(engine, [PROMPT], **options)
        assert_identical(output, model.expected)
        assert output.cached_token_count == expected_hit


@pytest.mark.parametrize("reply_length", range(40, 46))
def test_logits_identical_after_resuming_from_a_reply(model, reply_length):
    """The lengths end after steps with and without accepted drafts."""
    engine = model.start(max_num_batched_tokens=DRAFT_STEP_TOKENS)
    [reply] = generate(engine, [PROMPT], reply_length)
    [output] = generate(engine, [PROMPT + reply.tokens], OUTPUT_LENGTH - reply_length)
    assert output.cached_token_count == len(PROMPT) + reply_length - 1
    assert_identical(output, model.expected, reply_length)


@pytest.mark.parametrize("slot_count", [2, 16])
def test_logits_identical_after_preemption(model, slot_count):
    engine = model.start(
        page_count=7, max_model_len=256, state_slot_count=slot_count, speculation=False
    )
    assert_identical(generate(engine, [TOKENS[370:], PROMPT])[1], model.expected)
    assert engine.get_stats().num_preemptions > 0


class SlowMatcher:
    """Allows every token, after a delay that makes its bitmask late."""

    def unsafe_compute_mask_ptr(self, pointer, size):
        time.sleep(0.005)
        ctypes.memset(pointer, 0xFF, size)

    def deep_copy(self):
        return SlowMatcher()

    def is_error(self):
        return False

    consume_token = rollback = lambda self, _: True


def test_logits_identical_after_late_bitmasks(model):
    token_bytes = [bytes([token % 256]) for token in range(BASE_CONFIG["vocab_size"])]
    grammar = _engine.Grammar(_engine.TokenBytes(token_bytes), SlowMatcher())
    engine = model.start(speculation=False)
    [output] = generate(
        engine, [PROMPT], grammar_state=grammar.create_state(), prompt_logprobs=True
    )
    assert_identical(output, model.expected)
    assert engine.get_stats().num_batched_tokens > len(PROMPT) + OUTPUT_LENGTH


@pytest.mark.parametrize("pooling", [_engine.Pooling.MEAN, _engine.Pooling.LAST])
def test_pooled_output_identical_across_chunks_and_hits(model, pooling):
    [expected] = compute_pooled_outputs(model.start(), [PROMPT], pooling)
    engine = model.start(max_num_batched_tokens=7)
    for vector in compute_pooled_outputs(engine, [PROMPT, PROMPT], pooling):
        np.testing.assert_array_equal(vector, expected)


@pytest.mark.parametrize("slot_count", [0, -1])
def test_engine_rejects_missing_slots(model, slot_count):
    with pytest.raises(ValueError, match=f"state_slot_count .* got {slot_count}"):
        model.start(state_slot_count=slot_count)


def test_memory_plan_counts_state_slots(tmp_path):
    directory = save_hybrid_model(tmp_path, "qwen3_5", linear_key_head_dim=512)
    config = read_model_config(directory, "q8")
    slot_bytes = _engine.KvCacheLayout(config).get_state_slot_bytes()

    def plan(available_mib, **fields):
        settings = Settings(**fields).apply_device_defaults(gpu=False)
        return plan_memory(config, settings, DeviceMemory(available_mib * MIB))

    assert plan(10**5, max_running=20).state_slot_count == 80
    small_plan = plan(400)
    assert 4 < small_plan.state_slot_count < 80
    assert small_plan.state_slot_count * slot_bytes < small_plan.total_bytes < (400 - 256) * MIB
    assert plan(10**4, max_running=20, kv_mib=8000).state_slot_count == 80
    assert plan(10**5, state_mib=30).state_slot_count == 30 * MIB // slot_bytes
    with pytest.raises(StartError, match="--state-mib 1 cannot hold"):
        plan(10**5, state_mib=1)
    with pytest.raises(StartError, match=r"not enough memory.* of recurrent state"):
        plan(400, state_mib=400)
