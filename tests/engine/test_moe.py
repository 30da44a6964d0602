"""Mixture-of-experts families as small random models, compared with transformers in float32."""

import json
import shutil
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support.architectures import (
    MAX_KL,
    TOKENS,
    load_rounded_reference,
    measure_kl_divergence,
    save_random_model,
)
from tests.support.engine import compute_logits, generate_outputs, pack_model, start_engine
from tests.support.invariance import assert_logits_are_batch_invariant
from tests.support.models import (
    SMALL_MODEL,
    compute_mean_kl,
    compute_reference_logits,
    copy_with_config,
    load_reference_model,
    save_random_lora,
)
from tests.support.moe import MOE_DECODERS, compute_typical_kl
from tests.support.quantization import QUANTIZERS, save_checkpoint, save_quantized_model
from tiercel.errors import StartError
from tiercel.models.architectures import read_model_config
from tiercel.models.checkpoint import Checkpoint
from tiercel.models.devices import Device
from tiercel.models.lora_checkpoint import LoraCheckpoint
from tiercel.models.memory_plan import DeviceMemory
from tiercel.models.source import resolve_model_directory
from tiercel.node.loaded_model import LoadedModel
from tiercel.ops import Processor, supported_isas
from tiercel.rpc.nodes import WeightsSpec
from tiercel.settings import Settings

# A name that the family's checkpoints on the Hub have.
PUBLISHED_NAMES = {
    "granitemoe": b"model.layers.1.block_sparse_moe.input_linear.weight",
    "mixtral": b"model.layers.1.block_sparse_moe.experts.3.w2.weight",
    "qwen3_moe": b"model.layers.1.mlp.experts.69.up_proj.weight",
    "glm4_moe": b"model.layers.1.mlp.experts.11.up_proj.weight",
    "gpt_oss": b"model.layers.1.mlp.experts.gate_up_proj_bias",
}


@pytest.fixture(scope="module")
def get_model(tmp_path_factory):
    return cache(
        lambda family: save_random_model(
            tmp_path_factory.mktemp(family), family, MOE_DECODERS[family]
        )
    )


@pytest.mark.parametrize("precision", MAX_KL)
@pytest.mark.parametrize("family", MOE_DECODERS)
def test_matches_reference_across_chunks(get_model, family, precision):
    directory = get_model(family)
    expected = compute_reference_logits(load_rounded_reference(directory, precision), TOKENS)
    engine = start_engine(directory, precision=precision, max_num_batched_tokens=90)
    assert compute_typical_kl(expected, compute_logits(engine, TOKENS)) < MAX_KL[precision]


def test_every_token_matches_reference_if_all_experts_are_selected(get_model, tmp_path):
    directory = copy_with_config(get_model("mixtral"), tmp_path, {"num_experts_per_tok": 4})
    assert measure_kl_divergence(directory) < MAX_KL["bf16"]


@pytest.mark.parametrize("family", MOE_DECODERS)
def test_published_and_stacked_layouts_give_same_logits(get_model, tmp_path, family):
    directory = get_model(family)
    load_reference_model(directory).save_pretrained(tmp_path, save_original_format=False)
    assert PUBLISHED_NAMES[family] in (directory / "model.safetensors").read_bytes()
    assert b'.experts.gate_up_proj"' in (tmp_path / "model.safetensors").read_bytes()
    published, stacked = (compute_logits(start_engine(d), TOKENS) for d in (directory, tmp_path))
    np.testing.assert_array_equal(stacked, published)


@pytest.mark.parametrize(
    ("family", "fault"),
    [
        ("granitemoe", {"num_experts_per_tok": 4}),
        ("granitemoe", {"residual_multiplier": 0.6}),
        ("qwen3_moe", {"norm_topk_prob": True}),
        ("glm4_moe", {"topk_group": 3}),
        ("glm4_moe", {"routed_scaling_factor": 1.3}),
    ],
)
def test_bound_detects_wrong_config(get_model, tmp_path, family, fault):
    expected = compute_reference_logits(load_reference_model(get_model(family)), TOKENS)
    engine = start_engine(copy_with_config(get_model(family), tmp_path, fault), precision="bf16")
    assert compute_typical_kl(expected, compute_logits(engine, TOKENS)) > MAX_KL["bf16"]


@pytest.mark.parametrize("isa", supported_isas())
def test_gpt_oss_sinks_and_clamps_match_reference_on_each_isa(get_model, tmp_path, isa):
    model = load_reference_model(get_model("gpt_oss"))
    experts = model.model.layers[1].mlp.experts
    experts.gate_up_proj_bias.data.normal_(std=10)  # Half of the magnitudes exceed the limit of 7.
    experts.down_proj.data /= 16
    model.save_pretrained(tmp_path)
    engine = start_engine(tmp_path, precision="bf16", device=Processor(1, isa))
    expected = compute_reference_logits(model, TOKENS)
    assert compute_typical_kl(expected, compute_logits(engine, TOKENS)) < MAX_KL["bf16"]


@pytest.mark.parametrize("precision", MAX_KL)
@pytest.mark.parametrize("family", MOE_DECODERS)
def test_logits_are_batch_invariant(get_model, family, precision):
    assert_logits_are_batch_invariant(get_model(family), precision, threads=3)


def test_logits_are_unchanged_by_preemption(get_model):
    directory, prompts = get_model("glm4_moe"), [TOKENS[70:], TOKENS[:150]]
    [expected] = generate_outputs(start_engine(directory), prompts[1:], 70)
    engine = start_engine(directory, page_count=7, max_model_len=256)
    np.testing.assert_array_equal(generate_outputs(engine, prompts, 70)[1].logits, expected.logits)
    assert engine.get_stats().num_preemptions > 0


@pytest.mark.parametrize(
    ("fields", "message_part"),
    [
        ({"num_experts_per_tok": 7}, "experts_per_token"),
        ({"n_group": 5}, "multiple of group_count"),
        ({"n_group": 12}, "group_count"),
        ({"topk_group": 5}, "groups_per_token"),
        ({"n_routed_experts": 2**20}, "expert_count"),
    ],
)
def test_invalid_router_is_rejected(get_model, tmp_path, fields, message_part):
    with pytest.raises(StartError, match=message_part):
        read_model_config(copy_with_config(get_model("glm4_moe"), tmp_path, fields))


@pytest.mark.parametrize(
    ("method", "expert_format"), [("fp8 block", "q8"), ("awq", "q4_unrotated")]
)
def test_quantized_experts_match_reference(tmp_path, method, expert_format):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 64, "num_experts": 4}
    source = save_random_model(tmp_path / "m", "qwen3_moe", sizes | {"num_experts_per_tok": 3})
    quantized, dequantized = save_quantized_model(source, tmp_path, QUANTIZERS[method])
    formats = pack_model(Processor(1), quantized, read_model_config(quantized)).config.formats
    assert formats["layers.1.expert_down_proj.3"] == expert_format
    expected = compute_reference_logits(load_reference_model(dequantized), TOKENS)
    actual = compute_logits(start_engine(quantized), TOKENS)
    assert compute_typical_kl(expected, actual) < MAX_KL["q8"]


def test_gpt_oss_mxfp4_experts_match_reference(tmp_path):
    source = save_random_model(
        tmp_path / "m", "gpt_oss", MOE_DECODERS["gpt_oss"] | {"intermediate_size": 64}
    )
    model, tensors = load_reference_model(source), load_file(source / "model.safetensors")
    for name, weight in model.state_dict().items():
        if weight.dim() == 3:
            expert_count, columns, rows = tensors.pop(name).shape
            blocks = torch.randint(256, (expert_count, rows, columns // 32, 16), dtype=torch.uint8)
            scales = torch.randint(121, 123, blocks.shape[:3], dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            weight.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    engine = start_engine(save_checkpoint(tmp_path / "mxfp4", tensors, config))
    expected = compute_reference_logits(model, TOKENS)
    assert compute_typical_kl(expected, compute_logits(engine, TOKENS)) < MAX_KL["q8"]


def test_other_swiglu_limit_is_rejected(get_model, tmp_path):
    with pytest.raises(StartError, match=r"swiglu_limit 5\.0 is not supported"):
        read_model_config(copy_with_config(get_model("gpt_oss"), tmp_path, {"swiglu_limit": 5.0}))


def test_stacked_experts_are_read_one_at_a_time(tmp_path):
    stacked = np.arange(3 * 4 * 2, dtype=np.float32).reshape(3, 4, 2)
    save_file({"model.layers.0.mlp.experts.gate_up_proj": stacked}, tmp_path / "model.safetensors")
    rows = Checkpoint(tmp_path).get_tensor("layers.0.mlp.experts.2.up_proj.weight", 2, 2)[1:]
    np.testing.assert_array_equal(rows, stacked[2, 3:])
    assert rows.base.size <= stacked[0].size


@pytest.mark.parametrize(
    "module", ["mlp.experts.0.up_proj", "mlp.experts", "mlp.gate", "block_sparse_moe.input_linear"]
)
def test_lora_on_experts_is_rejected(get_model, tmp_path, module):
    (tmp_path / "adapter_config.json").write_text("{}")
    name = f"base_model.model.model.layers.1.{module}.lora_A.weight"
    save_file({name: np.ones((2, 96), np.float32)}, tmp_path / "adapter_model.safetensors")
    with pytest.raises(StartError, match="LoRA on the router or the routed experts"):
        LoraCheckpoint(tmp_path, read_model_config(get_model("qwen3_moe")))


def load_model(directory, tmp_path, **weights):
    """Load a model as a node does."""
    directory = shutil.copytree(directory, tmp_path / "model")
    shutil.copy(resolve_model_directory(SMALL_MODEL) / "tokenizer.json", directory)
    device = Device(Settings(device="cpu", kv_mib=8))
    spec = WeightsSpec(source=str(directory), precision="bf16", **weights)
    return LoadedModel(spec, device, DeviceMemory(2**33))


def test_lora_on_attention_matches_peft(get_model, tmp_path):
    base, targets = get_model("glm4_moe"), ["q_proj", "o_proj"]
    reference = save_random_lora(base, tmp_path / "lora", target_modules=targets)
    model = load_model(base, tmp_path, adapters={"a": str(tmp_path / "lora")})
    [output] = generate_outputs(
        model.engine, [TOKENS], 1, prompt_logprobs=True, adapter=model.adapters["a"]
    )
    expected = compute_reference_logits(reference, TOKENS)
    assert compute_typical_kl(expected, output.logits) < MAX_KL["q8"]
    assert compute_mean_kl(expected, compute_logits(model.engine, TOKENS)) > 10 * MAX_KL["q8"]
