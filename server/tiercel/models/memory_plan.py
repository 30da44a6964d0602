"""Divides a device's memory between a model's weights, its KV cache and its recurrent state."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from msgspec.structs import replace

from tiercel import _engine
from tiercel._engine import TILE
from tiercel.errors import StartError, format_size
from tiercel.models.config import ModelConfig, MoeConfig
from tiercel.models.precision import WeightSizes, assign_formats, get_precision, measure_weights
from tiercel.process import resources
from tiercel.settings import MIB, Settings

_CPU_OVERHEAD_BYTES = 256 * MIB  # activations, the tokenizer and the other roles
# Pages are committed on first use, but the prefix cache eventually uses them all.
_DEFAULT_CPU_KV_BYTES = 4096 * MIB
MIN_MODEL_LEN = 2048  # Only --context reduces max_model_len below this.
_OFFLOAD_MODEL_LEN = 32768  # Once experts are offloaded, enough of them are for this context.
# With --on-demand, the default caches leave memory for other models: they take this fraction of
# the free memory, or more to hold _ON_DEMAND_MODEL_LEN tokens.
_ON_DEMAND_SHARE = 0.25
_ON_DEMAND_MODEL_LEN = 32768
_ON_DEMAND_CPU_KV_BYTES = 1024 * MIB  # replaces _DEFAULT_CPU_KV_BYTES
_GPU_OVERHEAD_BYTES = 768 * MIB  # graphs, attention's partial results, cuBLASLt and adapters
_GPU_MARGIN = 0.03  # the fraction of free memory that the default KV cache leaves to the driver
# The default recurrent state: a slot for each running sequence, and about three snapshots.
_STATE_SLOTS_PER_SEQUENCE = 4
_MIN_CACHED_CONVERSATIONS = 16  # even if --max-running is lower
_DEFAULT_CPU_STATE_BYTES = 2048 * MIB
_DEFAULT_CPU_STATE_SLOTS = 64  # if these need more than _DEFAULT_CPU_STATE_BYTES


@dataclass(frozen=True)
class DeviceMemory:
    """The free memory of the device that a model will be loaded on."""

    available_bytes: int
    on_gpu: bool = False
    pending_model_count: int = 1  # models that will share it, this one included
    loaded_model_count: int = 0  # models that have already allocated their share
    evictable_bytes: int = 0  # the part of available_bytes that on-demand models occupy


class MemoryInUseError(Exception):
    """The model fits, but only after on-demand models are unloaded."""


@dataclass(frozen=True)
class MemoryPlan:
    max_model_len: int
    page_count: int
    total_bytes: int  # the weights and the caches on the device
    state_slot_count: int = 0  # for the recurrent state of running sequences and snapshots
    offloaded_layer_count: int = 0  # the first MoE layers, whose experts run on the CPU
    overhead_bytes: int = 0  # in addition to total_bytes
    matrix_bytes: int = 0  # including offloaded experts
    # A copy with the model's `context`, `step_tokens` and `max_running`.
    settings: Settings = field(default_factory=Settings)


class _CacheSizes(NamedTuple):
    max_model_len: int  # 0 if the caches do not fit
    page_count: int
    kv_bytes: int
    slot_count: int = 0
    state_bytes: int = 0


def check_model_context(config: ModelConfig, context: int) -> None:
    """Reject a model's own `context` if it is too long. plan_memory() lowers a server's."""
    if context > config.max_model_len:
        raise StartError(f"context {context} exceeds the model's {config.max_model_len} tokens")


def plan_memory(config: ModelConfig, settings: Settings, memory: DeviceMemory) -> MemoryPlan:
    """Size the caches, reducing max_model_len if needed. Raises StartError if nothing fits.

    Batch limits of 0 become the device's, or the CPU's if it may have to run experts. Raises
    MemoryInUseError if the plan needs any of `memory.evictable_bytes`.
    """
    settings = replace(
        settings,
        context=min(settings.context, config.max_model_len),
        threads=settings.threads or resources.count_usable_cores(),
    )
    weights = measure_weights(config)
    device_settings = settings.apply_device_defaults(memory.on_gpu, config.is_encoder)
    planner = _Planner(config, weights, device_settings, memory)
    layer_count, caches = 0, planner.plan_caches(0)
    if not caches.max_model_len and memory.on_gpu and weights.expert_bytes:
        planner = _Planner(config, weights, settings.apply_device_defaults(False), memory)
        layer_count = planner.count_offloaded_layers()
        caches = planner.plan_caches(layer_count)
    plan = planner.build_plan(layer_count, caches)
    if plan.total_bytes + plan.overhead_bytes > memory.available_bytes - memory.evictable_bytes:
        raise MemoryInUseError
    return plan


class _Planner:
    """One model with fixed batch limits. A `layer_count` counts layers with offloaded experts."""

    def __init__(
        self, config: ModelConfig, weights: WeightSizes, settings: Settings, memory: DeviceMemory
    ) -> None:
        self._config, self._weights = config, weights
        self._settings, self._memory = settings, memory
        self._overhead_bytes = _estimate_overhead(config, weights, settings, memory)
        self._resident_bytes = weights.count_resident_bytes(memory.on_gpu)
        self._offloaded_bytes = list(accumulate(weights.expert_bytes, initial=0))  # by layer_count

    def plan_caches(self, layer_count: int) -> _CacheSizes:
        weight_bytes = self._resident_bytes - self._offloaded_bytes[layer_count]
        free_bytes = self._memory.available_bytes - weight_bytes - self._overhead_bytes
        if self._config.is_encoder:
            caches = _plan_encoder_cache(self._config, self._settings, self._memory)
        else:
            caches = _plan_decoder_caches(self._config, self._settings, self._memory, free_bytes)
        does_fit = caches.kv_bytes + caches.state_bytes <= free_bytes
        return caches if does_fit else caches._replace(max_model_len=0)

    def count_offloaded_layers(self) -> int:
        """Return 0 if the model fits; else the fewest that leave a useful context, or all."""
        if self.plan_caches(0).max_model_len:
            return 0
        return bisect_left(
            range(len(self._weights.expert_bytes)),
            self._settings.context or min(self._config.max_model_len, _OFFLOAD_MODEL_LEN),
            key=lambda layer_count: self.plan_caches(layer_count).max_model_len,
        )

    def build_plan(self, layer_count: int, caches: _CacheSizes) -> MemoryPlan:
        offloaded_bytes = self._offloaded_bytes[layer_count]
        if not caches.max_model_len:
            raise StartError(self._describe_shortage(caches, offloaded_bytes))
        if offloaded_bytes and offloaded_bytes > (host_bytes := resources.get_available_memory()):
            raise StartError(
                f"not enough memory: at {get_precision(self._config)}, "
                f"{format_size(offloaded_bytes)} of experts do not fit on the GPU, "
                f"and the CPU has {format_size(host_bytes)} available"
            )
        weight_bytes = self._resident_bytes - offloaded_bytes
        return MemoryPlan(
            settings=self._settings,
            max_model_len=caches.max_model_len,
            page_count=caches.page_count,
            state_slot_count=caches.slot_count,
            offloaded_layer_count=layer_count,
            matrix_bytes=self._weights.matrix_bytes,
            total_bytes=weight_bytes + caches.kv_bytes + caches.state_bytes,
            overhead_bytes=self._overhead_bytes,
        )

    def _describe_shortage(self, caches: _CacheSizes, offloaded_bytes: int) -> str:
        config, memory, state_bytes = self._config, self._memory, caches.state_bytes
        weight_bytes = self._resident_bytes - offloaded_bytes
        advice = "; --device cpu may have enough" if offloaded_bytes else "; no precision would fit"
        other_bytes = caches.kv_bytes + state_bytes + self._overhead_bytes
        for precision in ("q4", "q8"):
            alternative = measure_weights(assign_formats(config, precision, None))
            required_bytes = alternative.count_resident_bytes(memory.on_gpu) + other_bytes
            if required_bytes <= memory.available_bytes:
                advice = f"; --precision {precision} would fit, in {format_size(required_bytes)}"
        if memory.on_gpu and memory.loaded_model_count:
            advice += "; a smaller --kv-mib for the loaded models would leave memory for this one"
        state_text = f", {format_size(state_bytes)} of recurrent state" if state_bytes else ""
        return (
            f"not enough {'GPU ' * memory.on_gpu}memory: at {get_precision(config)} "
            f"it needs {format_size(weight_bytes + other_bytes)} "
            f"({format_size(weight_bytes)} of weights, {format_size(caches.kv_bytes)} of KV cache"
            f"{state_text}) and {format_size(memory.available_bytes)} is available{advice}"
        )


def _plan_decoder_caches(
    config: ModelConfig, settings: Settings, memory: DeviceMemory, free_bytes: int
) -> _CacheSizes:
    """`free_bytes` excludes the weights and the overhead. The minimum sizes may exceed it."""
    layout = _engine.KvCacheLayout(config)
    page_bytes = layout.get_page_bytes(on_gpu=memory.on_gpu, gpu_kv_bits=settings.gpu_kv_bits)
    count_pages = partial(layout.count_required_pages, max_num_batched_tokens=settings.step_tokens)
    max_length = settings.context or config.max_model_len
    min_length = settings.context or min(config.max_model_len, MIN_MODEL_LEN)
    min_kv_bytes = count_pages(min_length) * page_bytes
    sequence_bytes = count_pages(max_length) * page_bytes

    # The default sizes of the recurrent state and the KV cache add up to at most share_bytes.
    required_kv_bytes = max(settings.kv_mib * MIB, min_kv_bytes)
    if memory.on_gpu:
        unreserved_bytes = free_bytes - int(memory.available_bytes * _GPU_MARGIN)
        share_bytes = unreserved_bytes // memory.pending_model_count
        spare_bytes = share_bytes - required_kv_bytes
        max_kv_bytes = (settings.max_running + 1) * sequence_bytes
    else:
        share_bytes = free_bytes // 2
        spare_bytes = (free_bytes - required_kv_bytes) // 2
        cpu_kv_bytes = _ON_DEMAND_CPU_KV_BYTES if settings.on_demand else _DEFAULT_CPU_KV_BYTES
        max_kv_bytes = max(cpu_kv_bytes, 2 * sequence_bytes)
    slot_bytes = layout.get_state_slot_bytes()
    if settings.on_demand:  # The recurrent state takes up to half of the share.
        useful_bytes = count_pages(min(max_length, _ON_DEMAND_MODEL_LEN)) * page_bytes
        useful_bytes *= 2 if slot_bytes else 1
        share_bytes = min(share_bytes, max(int(free_bytes * _ON_DEMAND_SHARE), useful_bytes))
        spare_bytes = min(spare_bytes, share_bytes)
    slot_count = slot_bytes and _count_state_slots(slot_bytes, spare_bytes, settings, memory)
    state_bytes = slot_count * slot_bytes
    default_kv_bytes = min(share_bytes - state_bytes, max_kv_bytes)
    kv_bytes = settings.kv_mib * MIB or max(min_kv_bytes, default_kv_bytes)
    if kv_bytes < min_kv_bytes:
        raise StartError(
            f"--kv-mib {settings.kv_mib} cannot hold a context of {min_length} tokens, which needs "
            f"{-(-min_kv_bytes // MIB)}; raise it or lower --context"
        )
    page_count = kv_bytes // page_bytes
    max_model_len = bisect_right(range(1, max_length + 1), page_count, key=count_pages)
    return _CacheSizes(max_model_len, page_count, page_count * page_bytes, slot_count, state_bytes)


def _count_state_slots(
    slot_bytes: int, spare_bytes: int, settings: Settings, memory: DeviceMemory
) -> int:
    """By default, the state takes at most half of `spare_bytes` and leaves the rest to the KV."""
    if settings.state_mib:
        if settings.state_mib * MIB < slot_bytes:
            raise StartError(
                f"--state-mib {settings.state_mib} cannot hold the recurrent state of one "
                f"sequence, which needs {-(-slot_bytes // MIB)}"
            )
        return settings.state_mib * MIB // slot_bytes
    max_count = _STATE_SLOTS_PER_SEQUENCE * max(settings.max_running, _MIN_CACHED_CONVERSATIONS)
    if not memory.on_gpu:
        cpu_count = max(_DEFAULT_CPU_STATE_BYTES // slot_bytes, _DEFAULT_CPU_STATE_SLOTS)
        max_count = min(max_count, cpu_count)
    return max(min(spare_bytes // 2 // slot_bytes, max_count), _STATE_SLOTS_PER_SEQUENCE)


def _plan_encoder_cache(
    config: ModelConfig, settings: Settings, memory: DeviceMemory
) -> _CacheSizes:
    """An encoder's KV lasts one step, in which each sequence adds a partial and a spare page."""
    max_model_len = settings.context or config.max_model_len
    token_count = max(max_model_len, settings.step_tokens)
    layout = _engine.KvCacheLayout(config)
    extra_tokens = 2 * TILE * min(settings.max_running, token_count)
    page_count = layout.count_required_pages(token_count + extra_tokens, token_count)
    kv_bytes = page_count * layout.get_page_bytes(
        on_gpu=memory.on_gpu, gpu_kv_bits=settings.gpu_kv_bits
    )
    return _CacheSizes(max_model_len, page_count, kv_bytes)


def _estimate_overhead(
    config: ModelConfig, weights: WeightSizes, settings: Settings, memory: DeviceMemory
) -> int:
    if not memory.on_gpu:
        return _CPU_OVERHEAD_BYTES + settings.step_tokens * _count_assignment_bytes(config)
    # Layers of the same shape share buffers. A scratch buffer that grows leaves its old
    # allocations, up to its final size again.
    floats_per_token = sum(2 * rows + columns for _, rows, columns in weights.layer_shapes)
    floats_per_token += config.images.deepstack_layer_count * config.hidden_size
    row_count = settings.step_tokens
    if config.images.bidirectional_layers != "none":  # A step may have an image and the decodes.
        row_count += min(settings.max_running, settings.step_tokens)
    logit_floats = 3 * _engine.GPU_LOGIT_ROWS * config.vocab_size
    scratch_bytes = 4 * (floats_per_token * row_count + logit_floats)
    scratch_bytes += 2 * row_count * _count_assignment_bytes(config)
    # The driver rounds each allocation up to 2 MiB. Small matrices share slabs, which have unused
    # tails.
    unused_bytes = 2 * MIB * min(len(config.formats), 256) + weights.matrix_bytes // 32
    return _GPU_OVERHEAD_BYTES + scratch_bytes + unused_bytes


def _count_assignment_bytes(config: ModelConfig) -> int:
    """Return the size of one token's activations and outputs in all the experts that it selects."""
    sizes = (
        4 * moe.router.experts_per_token * (moe.expert.intermediate_size + config.hidden_size)
        for layer in config.layers
        if isinstance(moe := layer.mlp, MoeConfig)
    )
    return max(sizes, default=0)
