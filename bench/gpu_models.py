"""Saves and packs the random-weight models of bench.gpu, unless the directory has them already."""

import argparse
import os
import shutil
from pathlib import Path

import torch

from bench.random_models import SHAPES, save_random_model

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # for PyTorch; the emulator has no CUDA
DEFAULT_SHAPES = ["Llama-3.1-8B", "Llama-3.2-1B"]


def save_checkpoint(shape: str, models_directory: Path) -> Path:
    directory = models_directory / shape
    if not directory.exists():
        partial_directory = models_directory / f"{shape}.partial"
        shutil.rmtree(partial_directory, ignore_errors=True)
        save_random_model(shape, partial_directory, DEVICE)
        partial_directory.rename(directory)
        torch.cuda.empty_cache()
    return directory


def pack_checkpoint(directory: Path, precision: str, thread_count: int) -> None:
    """Pack the checkpoint for a server whose `--cache` is `directory`."""
    # `make gpu-check` saves the checkpoints while it builds Tiercel, so these cannot be global.
    from tiercel import _engine
    from tiercel.models.architectures import read_model_config
    from tiercel.models.cache import load_packed_model

    config = read_model_config(directory, precision)
    load_packed_model(_engine.Processor(thread_count), str(directory), directory, config, directory)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_models", description=__doc__)
    parser.add_argument("action", choices=["save", "pack"])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=DEFAULT_SHAPES)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    arguments = parser.parse_args()
    for shape in arguments.shapes:
        directory = save_checkpoint(shape, arguments.directory)
        if arguments.action == "pack":
            pack_checkpoint(directory, "auto", arguments.threads)
        print(f"{shape} is in {directory}")


if __name__ == "__main__":
    main()
