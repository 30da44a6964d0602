"""Real and random models, and transformers as their reference."""

import json
import shutil
from functools import cache
from pydoc_data.topics import topics

import numpy as np

from tiercel.models.source import resolve_model_directory

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEDIUM_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER_MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
MODERNBERT_MODEL = "answerdotai/ModernBERT-base"

# Technical prose that ships with every Python installation.
SAMPLE_TEXT = topics["execmodel"] + topics["objects"]


@cache
def load_reference_tokenizer(source=SMALL_MODEL):
    """Follow tokenizer.json. AutoTokenizer would drop the digit splitting in SmolLM2's file."""
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(resolve_model_directory(str(source)))


def load_reference_model(source):
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(
        resolve_model_directory(str(source)), dtype=torch.float32
    )


def compute_reference_logits(model, tokens):
    import torch

    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def log_softmax(logits):
    shifted = np.asarray(logits, np.float64) - np.max(logits, axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def compute_mean_kl(reference, logits):
    p, q = log_softmax(reference), log_softmax(logits)
    return float((np.exp(p) * (p - q)).sum(axis=-1).mean())


def save_random_lora(base, directory, seed=0, **options):
    """Save a random adapter, and return the base model with it applied by peft."""
    import peft
    import torch

    torch.manual_seed(seed)
    config = {"r": 6, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False}
    model = peft.get_peft_model(load_reference_model(base), peft.LoraConfig(**config | options))
    model.save_pretrained(directory)
    return model.eval()


def copy_with_config(source, destination, fields):
    shutil.copytree(source, destination, dirs_exist_ok=True)
    config = json.loads((source / "config.json").read_text())
    (destination / "config.json").write_text(json.dumps(config | fields))
    return destination


def randomize_weights(model):
    """Give each matrix outputs of about unit variance, and randomize norm weights and biases."""
    import torch

    torch.manual_seed(0)
    norm_mean = 0.0 if "gemma" in model.config.model_type else 1.0  # Gemma's norms add 1.
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.dim() == 2:
                weight.normal_(std=weight.shape[0 if ".c_" in name else 1] ** -0.5)
            elif weight.dim() == 3:  # stacked experts
                is_transposed = model.config.model_type == "gpt_oss"
                weight.normal_(std=weight.shape[1 if is_transposed else 2] ** -0.5)
            elif name.endswith("sinks"):  # comparable to the sum of a window's exponentials
                weight.normal_(mean=3, std=2)
            else:
                weight.normal_(mean=norm_mean * name.endswith("weight"), std=0.3)
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.normal_(std=0.1)
    return model


def save_random_llama(directory, *, edit=None, tokenizer=True, **overrides):
    """Save a small model, by default with SmolLM2's tokenizer. `edit` may modify its weights."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    config = {
        "vocab_size": 49152,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "tie_word_embeddings": True,
    }
    model = randomize_weights(LlamaForCausalLM(LlamaConfig(**config | overrides)))
    with torch.no_grad():
        if edit:
            edit(model)
    model.bfloat16().save_pretrained(directory)
    for name in ("tokenizer.json", "tokenizer_config.json") if tokenizer else ():
        shutil.copy(resolve_model_directory(SMALL_MODEL) / name, directory / name)
    return directory
