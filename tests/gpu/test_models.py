"""Compares whole models on the GPU with transformers and with the CPU backend."""

import ctypes
import os

import numpy as np
import pytest
import torch

from tests.support.architectures import (
    DECODERS,
    MAX_KL,
    TOKENS,
    measure_kl_divergence,
    save_random_model,
)
from tests.support.engine import (
    compute_logits,
    compute_pooled_outputs,
    generate_outputs,
    start_engine,
)
from tests.support.gpu import requires_emulator
from tests.support.models import (
    SMALL_MODEL,
    compute_mean_kl,
    compute_reference_logits,
    load_reference_model,
    load_reference_tokenizer,
)
from tests.support.numerics import compute_relative_error
from tiercel import _engine
from tiercel._engine import FinishReason, Pooling
from tiercel.errors import StartError
from tiercel.models.architectures import read_model_config
from tiercel.models.tensor_table import list_layer_matrices
from tiercel.ops import Sampling

GREEDY = Sampling(temperature=0)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("llama"), "llama", {"hidden_size": 128})


def assert_matches_transformers(model_directory, prompt, output, precision="bf16"):
    expected = compute_reference_logits(
        load_reference_model(model_directory), prompt + output.tokens[:-1]
    )
    assert compute_mean_kl(expected[len(prompt) - 1 :], output.logits) < MAX_KL[precision]


def test_fixed_width_rotation_applies_norm_and_reads_bf16(gpu, tmp_path):
    fields = {"hidden_size": 1024, "intermediate_size": 1536, "num_hidden_layers": 1}
    save_random_model(tmp_path, "llama", fields | {"head_dim": 32})
    [output] = generate_outputs(start_engine(tmp_path, device=gpu), [TOKENS[:12]], 3)
    assert_matches_transformers(tmp_path, TOKENS[:12], output, "q8")


@pytest.mark.parametrize("name", DECODERS)
def test_decoder_matches_transformers_in_prefill_and_decode(gpu, tmp_path, name):
    save_random_model(tmp_path, *DECODERS[name])
    assert measure_kl_divergence(tmp_path, device=gpu) < MAX_KL["bf16"]
    assert measure_kl_divergence(tmp_path, "q8", device=gpu) < MAX_KL["q8"]
    prompts = [TOKENS[:125], TOKENS[9:14], TOKENS[:100] + TOKENS[:5]]
    engine = start_engine(tmp_path, precision="bf16", device=gpu, max_num_batched_tokens=90)
    for prompt, output in zip(prompts, generate_outputs(engine, prompts, 5), strict=True):
        assert_matches_transformers(tmp_path, prompt, output)


@pytest.mark.parametrize("precision", ["q8", "q4"])
def test_quantized_model_matches_cpu(gpu, tmp_path, precision):
    """The GPU's attention is more precise than the CPU's, so the q8 bound applies to both formats.

    The model has tied embeddings, so q4 also covers lookups in a packed table.
    """
    save_random_model(tmp_path, *DECODERS["llama, odd sizes"])
    expected, chunked, unchunked = (
        compute_logits(start_engine(tmp_path, precision=precision, **options), TOKENS[:90])
        for options in ({}, {"device": gpu, "max_num_batched_tokens": 27}, {"device": gpu})
    )
    assert (
        max(compute_mean_kl(expected, chunked), compute_mean_kl(expected, unchunked)) < MAX_KL["q8"]
    )


def test_bf16_runs_without_cublas(gpu, llama):
    assert (
        measure_kl_divergence(llama, device=_engine.Gpu(gpu.cpu, gpu.index, "", 16))
        < MAX_KL["bf16"]
    )


@pytest.mark.parametrize("pooling", [Pooling.MEAN, Pooling.FIRST])
def test_encoder_matches_cpu(gpu, tmp_path, pooling):
    save_random_model(tmp_path, "bert", {}, auto_class_suffix="", dtype=torch.float32)
    texts = [TOKENS[:3], TOKENS[:130], TOKENS[5:25]]
    vectors = [
        compute_pooled_outputs(
            start_engine(tmp_path, precision="bf16", device=device),
            texts,
            pooling,
            second_segment_start=9,
        )
        for device in (gpu, None)
    ]
    # The GPU rounds matmul inputs to bf16.
    assert compute_relative_error(*map(np.array, vectors)) < 0.01


@pytest.mark.parametrize("precision", ["bf16", "q8"])
def test_lora_adapters_match_cpu(gpu, llama, precision):
    def compute_lora_logits(device):
        engine = start_engine(llama, precision=precision, device=device)
        random = np.random.default_rng(0)
        adapter = _engine.LoraAdapter()
        for matrix in list_layer_matrices(read_model_config(llama))[:4]:
            lora_a = random.normal(0, 0.1, (70, matrix.columns))
            lora_b = random.normal(0, 0.1, (matrix.rows, 70))
            engine.add_lora_weights(adapter, matrix.name, lora_a, lora_b)
        options = [{"adapter": adapter}, {}, {"adapter": adapter}]
        prompts = [TOKENS[:40], TOKENS[:40], TOKENS[50:53]]
        outputs = generate_outputs(
            engine, prompts, 1, per_prompt_options=options, prompt_logprobs=True
        )
        outputs += generate_outputs(engine, [TOKENS[:1]], 1, adapter=adapter)
        return [output.logits for output in outputs]

    actual, expected = compute_lora_logits(gpu), compute_lora_logits(None)
    assert max(map(compute_mean_kl, expected, actual)) < 2 * MAX_KL["q8"]
    assert compute_mean_kl(actual[0], actual[1]) > 0.1


def test_async_steps_resolve_pending_tokens_and_honor_stop_tokens(gpu, llama):
    engine = start_engine(llama, device=gpu, speculation=False)
    # The penalty must count the pending token of the step that is in flight.
    sampling = Sampling(temperature=0, frequency_penalty=50)
    prompts = [TOKENS[:60], TOKENS[70:75], TOKENS[80:83]]
    unstopped = generate_outputs(engine, prompts, 12, sampling)
    assert all(len(set(output.tokens)) == 12 for output in unstopped)
    stopped = generate_outputs(
        engine, prompts, 12, sampling, stop_token_ids=[unstopped[0].tokens[6]]
    )
    assert (stopped[0].tokens, stopped[0].finish_reason) == (
        unstopped[0].tokens[:7],
        FinishReason.STOP,
    )
    for prompt, output in zip(prompts * 2, unstopped + stopped, strict=True):
        assert_matches_transformers(llama, prompt, output, "q8")
    stats = engine.get_stats()
    assert stats.num_overlapped_steps >= 14
    assert stats.num_used_pages == 0


def test_draft_tokens_are_verified(gpu, llama):
    engine = start_engine(llama, precision="bf16", device=gpu)
    sampling = Sampling(temperature=0, logit_bias={5: 100})
    [output] = generate_outputs(engine, [TOKENS[:9]], 40, sampling)
    assert_matches_transformers(llama, TOKENS[:9], output)
    assert engine.get_stats().num_accepted_tokens > 10


@pytest.mark.parametrize("precision", ["bf16", "q8"])
def test_non_finite_kv_does_not_affect_next_sequence(gpu, tmp_path, precision):
    model = load_reference_model(save_random_model(tmp_path, "llama", {}))
    model.model.embed_tokens.weight.data[7] = np.inf
    model.save_pretrained(tmp_path)
    engine = start_engine(tmp_path, precision=precision, device=gpu, page_count=2, max_model_len=64)
    assert generate_outputs(engine, [[7] * 30], 2)[0].finish_reason is FinishReason.FAILED
    assert_matches_transformers(
        tmp_path, TOKENS[:3], *generate_outputs(engine, [TOKENS[:3]], 3), precision
    )


@requires_emulator
def test_decode_step_is_one_graph_launch(gpu, llama):
    runtime = ctypes.CDLL("libemulator_runtime.so")
    engine = start_engine(llama, device=gpu, speculation=False)

    def count_launches(step_count):
        graphs_before = runtime.emulator_get_graph_launch_count()
        kernels_before = runtime.emulator_get_kernel_launch_count()
        [output] = generate_outputs(engine, [TOKENS[:1]], step_count, GREEDY, return_logits=False)
        assert len(output.tokens) == step_count
        return {
            "graphs": runtime.emulator_get_graph_launch_count() - graphs_before,
            "kernels": runtime.emulator_get_kernel_launch_count() - kernels_before,
        }

    count_launches(3)  # captures the graph
    assert count_launches(66) == {"graphs": 66, "kernels": 0}


def test_pretrained_model_matches_transformers_greedy_tokens(gpu):
    try:
        prompt = load_reference_tokenizer().encode("The capital of France is")
    except StartError:
        if "HF_HUB_OFFLINE" not in os.environ:
            raise
        pytest.skip(f"{SMALL_MODEL} is not in the Hugging Face cache")
    [output] = generate_outputs(start_engine(SMALL_MODEL, device=gpu), [prompt], 3, GREEDY)
    model = load_reference_model(SMALL_MODEL)
    expected = compute_reference_logits(model, prompt + output.tokens[:-1])[-3:]
    assert output.tokens == expected.argmax(axis=-1).tolist()
