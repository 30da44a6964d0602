"""The cache of packed weights, keyed by the checkpoint's content and the packed format."""

import hashlib
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import msgspec

from tiercel._engine import Processor
from tiercel.errors import StartError
from tiercel.models.config import ModelConfig
from tiercel.models.files import get_file_identity, list_weight_files
from tiercel.models.gguf_index import read_gguf_index
from tiercel.models.load_context import get_load_context
from tiercel.models.packed_file import (
    Manifest,
    PackedModel,
    get_stamp_path,
    read_manifest,
    read_packed_file,
    write_packed_file,
)
from tiercel.models.precision import get_precision, widen_formats

if TYPE_CHECKING:
    from tiercel.models.checkpoint import Checkpoint
    from tiercel.models.lora_checkpoint import LoraCheckpoint

Stage = TypeVar("Stage")

_FORMAT_VERSION = 11  # Increment it whenever the packed bytes or the tensor names change.


def load_packed_model(
    cpu: Processor,
    source: str,
    directory: Path,
    config: ModelConfig,
    cache_directory: Path,
    merged_lora: "LoraCheckpoint | None" = None,
    convert_tensors: "Callable[[Checkpoint], None] | None" = None,
) -> PackedModel:
    """Map the packed form of the checkpoint in `directory`, packing it first on a cache miss.

    `convert_tensors` rewrites the checkpoint's index, for tensors that packing cannot read as is.
    """
    files = list_weight_files(directory)
    lora_digest = merged_lora.digest if merged_lora else ""
    try:
        # Hashing gigabytes takes seconds, so a symlink caches the result for unchanged files.
        link_key = _compute_key(config, [*map(get_file_identity, files), lora_digest])
        link = cache_directory / "links" / link_key
        if model := read_packed_file(link.resolve()):
            return model
        from filelock import FileLock

        link.parent.mkdir(parents=True, exist_ok=True)
        content_key = _compute_key(config, [*map(_hash_file, files), lora_digest])
        path = cache_directory / f"{content_key}.packed"
        with FileLock(path.with_suffix(".lock")):
            while not (model := read_packed_file(path)):
                _pack_checkpoint(cpu, source, directory, config, merged_lora, convert_tensors, path)
            link.unlink(missing_ok=True)
            link.symlink_to(Path("..", path.name))
        return model
    except OSError as error:
        failed_path = error.filename or cache_directory
        raise StartError(f"cannot pack the weights: {error.strerror}: {failed_path}") from None


def _pack_checkpoint(
    cpu: Processor,
    source: str,
    directory: Path,
    config: ModelConfig,
    merged_lora: "LoraCheckpoint | None",
    convert_tensors: "Callable[[Checkpoint], None] | None",
    output_path: Path,
) -> None:
    from rich.console import Console
    from rich.progress import track

    from tiercel.models.checkpoint import Checkpoint
    from tiercel.models.packing import Packer

    checkpoint = Checkpoint(directory)
    if convert_tensors:
        convert_tensors(checkpoint)

    def find_grid_format(source_names: list[str]) -> str | None:
        # Rounding a merged matrix to the checkpoint's grid would erase most of the LoRA update.
        is_merged = merged_lora is not None and any(map(merged_lora.has_update, source_names))
        return (
            grid.format if not is_merged and (grid := checkpoint.find_grid(source_names)) else None
        )

    if config.checkpoint.quantization or merged_lora:
        config = widen_formats(config, find_grid_format)
    packer = Packer(cpu, checkpoint, config, merged_lora)
    all_stages = packer.list_stages()
    stages = track(
        _report_progress(all_stages),
        "Packing weights",
        total=len(all_stages),
        console=Console(stderr=True),
        transient=True,
        disable=not sys.stderr.isatty(),  # With FORCE_COLOR, rich would draw into a JSON log.
    )
    chunks = ((name, array.ravel().view("u1").data) for stage in stages for name, array in stage)
    write_packed_file(output_path, chunks, lambda: Manifest(source, packer.get_packed_config()))


def _report_progress(stages: list[Stage]) -> Iterator[Stage]:
    context = get_load_context()
    for index, stage in enumerate(stages):
        context.progress = "packing", index / len(stages)
        yield stage


class CacheEntry(NamedTuple):
    """The field names are those of `tiercel cache --json`."""

    path: Path
    source: str  # "" if this release cannot read the file
    precision: str
    size: int  # in bytes
    used: float  # the Unix time of the last load

    def remove_files(self) -> None:
        """Delete the entry. A server that has mapped the file keeps its pages until it stops."""
        self.path.unlink(missing_ok=True)
        get_stamp_path(self.path).unlink(missing_ok=True)


def list_cache_entries(cache_directory: Path) -> Iterator[CacheEntry]:
    for path in sorted([*cache_directory.glob("*.packed"), *cache_directory.glob("*.partial")]):
        source = precision = ""
        if mapped := read_manifest(path):
            _, manifest = mapped
            source, precision = manifest.source, get_precision(manifest.config)
        stamp_path = get_stamp_path(path)
        last_used = (stamp_path if stamp_path.exists() else path).stat().st_mtime
        yield CacheEntry(path, source, precision, path.stat().st_size, last_used)


def remove_stale_entries(cache_directory: Path) -> None:
    """Remove the symlinks and the unpacked GGUF metadata whose target files no longer exist."""
    for link in cache_directory.glob("links/*"):
        if not link.exists():
            link.unlink()
    for directory in cache_directory.glob("gguf/*"):
        if (index := read_gguf_index(directory)) and not Path(index.files[0]).exists():
            shutil.rmtree(directory)


def _compute_key(config: ModelConfig, identifiers: Iterable[str]) -> str:
    encoded = msgspec.json.encode([_FORMAT_VERSION, config, *identifiers])
    return hashlib.sha256(encoded).hexdigest()[:32]


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
