"""Loads a checkpoint's vision encoder, which turns image tiles into the decoder's embeddings."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from tiercel import _engine
from tiercel._engine import TILE, TensorKind
from tiercel.errors import StartError, quote_text
from tiercel.models.cache import load_packed_model
from tiercel.models.checkpoint import Checkpoint
from tiercel.models.config import ModelConfig
from tiercel.models.devices import Device
from tiercel.models.files import read_json
from tiercel.models.memory_plan import DeviceMemory, MemoryPlan, plan_memory
from tiercel.models.packed_file import PackedModel
from tiercel.models.precision import measure_weights
from tiercel.models.row_sources import FloatArray
from tiercel.models.tensor_table import TensorSpec, list_layer_matrices, list_tensors
from tiercel.models.vision.gemma4_tower import Gemma4Tower
from tiercel.models.vision.mmproj_tensors import has_mmproj_tensors, rename_mmproj_tensors
from tiercel.models.vision.processor import ImageTile
from tiercel.models.vision.qwen_tower import Qwen3VlTower, Qwen35Tower
from tiercel.models.vision.siglip_towers import Gemma3Tower, Idefics3Tower
from tiercel.models.vision.tower import VisionTower, list_patches_by_token
from tiercel.settings import MIB, Settings

_TOWERS: dict[str, type[VisionTower]] = {
    "idefics3": Idefics3Tower,
    "smolvlm": Idefics3Tower,
    "qwen3_5": Qwen35Tower,
    "qwen3_5_moe": Qwen35Tower,
    "qwen3_vl": Qwen3VlTower,
    "gemma3": Gemma3Tower,
    "gemma4": Gemma4Tower,
}
# The patches that one operation processes. On the CPU, a block's activations stay in the cache.
_CPU_BLOCK_ROWS, _GPU_BLOCK_ROWS = 256, 4096
_GPU_OVERHEAD_BYTES = 384 * MIB  # graphs, attention's partial results, cuBLASLt and rounding


class _ModelType(msgspec.Struct):
    model_type: str = ""


@dataclass(frozen=True)
class VisionPlan:
    tower: VisionTower
    config: ModelConfig
    max_patch_count: int  # of one tile
    block_rows: int
    memory_bytes: int  # of the device, for the weights and the buffers

    def check_tensors(self, directory: Path) -> None:
        """Raise StartError if the checkpoint in `directory` has none of the encoder's tensors."""
        checkpoint, prefix = Checkpoint(directory), self.tower.tensor_prefix
        has_tower_tensors = any(name.startswith(prefix) for name in checkpoint.tensors)
        if not (has_tower_tensors or has_mmproj_tensors(checkpoint)):
            raise StartError(f"the checkpoint has no tensors named {prefix}*")

    def convert_tensors(self, checkpoint: Checkpoint) -> None:
        if has_mmproj_tensors(checkpoint):
            rename_mmproj_tensors(checkpoint, self.config)
            self.tower.restore_mmproj_tensors(checkpoint)
        self.tower.convert_tensors(checkpoint)


def plan_vision_encoder(
    directory: Path, precision: str, max_patch_count: int, *, on_gpu: bool
) -> VisionPlan:
    """Reads only config.json. Raises StartError if the encoder is not supported."""
    path = directory / "config.json"
    model_type = read_json(path, _ModelType).model_type
    if model_type not in _TOWERS:
        raise StartError(f"the vision encoder of {quote_text(model_type)} is not supported")
    tower = read_json(path, _TOWERS[model_type])
    config = tower.build_config()
    formats = {
        spec.name: _select_format(spec, precision)
        for spec in list_tensors(config)
        if spec.kind in (TensorKind.MATRIX, TensorKind.EMBEDDING)
    }
    config = replace(config, formats=formats, use_16bit_keys=precision == "bf16")
    max_block_rows = _GPU_BLOCK_ROWS if on_gpu else _CPU_BLOCK_ROWS
    block_rows = min(max_block_rows, 1 << (max_patch_count - 1).bit_length())
    memory_bytes = _estimate_memory(config, max_patch_count, block_rows, on_gpu)
    return VisionPlan(tower, config, max_patch_count, block_rows, memory_bytes)


def plan_text_memory(
    plan: VisionPlan, text_config: ModelConfig, settings: Settings, memory: DeviceMemory
) -> MemoryPlan:
    """Plan the text model in the memory that the encoder leaves. Raises as plan_memory() does."""
    memory = dataclasses.replace(memory, available_bytes=memory.available_bytes - plan.memory_bytes)
    if text_config.images.bidirectional_layers != "none":  # A tile must fit in one step.
        assert plan.config.vision
        tile_tokens = plan.max_patch_count // plan.config.vision.merge_size**2
        settings = replace(settings, step_tokens=max(settings.step_tokens, tile_tokens))
    return plan_memory(text_config, settings, memory)


def _select_format(spec: TensorSpec, precision: str) -> str:
    """The encoder is compute-bound, so q4 would be less accurate than q8 and no faster."""
    if spec.kind is TensorKind.EMBEDDING:
        return "F32"
    # The patch projection and the mergers are small, and their errors are not averaged out.
    is_small = spec.role == "patch_proj" or spec.role.startswith("merger_")
    return "bf16" if precision == "bf16" or is_small else "q8"


def _estimate_memory(config: ModelConfig, patch_count: int, block_rows: int, on_gpu: bool) -> int:
    shapes = {spec.role: (spec.rows, spec.columns) for spec in list_layer_matrices(config)}
    # The residual and the QKV. On the CPU, the patches and their position embeddings count too.
    patch_floats = config.hidden_size + shapes["qkv_proj"][0]
    patch_floats += 0 if on_gpu else 2 * sum(shapes["patch_proj"])
    # Every matrix's input and output, and as much again for the backend's scratch memory.
    block_floats = 2 * sum(map(sum, shapes.values()))
    # Packing may select 16-bit keys.
    layout = _engine.KvCacheLayout(replace(config, use_16bit_keys=True))
    weights = measure_weights(config)
    return (
        weights.matrix_bytes
        + (_GPU_OVERHEAD_BYTES if on_gpu else weights.table_bytes)
        + 4 * (patch_floats * (patch_count + block_rows) + block_floats * block_rows)
        + -(-patch_count // TILE) * layout.get_page_bytes(on_gpu=on_gpu)
    )


class VisionEncoder:
    def __init__(
        self, device: _engine.Processor | _engine.Gpu, plan: VisionPlan, packed: PackedModel
    ) -> None:
        self.key, self.weights_file = packed.key, packed.file
        self._tower = plan.tower
        self._position_table = np.frombuffer(
            packed.tensors["position_embeddings"], np.float32
        ).reshape(-1, packed.config.hidden_size)
        self._encoder = _engine.VisionEncoder(
            device,
            packed.config,
            packed.tensors,
            max_patch_count=plan.max_patch_count,
            block_rows=plan.block_rows,
        )

    def encode_tile(self, tile: ImageTile) -> FloatArray:
        """Return each token's embedding, followed in its row by any DeepStack embeddings.

        It blocks, mostly without the GIL. The result depends on nothing but `tile`. Raises
        ValueError if the encoder cannot take the tile's shape.
        """
        tower, rows, columns = self._tower, tile.rows, tile.columns
        order = list_patches_by_token(rows, columns, self._encoder.merge_size)
        coordinates = np.divmod(order, columns)
        positions = tower.compute_position_embeddings(self._position_table, rows, columns)
        positions = positions[coordinates]
        patches = tile.patches if tower.has_grouped_patches else tile.patches[order]
        return self._encoder.encode_patches(
            tower.scale_patches(patches), positions, np.stack(coordinates, axis=1)
        )


def load_vision_encoder(
    device: Device, source: str, directory: Path, plan: VisionPlan
) -> VisionEncoder:
    """Pack the weights unless they are cached, and upload them. Raises StartError."""
    packed = load_packed_model(
        device.cpu,
        source,
        directory,
        plan.config,
        device.settings.get_cache_directory(),
        convert_tensors=plan.convert_tensors,
    )
    try:
        return VisionEncoder(device.handle, plan, packed)
    except (ValueError, MemoryError, RuntimeError) as error:
        raise StartError(f"cannot load the vision encoder: {error}") from None
