"""`tiercel doctor`."""

import os
import platform
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from msgspec.structs import replace
from tokenizers import Tokenizer
from tokenizers.models import BPE

from tiercel import __version__, _engine
from tiercel.cli.setting_flags import add_setting_flags, export_settings
from tiercel.errors import StartError, format_size
from tiercel.model_spec import ModelSpec
from tiercel.models import devices
from tiercel.models.architectures import read_model_config
from tiercel.models.config import ModelConfig
from tiercel.models.draft import (
    attribute_errors_to_draft,
    check_vocabulary,
    plan_draft_memory,
    read_draft_config,
)
from tiercel.models.memory_plan import DeviceMemory, check_model_context, plan_memory
from tiercel.models.pooler import read_pooler
from tiercel.models.precision import get_precision
from tiercel.models.source import open_config_directory
from tiercel.models.vision.encoder import VisionPlan, plan_text_memory, plan_vision_encoder
from tiercel.models.vision.processors import read_image_processor
from tiercel.process import resources
from tiercel.settings import Settings

_BYTES_PER_WEIGHT = {"bf16": 2, "q8": 1, "q4": 0.59}
_WEIGHT_MEMORY_FRACTION = 0.8  # The rest is for the KV cache and activations.
_PLANNED_SETTINGS = (
    "config",
    "device",
    "precision",
    "context",
    "kv_mib",
    "state_mib",
    "gpu_kv_bits",
    "step_tokens",
    "max_running",
    "speculation",
    "draft",
    "mtp",
    "vision",
)


def configure_doctor(parser: ArgumentParser) -> None:
    parser.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        help="A pulled model, a Hub id, a directory or a GGUF file. No weights are downloaded.",
    )
    add_setting_flags(parser, _PLANNED_SETTINGS)
    parser.set_defaults(handler=_print_report)


def _print_report(args: Namespace) -> None:
    """Exit with status 1 if a GPU fails its self-check, or the model cannot be served."""
    if args.TIERCEL_DRAFT and not args.model:
        raise StartError("--draft needs the MODEL that it drafts for")
    export_settings(args)
    settings, isas = Settings.from_environment(), ", ".join(_engine.supported_isas())
    core_count, available_bytes = resources.count_usable_cores(), resources.get_available_memory()
    build = "with CUDA" if _engine.has_cuda() else "without CUDA"
    _print_field("Tiercel", f"{__version__}, built {build}, on Python {platform.python_version()}")
    _print_field("Processor", f"{core_count} usable cores of {os.cpu_count()} threads; {isas}")
    for warning in _engine.get_isa_warnings():
        _print_field("", warning)
    _print_field("Memory", f"{format_size(available_bytes)} available")
    memory_by_device, has_gpu_failed = {"CPU": DeviceMemory(available_bytes)}, False
    try:
        for gpu in devices.list_usable_gpus():
            _print_field("GPU", gpu.describe_health())
            try:
                devices.open_gpu(_engine.Processor(core_count), gpu.index)
                gpu_memory = DeviceMemory(gpu.get_memory_info()[0], on_gpu=True)
                memory_by_device[f"cuda:{gpu.index}"] = gpu_memory
                _print_field("", "Its operations agree with the CPU's.")
            except RuntimeError as error:
                _print_field("", f"It cannot be used: {error}")
                has_gpu_failed = True
    except devices.NoGpuError as error:
        _print_field("GPU", f"none: {error}")
    _print_field("State", str(settings.get_home_directory()))
    _print_field("Cache", str(settings.get_cache_directory()))
    if args.model:
        spec = settings.parse_model_spec(args.model)
        try:
            with open_config_directory(spec.source) as directory:
                _check_model(directory, spec, settings, memory_by_device)
        except (StartError, ValueError) as error:
            sys.stdout.flush()  # The error follows the report if both go to one pipe.
            raise StartError(f"cannot serve {args.model}: {error}") from None
    else:
        for device_name, memory in memory_by_device.items():
            _print_field(f"Fits {device_name}", _describe_capacity(memory))
    if has_gpu_failed:
        sys.exit(1)


def _describe_capacity(memory: DeviceMemory) -> str:
    weight_gigabytes = _WEIGHT_MEMORY_FRACTION * memory.available_bytes / 1e9
    sizes = (
        f"{weight_gigabytes / bytes_per_weight:.1f}B at {precision}"
        for precision, bytes_per_weight in _BYTES_PER_WEIGHT.items()
    )
    return f"models of up to about {', '.join(sizes)}"


def _check_model(
    directory: Path,
    spec: ModelSpec,
    settings: Settings,
    memory_by_device: dict[str, DeviceMemory],
) -> None:
    """Print the plan for each device and precision. Raise StartError if `serve` would fail."""
    settings = settings.apply_overrides(spec.settings)
    settings = replace(
        settings,
        precision=spec.precision or settings.precision,
        mtp=settings.should_use_mtp(spec.draft),
    )
    config = read_model_config(
        directory, settings.precision, settings.context, use_mtp=settings.mtp
    )
    check_model_context(config, spec.settings.get("context", 0))
    read_pooler(directory, config, config.max_model_len)
    kind = "an encoder" if config.is_encoder else "a decoder"
    _print_field(
        "Model",
        f"supported: {kind} with {config.own_layer_count} layers and "
        f"a context of up to {config.max_model_len}",
    )
    for device_name, memory in memory_by_device.items():
        for index, precision in enumerate(_BYTES_PER_WEIGHT):
            try:
                result = f"yes, {_describe_plan(directory, precision, settings, memory)}"
            except StartError as error:
                result = f"no, {error}"
            _print_field("" if index else f"Fits {device_name}", f"{precision}: {result}")

    gpu_names = [name for name, memory in memory_by_device.items() if memory.on_gpu]
    if settings.device == "cuda" and not gpu_names:
        raise StartError("--device cuda has no GPU to use")
    device_name = "CPU" if settings.device == "cpu" or not gpu_names else gpu_names[0]
    memory = memory_by_device[device_name]
    if spec.draft and settings.speculation:
        memory = _check_draft(spec.draft, directory, config, settings, memory)
    plan = _describe_plan(directory, settings.precision, settings, memory)
    _print_field("Serves", f"on {device_name} at {get_precision(config)}, with {plan}")


def _check_draft(
    source: str, directory: Path, config: ModelConfig, settings: Settings, memory: DeviceMemory
) -> DeviceMemory:
    """Return the memory that the draft model leaves. Raise StartError if `serve` would fail."""
    with attribute_errors_to_draft(source), open_config_directory(source) as draft_directory:
        draft = read_draft_config(draft_directory, config)
        vocabulary = "is checked when it is served"
        if all((path / "tokenizer.json").exists() for path in (draft_directory, directory)):
            check_vocabulary(draft_directory, directory)
            vocabulary = "is compatible"
        target_plan = plan_memory(config, settings, memory)
        plan, memory = plan_draft_memory(draft, config, target_plan, memory)
    _print_field(
        "Draft",
        f"{format_size(plan.matrix_bytes)} of weights and a context of "
        f"{plan.max_model_len}; its vocabulary {vocabulary}",
    )
    return memory


def _describe_plan(
    directory: Path, precision: str, settings: Settings, memory: DeviceMemory
) -> str:
    """Raises StartError if the model does not fit."""
    config = read_model_config(directory, precision, settings.context, use_mtp=settings.mtp)
    plan, vision_text = plan_memory(config, settings, memory), ""
    if settings.vision and config.has_lm_head:
        try:
            if vision := _plan_vision(directory, precision, memory):
                plan = plan_text_memory(vision, config, plan.settings, memory)
                vision_text = f", {format_size(vision.memory_bytes)} for the image encoder"
        except StartError as error:
            vision_text = f", no image input ({error})"
    context_length = plan.max_model_len
    pooler = read_pooler(directory, config, context_length)
    if config.is_encoder or pooler.is_reranker:
        context_length = pooler.max_input_length
    text = f"{format_size(plan.matrix_bytes)} of weights{vision_text}"
    text += f" and a context of {context_length}"
    if plan.offloaded_layer_count:
        text += f", with the experts of {plan.offloaded_layer_count} layers on the CPU"
    return text


def _plan_vision(directory: Path, precision: str, memory: DeviceMemory) -> VisionPlan | None:
    # The tokenizer may not be downloaded, and the number of patches does not depend on it.
    if not (processor := read_image_processor(directory, Tokenizer(BPE()))):
        return None
    plan = plan_vision_encoder(
        directory, precision, processor.max_patch_count, on_gpu=memory.on_gpu
    )
    if any(directory.glob("*.safetensors")):  # The weights may not be downloaded either.
        plan.check_tensors(directory)
    return plan


def _print_field(label: str, text: str) -> None:
    print(f"{label:12} {text}")
