"""Reads part of a file on the Hub."""

import io
from collections.abc import Iterator
from typing import BinaryIO

from huggingface_hub import constants
from huggingface_hub.utils import (  # type: ignore[attr-defined]  # It exports them lazily.
    build_hf_headers,
    hf_raise_for_status,
    http_stream_backoff,
)

from tiercel.errors import StartError


def read_range(url: str, start: int, end: int) -> bytes:
    output = io.BytesIO()
    copy_range(url, start, end, output)
    return output.getvalue()


def copy_range(url: str, start: int, end: int, output: BinaryIO) -> None:
    output.writelines(iter_range(url, start, end))


def iter_range(url: str, start: int, end: int) -> Iterator[bytes]:
    headers = build_hf_headers(headers={"Range": f"bytes={start}-{end - 1}"})
    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    with http_stream_backoff("GET", url, headers=headers, timeout=timeout) as response:
        hf_raise_for_status(response)
        offset = start if response.status_code == 206 else 0  # A mirror may ignore Range.
        for chunk in response.iter_bytes():
            yield chunk[max(start - offset, 0) : end - offset]
            offset += len(chunk)
            if offset >= end:
                return
    raise StartError(f"the download ended at byte {offset}, before byte {end}")
