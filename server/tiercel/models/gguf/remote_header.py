"""Copies the header of a GGUF file on the Hub to a sparse local file, without its weights."""

from functools import partial
from pathlib import Path

from huggingface_hub import get_hf_file_metadata

from tiercel.models.gguf.header import read_header
from tiercel.models.remote_file import copy_range, read_range


def download_header(url: str, output_path: Path) -> None:
    """Write a file of the original's size, in which the weights read as zeros."""
    file_size = get_hf_file_metadata(url).size or 0
    header = read_header(url, file_size, partial(read_range, url))
    with output_path.open("wb") as output:
        output.write(header.data)
        for name, tensor in header.tensors.items():
            if name.startswith("rope_"):  # The RoPE factors are part of the config.
                output.seek(tensor.offset)
                copy_range(url, tensor.offset, tensor.offset + tensor.size, output)
        output.truncate(file_size)
