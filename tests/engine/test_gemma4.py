"""Each form of Gemma 4 as a small random model, compared with transformers in float32."""

import json
from functools import cache

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.architectures import MAX_KL, TOKENS, load_rounded_reference
from tests.support.engine import compute_logits, generate_outputs, pack_model, start_engine
from tests.support.gemma4 import (
    GEMMA4_FORMS,
    get_max_kl,
    measure_kl,
    randomize_gemma4,
    save_random_gemma4,
)
from tests.support.models import (
    copy_with_config,
    load_reference_model,
    save_random_lora,
)
from tests.support.quantization import QUANTIZERS, save_checkpoint, save_quantized_model
from tiercel import _engine
from tiercel.errors import StartError
from tiercel.models.architectures import read_model_config
from tiercel.models.lora_checkpoint import LoraCheckpoint
from tiercel.models.memory_plan import DeviceMemory, plan_memory
from tiercel.ops import Processor, Sampling, supported_isas
from tiercel.settings import Settings


@pytest.fixture(scope="module")
def get_model(tmp_path_factory):
    return cache(lambda form: save_random_gemma4(tmp_path_factory.mktemp(form), form))


@pytest.mark.parametrize("precision", MAX_KL)
@pytest.mark.parametrize("form", GEMMA4_FORMS)
def test_matches_reference_past_window_and_across_chunks(get_model, form, precision):
    reference = load_rounded_reference(get_model(form), precision)
    engine = start_engine(get_model(form), precision=precision, max_num_batched_tokens=90)
    kl = measure_kl(reference, compute_logits(engine, TOKENS))
    assert kl < get_max_kl(reference, precision)


@pytest.mark.parametrize("isa", supported_isas())
def test_value_norm_and_softcap_match_reference_on_each_isa(get_model, isa):
    reference = load_reference_model(get_model("unified"))
    engine = start_engine(get_model("unified"), precision="bf16", device=Processor(1, isa))
    assert measure_kl(reference, compute_logits(engine, TOKENS)) < get_max_kl(reference, "bf16")


@pytest.mark.parametrize(
    ("form", "fault"),
    [
        ("e", {"sliding_window": 60}),
        ("e", {"rms_norm_eps": 0.025}),
        ("dense", {"final_logit_softcapping": 4.0}),
        ("dense", {"rope_parameters": {"full_attention": {"rope_theta": 900.0}}}),
        ("moe", {"top_k_experts": 4}),
    ],
)
def test_bound_detects_wrong_config(get_model, tmp_path, form, fault):
    reference = load_reference_model(get_model(form))
    engine = start_engine(copy_with_config(get_model(form), tmp_path, fault), precision="bf16")
    assert measure_kl(reference, compute_logits(engine, TOKENS)) > get_max_kl(reference, "bf16")


@pytest.mark.parametrize(("form", "family"), [("e", "Gemma4"), ("unified", "Gemma4Unified")])
def test_multimodal_checkpoint_serves_text(get_model, tmp_path, form, family):
    """transformers saves per_layer_config here, instead of global_head_dim."""
    text_config = transformers.AutoConfig.from_pretrained(get_model(form))
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision_config = sizes if form == "e" else {"mm_embed_dim": 16, "output_proj_dims": 16}
    config = getattr(transformers, f"{family}Config")(
        text_config=text_config, vision_config=vision_config
    )
    model = randomize_gemma4(getattr(transformers, f"{family}ForConditionalGeneration")(config))
    model.eval().save_pretrained(tmp_path)
    assert "per_layer_config" in (tmp_path / "config.json").read_text()
    assert "model.language_model.norm.weight" in load_file(tmp_path / "model.safetensors")
    logits = compute_logits(start_engine(tmp_path, precision="bf16"), TOKENS)
    assert measure_kl(model, logits) < get_max_kl(model, "bf16")


@pytest.mark.parametrize("precision", ["q8", "q4"])
@pytest.mark.parametrize("form", GEMMA4_FORMS)
def test_logits_are_batch_invariant(get_model, form, precision):
    def start(**options):
        return start_engine(get_model(form), precision=precision, **options)

    # The repetition gives the n-gram proposer drafts, and the bias makes it accept them.
    prompt, sampling = TOKENS[:150] + [7] * 30, Sampling(seed=1, logit_bias={7: 9.0})
    [expected] = generate_outputs(start(threads=1, speculation=False), [prompt], 20, sampling)
    engine = start(max_num_batched_tokens=23)
    batched = generate_outputs(engine, [TOKENS[9:], TOKENS[5:9], prompt], 20, sampling)[-1]
    [cached] = generate_outputs(engine, [prompt], 20, sampling)
    assert cached.cached_token_count > 0
    assert engine.get_stats().num_accepted_tokens > 0
    np.testing.assert_array_equal(batched.logits, expected.logits)
    np.testing.assert_array_equal(cached.logits, expected.logits)


@pytest.mark.parametrize("form", GEMMA4_FORMS)
def test_logits_are_unchanged_by_preemption(get_model, form):
    directory, prompts = get_model(form), [TOKENS[:50], TOKENS[50:100], TOKENS[100:150]]
    expected = generate_outputs(start_engine(directory, threads=1), prompts, 100)
    layout = _engine.KvCacheLayout(read_model_config(directory))
    options = {"max_model_len": 192, "max_num_batched_tokens": 64, "threads": 1}
    engine = start_engine(directory, page_count=layout.count_required_pages(192, 64), **options)
    actual = generate_outputs(engine, prompts, 100)
    assert engine.get_stats().num_preemptions > 0
    np.testing.assert_array_equal([o.logits for o in actual], [o.logits for o in expected])


def test_skipping_shared_layers_in_prefill_keeps_logits(get_model):
    """With prompt_logprobs, every row runs every layer."""
    expected = compute_logits(start_engine(get_model("e")), TOKENS)[-1]
    [output] = generate_outputs(
        start_engine(get_model("e"), max_num_batched_tokens=64), [TOKENS], 1
    )
    np.testing.assert_array_equal(output.logits[0], expected)


def test_shared_layers_take_no_cache(get_model, tmp_path):
    def count_cache_bytes(directory):
        layout = _engine.KvCacheLayout(read_model_config(directory))
        return layout.count_required_pages(512, 64) * layout.get_page_bytes(on_gpu=False)

    layer_types = GEMMA4_FORMS["e"]["layer_types"][:3]
    fields = {"num_hidden_layers": 3, "layer_types": layer_types, "num_kv_shared_layers": 0}
    truncated = copy_with_config(get_model("e"), tmp_path, fields)
    assert count_cache_bytes(get_model("e")) == count_cache_bytes(truncated)


def test_memory_plan_omits_per_layer_embeddings_only_on_cpu(tmp_path):
    sizes = {"hidden_size": 1536, "intermediate_size": 6144, "num_hidden_layers": 35}
    config = {"architectures": ["Gemma4ForConditionalGeneration"], "text_config": sizes}
    (tmp_path / "config.json").write_text(json.dumps(config))
    config, settings = read_model_config(tmp_path), Settings(context=2048, kv_mib=512)
    assert config.formats["per_layer_embeddings"] == "q8"
    cpu_bytes, gpu_bytes = (
        plan_memory(
            config, settings.apply_device_defaults(on_gpu, False), DeviceMemory(2**35, on_gpu)
        ).total_bytes
        for on_gpu in (False, True)
    )
    assert gpu_bytes - cpu_bytes > 262144 * 35 * 256


@pytest.mark.parametrize(
    ("form", "method", "matrix", "expected_format"),
    [
        ("e", "w4a16 asymmetric", "layers.3.qkv_proj", "q4_unrotated"),
        ("dense", "compressed fp8 channel", "layers.1.qkv_proj", "q8"),
        ("moe", "w4a16 asymmetric", "layers.1.expert_down_proj.3", "q4_unrotated"),
        ("moe", "nvfp4", "layers.1.expert_down_proj.3", None),
    ],
)
def test_quantized_checkpoint_matches_reference(
    get_model, tmp_path, form, method, matrix, expected_format
):
    source, reference = get_model(form), load_reference_model(get_model(form))
    # Quantizers save each expert as a module. llm-compressor has also prefixed them with `moe.`.
    parts = {name: tensor for name, tensor in reference.state_dict().items() if tensor.dim() < 3}
    prefix = "moe.experts" if method == "nvfp4" else "experts"
    for index, layer in enumerate(reference.model.layers if form == "moe" else []):
        stacks = (*layer.experts.gate_up_proj.data.chunk(2, dim=1), layer.experts.down_proj.data)
        for part, stack in zip(("gate", "up", "down"), stacks, strict=True):
            for expert, weight in enumerate(stack):
                parts[f"model.layers.{index}.{prefix}.{expert}.{part}_proj.weight"] = weight
    del parts["lm_head.weight"]
    config = json.loads((source / "config.json").read_text())
    split = save_checkpoint(tmp_path / "split", {k: v.clone() for k, v in parts.items()}, config)
    quantized, dequantized = save_quantized_model(
        split, tmp_path, QUANTIZERS[method], "_proj|_projection|_gate"
    )
    for name, weight in load_file(dequantized / "model.safetensors").items():
        parts[name].copy_(weight)  # Each part is a view of the reference's weights.
    formats = pack_model(Processor(1), quantized, read_model_config(quantized)).config.formats
    assert expected_format in (formats[matrix], None)
    logits = compute_logits(start_engine(quantized), TOKENS)
    assert measure_kl(reference, logits) < get_max_kl(reference, "q8")


@pytest.mark.parametrize(
    ("form", "targets"), [("e", "all-linear"), ("moe", r".*(self_attn|mlp)\..*_proj")]
)
def test_lora_matches_peft_beside_base_model(get_model, tmp_path, form, targets):
    reference = save_random_lora(get_model(form), tmp_path, target_modules=targets)
    engine, adapter = start_engine(get_model(form), precision="bf16"), _engine.LoraAdapter()
    for weights in LoraCheckpoint(
        tmp_path, read_model_config(get_model(form))
    ).iter_fused_weights():
        engine.add_lora_weights(adapter, *weights)
    base, adapted = generate_outputs(
        engine, [TOKENS] * 2, 1, None, [{}, {"adapter": adapter}], prompt_logprobs=True
    )
    assert measure_kl(reference, adapted.logits) < get_max_kl(reference, "q8")
    assert measure_kl(reference, base.logits) > 10 * get_max_kl(reference, "q8")


def test_lora_on_keys_of_shared_layer_is_ignored(get_model, tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    factors = {
        f"base_model.model.model.layers.{index}.self_attn.k_proj.lora_{factor}.weight": torch.ones(
            shape
        )
        for index in (1, 3)
        for factor, shape in (("A", (2, 96)), ("B", (96, 2)))
    }
    save_file(factors, tmp_path / "adapter_model.safetensors")
    lora = LoraCheckpoint(tmp_path, read_model_config(get_model("e")))
    assert [name for name, _, _ in lora.iter_fused_weights()] == ["layers.1.qkv_proj"]


@pytest.mark.parametrize("module", ["router.proj", "experts"])
def test_lora_on_experts_is_rejected(get_model, tmp_path, module):
    (tmp_path / "adapter_config.json").write_text("{}")
    name = f"base_model.model.model.layers.1.{module}.lora_A.weight"
    save_file({name: torch.ones(2, 96)}, tmp_path / "adapter_model.safetensors")
    with pytest.raises(StartError, match="LoRA on the router or the routed experts"):
        LoraCheckpoint(tmp_path, read_model_config(get_model("moe")))


@pytest.mark.parametrize(
    ("fields", "message_part"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention 'all'"),
        ({"hidden_activation": "silu"}, "hidden_activation 'silu'"),
        ({"vocab_size_per_layer_input": 1000}, "vocab_size_per_layer_input 1000"),
        ({"hidden_size_per_layer_input": 2**24}, "per_layer_input_size"),
        ({"num_kv_shared_layers": 3}, "num_kv_shared_layers 3"),
        ({"num_kv_shared_layers": 9}, "num_kv_shared_layers 9"),
        ({"enable_moe_block": True}, "enable_moe_block requires num_experts"),
        ({"per_layer_config": {"2": {"sliding_window": 9}}}, "sliding_window"),
        ({"per_layer_config": {"2": {"head_dim": 64}}}, "layer 4 reads the keys and values"),
        ({"rope_parameters": {"full_attention": {"rope_type": "dynamic"}}}, "rope_type"),
        ({"rope_parameters": {"full_attention": {"partial_rotary_factor": 0.5}}}, "partial_rotary"),
    ],
)
def test_unsupported_field_is_rejected_by_name(get_model, tmp_path, fields, message_part):
    config = json.loads((get_model("e") / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | fields))
    with pytest.raises(StartError, match=message_part):
        read_model_config(tmp_path)
