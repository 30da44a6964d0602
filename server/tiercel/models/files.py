"""Reads the files of a model directory."""

import codecs
import io
import json  # Configs may hold NaN and Infinity, which msgspec rejects.
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec

from tiercel.errors import StartError
from tiercel.models.gguf_index import read_gguf_index

T = TypeVar("T")

SINGLE_WEIGHT_FILE, SHARD_INDEX_FILE = "model.safetensors", "model.safetensors.index.json"


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes().removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise StartError(f"cannot read {path}: {error.strerror}") from None


def read_text(path: Path) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(read_bytes(path)), "utf-8").read()
    except UnicodeDecodeError:
        raise StartError(f"{path} is not UTF-8 text") from None


def read_json(path: Path, schema: type[T], *, optional: bool = False) -> T:
    """Parse and validate a JSON file. A missing `optional` file is treated as `{}`."""
    try:
        text = "{}" if optional and not path.exists() else read_text(path)
        return msgspec.convert(json.loads(text), schema)
    except ValueError as error:
        raise StartError(f"{path} is not valid: {error}") from None


def require_values(config: object, **supported_values: object) -> None:
    """Raise StartError if a field of `config` differs from its supported value."""
    for name, value in supported_values.items():
        if getattr(config, name) != value:
            raise StartError(f"{name} {getattr(config, name)!r} is not supported")


class _ShardIndex(msgspec.Struct):
    weight_map: dict[str, str]


def get_file_identity(path: Path) -> str:
    """Return a string that changes whenever the file is modified or replaced."""
    status = path.stat()
    return f"{path.resolve()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def list_weight_files(directory: Path) -> list[Path]:
    if gguf_index := read_gguf_index(directory):
        return list(map(Path, gguf_index.files))
    names = select_weight_files(directory, lambda name: (directory / name).is_file())
    return [directory / name for name in names]


def select_weight_files(directory: Path, has_file: Callable[[str], bool]) -> list[str]:
    """Return the names of the safetensors files. Only their index has to be in `directory`."""
    index_path, shards = directory / SHARD_INDEX_FILE, []
    if index_path.exists():
        shards = sorted(set(read_json(index_path, _ShardIndex).weight_map.values()))
    if has_file(SINGLE_WEIGHT_FILE):
        # An index that lists it adds optional parts, such as an MTP head. Any other is stale.
        is_listed = SINGLE_WEIGHT_FILE in shards
        return list(filter(has_file, shards)) if is_listed else [SINGLE_WEIGHT_FILE]
    if not shards:
        raise StartError(f"{directory} has no model.safetensors; other formats are not supported")
    for shard in shards:
        if not has_file(shard):
            raise StartError(f"{index_path} lists the shard {shard!r}, which is missing")
    return shards
