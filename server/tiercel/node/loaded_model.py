"""A model in memory: its engine, tokenizer, chat template, adapters and configuration."""

import hashlib
import logging
import re
import select
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from tiercel import __version__, _engine
from tiercel._engine import TILE, Sampling
from tiercel.errors import StartError, format_size
from tiercel.models import memory_plan
from tiercel.models.architectures import read_model_config
from tiercel.models.cache import load_packed_model
from tiercel.models.config import ModelConfig
from tiercel.models.details import read_model_details
from tiercel.models.devices import Device
from tiercel.models.files import read_json
from tiercel.models.generation_defaults import read_generation_defaults
from tiercel.models.pooler import drop_missing_lm_head, read_pooler
from tiercel.models.precision import get_precision
from tiercel.models.source import resolve_adapter_directory, resolve_model_directory
from tiercel.node.chat_template import ChatTemplate, Json, read_chat_template, read_special_tokens
from tiercel.node.eos_tokens import collect_eos_token_ids
from tiercel.node.fair_executor import FairExecutor
from tiercel.node.input_processor import NO_VISION_ENCODER, InputProcessor
from tiercel.node.loaded_draft import LoadedDraft
from tiercel.node.pooling_template import PoolingTemplate
from tiercel.node.tokenizer import Tokenizer
from tiercel.rpc.nodes import WeightsSpec
from tiercel.settings import Settings, Task

if TYPE_CHECKING:
    from tiercel.models.lora_checkpoint import LoraCheckpoint
    from tiercel.node.loaded_vision import LoadedVision

_MTP_TENSOR = re.compile(r"(^| )mtp[._]")
_WARM_UP_TENANT = 2**31 - 1  # No request has this tenant, so none can hit its cached prefixes.
_log = logging.getLogger(__name__)


class LoadedModel:
    def __init__(
        self, weights: WeightsSpec, device: Device, memory: memory_plan.DeviceMemory
    ) -> None:
        """Load `weights` onto `device`, within `memory`. Raise StartError on failure."""
        try:
            self._load_model(weights, device, memory)
        except (StartError, ValueError, MemoryError, RuntimeError) as error:
            advice = "; --no-mtp skips the MTP head" * bool(_MTP_TENSOR.search(str(error)))
            raise StartError(f"cannot serve {weights.source}: {error}{advice}") from None

    @property
    def max_input_length(self) -> int:
        """The token limit of the model's primary task: generation, or else pooling."""
        return self.max_model_len if self.is_generative else self.pooler.max_input_length

    def _load_model(
        self, weights: WeightsSpec, device: Device, memory: memory_plan.DeviceMemory
    ) -> None:
        directory = resolve_model_directory(weights.source)
        settings = device.settings.apply_overrides(weights.settings)
        use_mtp = settings.should_use_mtp(weights.draft)
        config = read_model_config(directory, weights.precision, settings.context, use_mtp=use_mtp)
        config = drop_missing_lm_head(directory, config)
        memory_plan.check_model_context(config, weights.settings.get("context", 0))
        self.on_gpu = memory.on_gpu
        plan = memory_plan.plan_memory(config, settings, memory)  # Fail before packing.
        if plan.settings.context < settings.context:
            _log.warning(
                "%s supports a context of at most %d tokens, so it uses that instead of %d",
                weights.source,
                plan.settings.context,
                settings.context,
            )
        settings, draft = plan.settings, None
        if weights.draft and settings.speculation:
            draft = LoadedDraft(weights.draft, directory, config, plan, device, memory)
            memory = draft.remaining_memory
        loras = (_read_lora(source, config) for source in weights.adapters.values())
        merged_lora = next(loras) if weights.merged else None
        packed = load_packed_model(
            device.cpu,
            weights.source,
            directory,
            config,
            settings.get_cache_directory(),
            merged_lora,
        )
        config = self.config = packed.config
        self.weights_files = [packed.file]
        self.details = read_model_details(directory, config)
        template = read_chat_template(directory)
        self.tokenizer = Tokenizer(directory, template.collect_markup() if template else "")
        vision, text_only_reason = self._load_vision(
            weights, directory, template, device, settings, memory
        )
        self.vision = vision
        plan = vision.text_plan if vision else memory_plan.plan_memory(config, settings, memory)
        settings = self.settings = plan.settings
        self.vocab_size, self.max_model_len = config.vocab_size, plan.max_model_len
        self.page_count, self.memory_bytes = plan.page_count, plan.total_bytes
        self.has_recurrent_state = plan.state_slot_count > 0
        if draft:
            self.weights_files.append(draft.weights_file)
            self.memory_bytes += draft.plan.total_bytes
        if vision:
            self.weights_files.append(vision.encoder.weights_file)
            self.memory_bytes += vision.memory_bytes
        self.precision = get_precision(config)
        self.generation_defaults = read_generation_defaults(directory)
        # `tokenizers` keeps a 3 MiB cache per thread until the thread exits, so the threads belong
        # to the model and exit with it.
        self.tokenizer_executor = FairExecutor("text", shared_slots=2, max_slots=6)
        self.large_input_executor = FairExecutor("long-text", shared_slots=1, max_slots=3)
        self.pooler = read_pooler(directory, config, self.max_model_len)
        self.pooler.load_weights()
        self.pooling_template = None
        if self.pooler.template_variables is not None:
            self.pooling_template = PoolingTemplate(template, self.tokenizer, self.pooler)
        self.is_generative = config.has_lm_head and not self.pooler.is_reranker
        eos_token = read_special_tokens(directory).get("eos_token")
        eos_token_ids = collect_eos_token_ids(
            self.generation_defaults.get_stop_token_ids(), eos_token, self.tokenizer, template
        )
        self.eos_token_ids = [token for token in eos_token_ids if token < self.vocab_size]
        self.task: Task = "chat" if template else "completion"
        if not self.is_generative or (directory / "modules.json").exists():
            self.task = "rerank" if self.pooler.is_reranker else "embedding"
        self.input_processor = InputProcessor(
            self.tokenizer,
            template,
            self.vocab_size,
            self.max_model_len,
            self.eos_token_ids,
            vision,
            text_only_reason,
        )
        self.details = msgspec.structs.replace(
            self.details,
            supports_reasoning=self.input_processor.supports_reasoning,
            supports_infill=self.is_generative
            and self.input_processor.infill_template.is_supported,
        )

        self.engine = _engine.Engine(
            device.handle,
            packed.config,
            packed.tensors,
            max_model_len=self.max_model_len,
            page_count=self.page_count,
            max_num_batched_tokens=settings.step_tokens,
            max_num_seqs=settings.max_running,
            speculation=settings.speculation,
            state_slot_count=plan.state_slot_count,
            draft=draft,
            draft_token_count=settings.draft_tokens,
            offloaded_layer_count=plan.offloaded_layer_count,
        )

        if memory.on_gpu:
            self._warm_up(min(settings.step_tokens, self.max_model_len - 1))

        isa_name = device.isa_name
        if plan.offloaded_layer_count:  # The CPU's experts round differently.
            isa_name += f"+{device.cpu.isa}x{plan.offloaded_layer_count}"

        def compute_fingerprint(adapter_digest: str) -> str:
            weights_key = packed.key + (vision.encoder.key if vision else "")
            digest = hashlib.sha256(f"{__version__} {weights_key} {adapter_digest}".encode())
            return f"{self.precision}-{isa_name}-{digest.hexdigest()[:10]}"

        # Keyed by adapter name. "" is the base model, unless a merged adapter replaces it.
        default_name = next(iter(weights.adapters)) if merged_lora else ""
        self.adapters: dict[str, _engine.LoraAdapter | None] = {default_name: None}
        self.fingerprints = {default_name: compute_fingerprint("")}
        for name, lora in zip(weights.adapters, loras, strict=False):
            self.adapters[name] = self._create_adapter(lora)
            self.fingerprints[name] = compute_fingerprint(lora.digest)

        self.summary = (
            f"{self.precision} ({format_size(plan.matrix_bytes)}) on {device}, "
            f"context {self.max_input_length}"
        )
        if self.is_generative:
            self.summary += f", KV cache of {self.page_count * TILE} tokens"
        if vision:
            self.summary += ", image input"
        if plan.state_slot_count:
            self.summary += f", {plan.state_slot_count} state slots"
        if plan.offloaded_layer_count:
            self.summary += f", the experts of {plan.offloaded_layer_count} layers on the CPU"
        if draft or config.has_mtp_head:
            self.summary += f", drafts from {weights.draft or 'its MTP head'}"

    def _load_vision(
        self,
        weights: WeightsSpec,
        directory: Path,
        template: ChatTemplate | None,
        device: Device,
        settings: Settings,
        memory: memory_plan.DeviceMemory,
    ) -> tuple["LoadedVision | None", str]:
        """Return the vision side, or None and the reason why the model accepts text only."""
        has_tower = read_json(directory / "config.json", Json).get("vision_config")
        if not (has_tower and template and self.config.has_lm_head):
            return None, NO_VISION_ENCODER
        if not settings.vision:
            return None, "the server runs with --no-vision"
        from tiercel.node.loaded_vision import LoadedVision  # It imports NumPy and Pillow.

        try:
            return LoadedVision(
                weights, directory, self.config, template, self.tokenizer, device, settings, memory
            ), ""
        except memory_plan.MemoryInUseError:
            raise
        except Exception as error:  # The text model is served whatever the cause.
            is_unexpected = not isinstance(error, StartError)
            _log.warning("%s accepts text only: %s", weights.source, error, exc_info=is_unexpected)
            return None, f"its vision encoder is not loaded ({error})"

    def _warm_up(self, token_count: int) -> None:
        """Run one full step, to allocate scratch memory and load kernels before any request."""
        if self.is_generative:
            self.engine.submit_request(0, [0] * token_count, 1, Sampling(), tenant=_WARM_UP_TENANT)
        else:
            self.engine.submit_pooling_request(
                0, [0] * token_count, _engine.Pooling.MEAN, tenant=_WARM_UP_TENANT
            )
        while not self.engine.drain_outputs():
            select.select([self.engine], [], [])

    def _create_adapter(self, lora: "LoraCheckpoint") -> _engine.LoraAdapter:
        adapter = _engine.LoraAdapter()
        for name, lora_a, lora_b in lora.iter_fused_weights():
            self.engine.add_lora_weights(adapter, name, lora_a, lora_b)
        return adapter


def _read_lora(source: str, config: ModelConfig) -> "LoraCheckpoint":
    from tiercel.models.lora_checkpoint import LoraCheckpoint

    try:
        return LoraCheckpoint(resolve_adapter_directory(source), config)
    except StartError as error:
        raise StartError(f"cannot load the adapter {source}: {error}") from None
