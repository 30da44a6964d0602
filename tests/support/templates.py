"""Chat templates of real models, as the trl package ships them."""

import json
from importlib.metadata import distribution
from pathlib import Path

import tokenizers
from huggingface_hub import hf_hub_download

from tests.support.models import SMALL_MODEL
from tiercel.models.source import resolve_model_directory

GRANITE_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def read_template(name):
    """Read the file without importing trl, which would import PyTorch."""
    if name == "granite":  # trl has no Granite template.
        config = Path(hf_hub_download(GRANITE_MODEL, "tokenizer_config.json")).read_text()
        return json.loads(config)["chat_template"]
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()


def save_tokenizer(directory, added_tokens):
    """Save and return SmolLM2's tokenizer, with `added_tokens` that are not marked as special."""
    tokenizer = tokenizers.Tokenizer.from_file(
        str(resolve_model_directory(SMALL_MODEL) / "tokenizer.json")
    )
    tokenizer.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in added_tokens])
    tokenizer.save(str(directory / "tokenizer.json"))
    return tokenizer
