"""Reads the JSONL input of a batch, in memory that does not grow with the number of lines."""

import codecs
import hashlib
import itertools
import json
import re
import sqlite3
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec

from tiercel.api.http.request import parse_json
from tiercel.errors import ApiError, quote_text
from tiercel.rpc.control import ModelSelector
from tiercel.settings import MIB

_CustomId = Annotated[str, msgspec.Meta(min_length=1, max_length=512)]
_LINE_CONTENT = re.compile(rb"\S[^\n]*")


class _LineIdentity(msgspec.Struct):
    custom_id: _CustomId


class _LineFields(msgspec.Struct):
    url: str
    body: msgspec.Raw
    method: Literal["POST"] = "POST"


@dataclass(slots=True)
class InputLine:
    index: int  # among the lines that are not blank, from 0
    number: int  # as an editor shows it
    custom_id: str | None = None
    url: str = ""
    body: bytes = b""  # JSON
    error: ApiError | None = None  # why the line is not a request

    def read_model_name(self) -> str | None:
        """Return None if the body has no valid `model`."""
        try:
            return parse_json(self.body, ModelSelector).model
        except ApiError:
            return None


class RequestBitmap:
    """A set of values of `InputLine.index`."""

    def __init__(self, data: bytes = b"") -> None:
        self.data = bytearray(data)

    def add(self, index: int) -> None:
        self.data += bytes(max(0, index // 8 + 1 - len(self.data)))
        self.data[index // 8] |= 1 << index % 8

    def __contains__(self, index: int) -> bool:
        return index // 8 < len(self.data) and bool(self.data[index // 8] >> index % 8 & 1)


def iter_input_lines(
    chunks: Iterable[bytes], endpoints: Collection[str], max_line_mib: int
) -> Iterator[InputLine]:
    """Yield each line of the file that is not blank. Its `url` must be one of `endpoints`."""
    # This temporary database moves to disk when it exceeds its page cache.
    with closing(sqlite3.connect("")) as seen_ids:
        seen_ids.execute("CREATE TABLE ids (digest PRIMARY KEY, line_number) WITHOUT ROWID")
        for index, (number, data) in enumerate(split_lines(chunks, max_line_mib * MIB)):
            line = InputLine(index, number)
            try:
                if len(data) > max_line_mib * MIB:
                    message = f"The line exceeds the limit of {max_line_mib} MiB."
                    raise ApiError(413, message, "request_too_large")
                if data.startswith(b"["):
                    message = "Expected JSON Lines, with one object on each line, not a JSON array."
                    raise ApiError.invalid(message)
                line.custom_id = parse_json(data, _LineIdentity).custom_id
                _check_unique_id(seen_ids, line.custom_id, number)
                fields = parse_json(data, _LineFields)
                if fields.url not in endpoints:
                    message = f"'url' ({quote_text(fields.url)}) must be {' or '.join(endpoints)}."
                    raise ApiError.invalid(message, "url", "invalid_url")
                line.url, line.body = fields.url, bytes(fields.body)
            except ApiError as error:
                line.error = error.with_traceback(None)
                error.code = error.code or "invalid_json_line"
            yield line


def split_lines(chunks: Iterable[bytes], max_bytes: int) -> Iterator[tuple[int, bytes]]:
    """Yield the number and the UTF-8 content of each line that is not blank.

    A line of more than `max_bytes` is truncated, but stays longer than that.
    """
    line_number, pending = 1, bytearray()
    for chunk in itertools.chain(_convert_to_utf8(chunks), [b"\n"]):
        if not (end := chunk.rfind(b"\n") + 1):
            pending += chunk if len(pending) <= max_bytes else b""
            continue
        pending += chunk[:end]
        lines, pending, position = pending, bytearray(chunk[end:]), 0
        for match in _LINE_CONTENT.finditer(lines):
            line_number += lines.count(b"\n", position, match.start())
            position = match.end()
            # Concatenated files have a byte-order mark at the start of each.
            content = bytes(match[0]).removeprefix(codecs.BOM_UTF8)
            if content and not content.isspace():
                yield line_number, content
        line_number += lines.count(b"\n", position)


def _convert_to_utf8(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Detect UTF-16, which Windows PowerShell writes, and UTF-32 from the first chunk."""
    remaining = iter(chunks)
    first_chunk = next(remaining, b"")
    chunks, encoding = itertools.chain([first_chunk], remaining), json.detect_encoding(first_chunk)
    if encoding.startswith("utf-8"):  # Invalid bytes fail only their own line.
        return chunks
    return map(str.encode, codecs.iterdecode(chunks, encoding, errors="replace"))


def _check_unique_id(seen_ids: sqlite3.Connection, custom_id: str, line_number: int) -> None:
    digest = hashlib.blake2b(custom_id.encode(), digest_size=16).digest()
    if seen_ids.execute("INSERT OR IGNORE INTO ids VALUES (?, ?)", (digest, line_number)).rowcount:
        return
    query = "SELECT line_number FROM ids WHERE digest = ?"
    [first_number] = seen_ids.execute(query, (digest,)).fetchone()
    message = f"'custom_id' ({quote_text(custom_id)}) is already used by line {first_number}."
    raise ApiError.invalid(message, "custom_id", "duplicate_custom_id")
