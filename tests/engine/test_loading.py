"""The packed weight cache, Hub IDs and the memory plan."""

import json
import os
import shutil

import pytest
import transformers

from bench.random_models import make_config
from tests.support.architectures import save_random_model
from tests.support.engine import generate_outputs, start_engine
from tests.support.models import SMALL_MODEL, save_random_llama
from tests.support.server import run_cli
from tiercel import _engine
from tiercel.errors import StartError
from tiercel.models.architectures import read_model_config
from tiercel.models.cache import load_packed_model
from tiercel.models.load_context import LoadContext
from tiercel.models.memory_plan import DeviceMemory, MemoryInUseError, plan_memory
from tiercel.models.pooler import drop_missing_lm_head
from tiercel.models.source import resolve_model_directory
from tiercel.ops import Processor
from tiercel.process import resources
from tiercel.settings import MIB, Settings


def load_model(directory, cache_directory):
    return load_packed_model(
        Processor(1), "m", directory, read_model_config(directory), cache_directory
    )


def test_cache_is_keyed_by_content(tmp_path):
    cache_directory, directory = (
        tmp_path / "cache",
        save_random_llama(tmp_path / "a", vocab_size=100),
    )
    key = load_model(directory, cache_directory).key
    [file] = cache_directory.glob("*.packed")
    modified_time = file.stat().st_mtime_ns
    assert load_model(shutil.copytree(directory, tmp_path / "b"), cache_directory).key == key
    assert file.stat().st_mtime_ns == modified_time

    save_random_llama(directory, vocab_size=100, edit=lambda model: model.model.norm.weight.add_(1))
    assert load_model(directory, cache_directory).key != key


@pytest.mark.parametrize("kept_fraction", [0, 0.5, 0.999])
def test_truncated_packed_file_is_rebuilt(tiny_model, tmp_path, kept_fraction):
    load_model(tiny_model, tmp_path)
    [file] = tmp_path.glob("*.packed")
    original = file.read_bytes()
    os.truncate(file, int(len(original) * kept_fraction))
    load_model(tiny_model, tmp_path)
    assert file.read_bytes() == original


def test_corrupt_packed_file_is_rebuilt(tiny_model, tmp_path):
    load_model(tiny_model, tmp_path)
    [file] = tmp_path.glob("*.packed")
    original = file.read_bytes()
    file.write_bytes(original[:5000] + b"\xff" * 6 + original[5006:])
    load_model(tiny_model, tmp_path)
    assert file.read_bytes() == original


def test_cache_command_lists_and_prunes_entries(tiny_model, tmp_path):
    load_model(tiny_model, tmp_path)
    (tmp_path / "older.packed").write_bytes(b"from another release")
    env = os.environ | {"TIERCEL_CACHE": str(tmp_path)}
    assert len(run_cli(env, "cache").splitlines()) == 3
    run_cli(env, "cache", "prune")
    assert json.loads(run_cli(env, "cache", "list", "--json")).items() >= {
        ("source", "m"),
        ("precision", "q8"),
    }
    run_cli(env, "cache", "prune", "--all")
    assert not [*tmp_path.glob("*.packed"), *tmp_path.glob("links/*")]


def test_hub_id_follows_updates_to_hub_cache(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--org--m"
    (repository / "refs").mkdir(parents=True)
    for commit in ("a" * 40, "b" * 40):
        snapshot = shutil.copytree(tiny_model, repository / "snapshots" / commit)
        (repository / "refs/main").write_text(commit)
        assert resolve_model_directory("org/m") == snapshot
        with monkeypatch.context() as patch:
            patch.setattr("huggingface_hub.snapshot_download", None)  # The result is cached.
            assert resolve_model_directory("org/m") == snapshot


def test_max_model_len_shrinks_to_fit_memory():
    config = read_model_config(resolve_model_directory(SMALL_MODEL))
    assert plan_memory(config, Settings(), DeviceMemory(8192 * MIB)).max_model_len == 8192
    assert 2048 <= plan_memory(config, Settings(), DeviceMemory(480 * MIB)).max_model_len < 8192


def test_q4_keeps_sensitive_matrices_in_q8():
    formats = read_model_config(resolve_model_directory(SMALL_MODEL), "q4").formats
    q8_names = {name for name, format_name in formats.items() if format_name == "q8"}
    assert q8_names == {"layers.0.down_proj", "layers.29.down_proj", "lm_head"}


def test_out_of_memory_error_names_precision_that_fits():
    config = read_model_config(resolve_model_directory(SMALL_MODEL))
    with pytest.raises(
        StartError, match=r"not enough memory.*480 MiB is available; --precision q4 would fit"
    ):
        plan_memory(config, Settings(context=8192), DeviceMemory(480 * MIB))
    with pytest.raises(StartError, match="no precision would fit"):
        plan_memory(config, Settings(), DeviceMemory(300 * MIB))


def test_gpu_plan_reserves_no_memory_for_second_model(tmp_path):
    make_config("Llama-3.1-8B").save_pretrained(tmp_path)
    config, settings = read_model_config(tmp_path), Settings().apply_device_defaults(True)
    plan = plan_memory(config, settings, DeviceMemory(24576 * MIB, on_gpu=True))
    remaining_bytes = 24576 * MIB - plan.total_bytes
    assert 1024 * MIB < remaining_bytes < 4096 * MIB  # The weights are 8 GiB.
    with pytest.raises(StartError, match="a smaller --kv-mib"):
        plan_memory(config, settings, DeviceMemory(remaining_bytes, True, loaded_model_count=1))


def test_load_reports_each_stage_with_its_progress(tiny_model, tmp_path):
    reports = []

    class RecordingContext(LoadContext):
        def __setattr__(self, name, value):
            if name == "progress":
                reports.append(value)

    with RecordingContext().activate():
        load_packed_model(Processor(1), "m", tiny_model, read_model_config(tiny_model), tmp_path)
    stages = list(dict.fromkeys(stage for stage, _ in reports))
    assert stages == ["queued", "packing", "reading", "starting"]
    fractions = [fraction for stage, fraction in reports if stage == "packing"]
    assert fractions == sorted(fractions)
    assert fractions[0] == 0 < 0.9 < fractions[-1] < 1


@pytest.mark.parametrize("on_gpu", [False, True])
def test_on_demand_plan_leaves_memory_and_ignores_evictable_models(tmp_path, on_gpu):
    def plan_with(evictable_bytes):
        memory = DeviceMemory(available_bytes, on_gpu, evictable_bytes=evictable_bytes)
        return plan_memory(read_model_config(tmp_path), Settings(on_demand=True), memory)

    make_config("Llama-3.1-8B").save_pretrained(tmp_path)
    available_bytes = 40 * 1024 * MIB
    plan = plan_with(0)
    assert plan.max_model_len >= 32768
    assert plan_with(plan.total_bytes) == plan  # A second copy fits beside the first.
    with pytest.raises(MemoryInUseError):
        plan_with(2 * plan.total_bytes)


def test_gpu_plan_offloads_fewest_expert_layers_that_leave_context(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "get_available_memory", lambda: 18 * 1024 * MIB)
    transformers.Qwen3MoeConfig(
        architectures=["Qwen3MoeForCausalLM"],
        num_hidden_layers=48,
        num_experts=16,
        moe_intermediate_size=6144,
    ).save_pretrained(tmp_path)
    config = read_model_config(tmp_path)
    layer_bytes = 16 * 3 * 6144 * 2048  # at q8; 48 layers are 27 GiB

    def plan_gpu_memory(gibibytes):
        memory = DeviceMemory(gibibytes * 1024 * MIB, on_gpu=True)
        plan = plan_memory(config, Settings(), memory)
        return plan, plan.settings.step_tokens

    plan, step_tokens = plan_gpu_memory(48)
    assert (plan.offloaded_layer_count, step_tokens) == (0, 2048)
    plan, step_tokens = plan_gpu_memory(24)
    assert (plan.max_model_len, step_tokens) == (32768, 256)
    assert (48 - plan.offloaded_layer_count) * layer_bytes < plan.total_bytes < 24 * 1024 * MIB
    page_bytes = _engine.KvCacheLayout(config).get_page_bytes(on_gpu=True)
    assert (plan.page_count - 32768 // 64) * page_bytes < 1.05 * layer_bytes
    with pytest.raises(StartError, match="of experts do not fit on the GPU, and the CPU has"):
        plan_gpu_memory(12)
    with pytest.raises(StartError, match="not enough GPU memory"):
        plan_gpu_memory(2)


def test_embedding_model_without_lm_head_packs_none_and_cannot_generate(tmp_path):
    directory = save_random_model(tmp_path / "m", "qwen3", {}, auto_class_suffix="")
    (directory / "modules.json").write_text("[]")
    config = drop_missing_lm_head(directory, read_model_config(directory))
    assert (
        "lm_head" not in load_packed_model(Processor(1), "m", directory, config, tmp_path).tensors
    )
    with pytest.raises(ValueError, match="the model has no lm_head"):
        generate_outputs(start_engine(directory, model_config=config), [[2, 3]], 1)
