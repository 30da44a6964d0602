"""The vision side of a served model: its image processor, its encoder and its share of memory."""

from pathlib import Path

from tiercel.errors import StartError
from tiercel.models.config import ModelConfig
from tiercel.models.devices import Device
from tiercel.models.memory_plan import DeviceMemory
from tiercel.models.vision.encoder import load_vision_encoder, plan_text_memory, plan_vision_encoder
from tiercel.models.vision.processors import read_image_processor
from tiercel.node.chat_template import ChatTemplate
from tiercel.node.image_embedder import ImageEmbedder
from tiercel.node.image_planner import ImagePlanner
from tiercel.node.image_template import ImageTemplate
from tiercel.node.tokenizer import Tokenizer
from tiercel.rpc.nodes import WeightsSpec
from tiercel.settings import MIB, Settings


class LoadedVision:
    def __init__(
        self,
        weights: WeightsSpec,
        directory: Path,
        config: ModelConfig,
        template: ChatTemplate,
        tokenizer: Tokenizer,
        device: Device,
        settings: Settings,
        memory: DeviceMemory,
    ) -> None:
        """Raise StartError if the encoder is not supported, is missing or does not fit."""
        if not (processor := read_image_processor(directory, tokenizer.backend)):
            raise StartError("the checkpoint has no image processor")
        placeholder = tokenizer.backend.id_to_token(processor.placeholder_token_id)
        if placeholder not in tokenizer.control_tokens.ids:  # A user's text could produce it.
            raise StartError(f"the image token {placeholder} is not a special token")
        self.template, self.planner = ImageTemplate(template, placeholder), ImagePlanner(processor)
        plan = plan_vision_encoder(
            directory, weights.precision, processor.max_patch_count, on_gpu=memory.on_gpu
        )
        plan.check_tensors(directory)
        self.memory_bytes = plan.memory_bytes
        self.text_plan = plan_text_memory(plan, config, settings, memory)
        self.encoder = load_vision_encoder(device, weights.source, directory, plan)
        width = config.hidden_size * (1 + config.images.deepstack_layer_count)
        self.embedder = ImageEmbedder(
            processor, self.encoder, width, settings.image_cache_mib * MIB
        )
