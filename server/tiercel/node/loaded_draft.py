"""The draft model of a served model: its packed weights and its share of the memory."""

from pathlib import Path

from tiercel.models.cache import load_packed_model
from tiercel.models.config import ModelConfig
from tiercel.models.devices import Device
from tiercel.models.draft import (
    attribute_errors_to_draft,
    check_vocabulary,
    plan_draft_memory,
    read_draft_config,
)
from tiercel.models.memory_plan import DeviceMemory, MemoryPlan, plan_memory
from tiercel.models.source import resolve_model_directory


class LoadedDraft:
    """`_engine.Engine` reads its `config`, `tensors` and `plan`."""

    def __init__(
        self,
        source: str,
        target_directory: Path,
        target_config: ModelConfig,
        target_plan: MemoryPlan,
        device: Device,
        memory: DeviceMemory,
    ) -> None:
        """Raise StartError, before any packing, if the model does not suit the target or fit."""
        settings = target_plan.settings
        with attribute_errors_to_draft(source):
            directory = resolve_model_directory(source)
            config = read_draft_config(directory, target_config)
            check_vocabulary(directory, target_directory)
            _, remaining_memory = plan_draft_memory(config, target_config, target_plan, memory)
            plan_memory(target_config, settings, remaining_memory)
            packed = load_packed_model(
                device.cpu, source, directory, config, settings.get_cache_directory()
            )
            self.config, self.tensors = packed.config, packed.tensors
            self.weights_file = packed.file
            self.plan, self.remaining_memory = plan_draft_memory(
                self.config, target_config, target_plan, memory
            )
