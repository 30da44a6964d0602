"""The first layers of SmolLM2-360M with a longer context, for prompts that the model cannot take.

Its text is meaningless. Each layer does the same work as in the whole model, and with few layers a
baseline prefills 32,000 tokens in minutes.
"""

from pathlib import Path

import torch
import transformers

from bench.baselines.common import CACHE_DIRECTORY
from bench.cases import MEDIUM_MODEL, TRUNCATED_MODEL


def create_truncated_model() -> Path:
    """Return the model's directory, which is cached."""
    directory = CACHE_DIRECTORY / TRUNCATED_MODEL
    if not directory.exists():
        partial_directory, context = directory.with_name("truncated.part"), 32_768
        transformers.AutoTokenizer.from_pretrained(
            MEDIUM_MODEL, model_max_length=context
        ).save_pretrained(partial_directory)
        transformers.AutoModelForCausalLM.from_pretrained(
            MEDIUM_MODEL, dtype=torch.bfloat16, num_hidden_layers=4, max_position_embeddings=context
        ).save_pretrained(partial_directory)
        partial_directory.rename(directory)
    return directory
