"""Finds unsupported quantization that only a safetensors file's header shows, before the download.

The Hub client's own header reader would download the whole file from a mirror that ignores Range.
"""

from collections.abc import Callable

from tiercel.errors import StartError, quote_text
from tiercel.models.remote_file import read_range
from tiercel.models.safetensors_index import (
    FLOAT_DTYPES,
    HEADER_LENGTH_BYTES,
    READABLE_DTYPES,
    parse_header,
)

_MAX_HEADER_BYTES = 100_000_000  # the limit of the safetensors library
_CODES_SUFFIXES = (".weight", ".qweight", ".W_q", "_proj", "_packed", "_blocks")


def validate_remote_tensors(
    url: str, is_required: Callable[[str], bool], has_quantization_config: bool
) -> None:
    """Raise StartError if the file at `url` has weights that the config's scheme cannot read.

    Only the tensors whose name satisfies `is_required` are checked.
    """
    length = int.from_bytes(read_range(url, 0, HEADER_LENGTH_BYTES), "little")
    try:
        if not 0 < length <= _MAX_HEADER_BYTES:
            raise ValueError(f"its header has {length} bytes")
        entries = parse_header(read_range(url, HEADER_LENGTH_BYTES, HEADER_LENGTH_BYTES + length))
    except ValueError as error:
        raise StartError(f"{url.rpartition('/')[2]} is damaged: {error}") from None
    for name, entry in entries.items():
        if not is_required(name):
            continue
        if name.endswith(".pre_quant_scale"):
            raise StartError(f"{quote_text(name)} scales the input, which is not supported")
        if not name.endswith(_CODES_SUFFIXES) or entry.dtype in FLOAT_DTYPES:
            continue
        description = f"{quote_text(name)} has dtype {quote_text(entry.dtype)}"
        if entry.dtype not in READABLE_DTYPES:
            raise StartError(f"{description}, which is not supported")
        if not has_quantization_config:
            raise StartError(f"{description}, but config.json has no quantization_config")
