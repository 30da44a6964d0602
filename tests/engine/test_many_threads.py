"""Work that is split by KV segment, head and token block gives the bits of one thread."""

import json
import os

import numpy as np
import pytest

from tests.support.engine import generate_outputs, start_engine
from tests.support.models import save_random_llama
from tests.support.numerics import make_attention_inputs
from tiercel import _engine
from tiercel.models.architectures import read_model_config
from tiercel.models.memory_plan import DeviceMemory, plan_memory
from tiercel.ops import KVCache, Matrix, Processor, supported_isas
from tiercel.settings import Settings

TOKEN_COUNT, PAGES = 1700, list(range(27))[::-1]


def fill_cache(cpu, keys, values):
    cache = KVCache(cpu, pages=len(PAGES), query_heads=6, kv_heads=3, head_size=64)
    cache.write(PAGES, 0, keys[:37], values[:37])
    cache.write(PAGES, 37, keys[37:], values[37:])
    return cache


@pytest.mark.parametrize("isa", supported_isas())
def test_attention_is_independent_of_thread_count(isa):
    queries, keys, values = make_attention_inputs(TOKEN_COUNT, 6, 3, 64)
    expected = fill_cache(Processor(1, isa), keys, values).attend(PAGES, 0, queries)
    for thread_count in (2, 7, 40):
        cache = fill_cache(Processor(thread_count, isa), keys, values)
        # In the ranges that cross a multiple of 512, some queries have an empty last segment.
        for start, end in [(512, 513), (1023, 1024), (1021, 1027), (1500, 1600), (1699, 1700)]:
            actual = cache.attend(PAGES, start, queries[start:end])
            assert np.array_equal(actual, expected[start:end]), (thread_count, start)


@pytest.mark.parametrize("position", [3, 700, 1690])
def test_nan_in_any_segment_reaches_output(position):
    queries, keys, values = make_attention_inputs(TOKEN_COUNT, 6, 3, 64)
    keys[position] = np.nan
    assert np.isnan(fill_cache(Processor(7), keys, values).attend(PAGES, 1699, queries[-1:])).all()


@pytest.mark.parametrize("window", [None, 600])
def test_long_context_logits_are_independent_of_thread_count(tmp_path, window):
    save_random_llama(tmp_path, tokenizer=False, vocab_size=1000, max_position_embeddings=2048)
    config_path = tmp_path / "config.json"
    overrides = {"architectures": ["MistralForCausalLM"], "sliding_window": window}
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | overrides))
    config = read_model_config(tmp_path)
    assert config.layers[0].mixer.sliding_window == (window or 0)
    tokens = np.random.default_rng(0).integers(1000, size=1530).tolist()
    prompts = [tokens, tokens[:1100] + tokens[:9], tokens[900:920]]

    def compute_logits(**engine_options):
        engine = start_engine(tmp_path, max_model_len=2048, **engine_options)
        return [output.logits for output in generate_outputs(engine, prompts, 12)]

    expected = compute_logits(threads=1)
    assert np.array_equal(compute_logits(threads=16, max_num_batched_tokens=512), expected)
    assert np.array_equal(compute_logits(threads=5, max_num_batched_tokens=100), expected)


def test_matmul_is_independent_of_thread_count_and_numa_nodes():
    random = np.random.default_rng(0)
    weights, x = random.normal(size=(900, 1300)), random.normal(size=(200, 1300))
    expected = Matrix(Processor(1), weights)(x)
    cpus = sorted(os.sched_getaffinity(0))
    nodes = [_engine.NumaNode(0, cpus, 10), _engine.NumaNode(900, cpus[-1:], 14)]
    matrix = Matrix(Processor(24, numa_nodes=nodes), weights)
    for token_count in (1, 7, 16, 97, 200):
        assert np.array_equal(matrix(x[:token_count]), expected[:token_count])


@pytest.mark.parametrize(("threads", "expected"), [(2, 256), (16, 512), (128, 1024)])
def test_default_step_grows_with_thread_count(tiny_model, threads, expected):
    config, memory = read_model_config(tiny_model), DeviceMemory(2**35, False)
    assert plan_memory(config, Settings(threads=threads), memory).settings.step_tokens == expected
