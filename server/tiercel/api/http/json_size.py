"""Rejects JSON that is much larger decoded than encoded: `{},` takes 70 bytes of memory."""

from array import array
from collections.abc import Iterator
from itertools import accumulate

from tiercel.errors import ApiError

MAX_NESTING = 200
MAX_VALUES = 2**22
MAX_STRUCTURES = 2**20  # objects, arrays and fields

_BLOCK_BYTES = 2**16
_DEPTH_DELTAS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # as signed bytes
_NON_BRACKET_BYTES = bytes(set(range(256)) - set(b"[{]}"))


def check_json_size(data: bytes) -> None:
    if len(data) <= MAX_STRUCTURES and data.count(b"[") + data.count(b"{") <= MAX_NESTING:
        return
    depth = value_count = structure_count = 0
    for syntax in _strip_strings(data):
        depth_deltas = syntax.translate(_DEPTH_DELTAS, _NON_BRACKET_BYTES)
        open_count = depth_deltas.count(1)
        value_count += syntax.count(b",")
        structure_count += open_count + syntax.count(b":")
        if max(accumulate(array("b", depth_deltas), initial=depth)) > MAX_NESTING:
            raise ApiError.invalid(
                f"The request's JSON is nested more than {MAX_NESTING} levels deep."
            )
        if value_count > MAX_VALUES:
            raise _make_too_large_error(f"{MAX_VALUES} values")
        if structure_count > MAX_STRUCTURES:
            raise _make_too_large_error(f"{MAX_STRUCTURES} objects, arrays and fields")
        depth += 2 * open_count - len(depth_deltas)


def _strip_strings(data: bytes) -> Iterator[bytes]:
    """Yield the bytes outside JSON strings, block by block, so that a check can stop early."""
    in_string, pending_backslash = 0, b""
    for offset in range(0, len(data), _BLOCK_BYTES):
        block = (pending_backslash + data[offset : offset + _BLOCK_BYTES]).replace(b"\\\\", b"")
        pending_backslash = b"\\" * block.endswith(b"\\")  # It escapes the next block's first byte.
        parts = block.replace(b'\\"', b"").split(b'"')
        yield b"".join(parts[in_string::2])
        in_string = (in_string + len(parts) - 1) % 2


def _make_too_large_error(limit_description: str) -> ApiError:
    return ApiError(
        413, f"The request's JSON has more than {limit_description}.", "request_too_large"
    )
