"""A model with the dimensions of Qwen3.5-0.8B and random weights, which every server can load.

Its chat template and its first 151,643 tokens are Qwen's, from the test data of llama.cpp. Filler
words extend the vocabulary to the real size. It has no vision encoder and no MTP head.
"""

from pathlib import Path
from typing import Any

import gguf
import torch
import transformers

from bench.baselines import llama_cpp
from bench.baselines.common import CACHE_DIRECTORY
from bench.cases import RANDOM_HYBRID_MODEL

_CONFIG_FIELDS: dict[str, Any] = {
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "full_attention_interval": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "max_position_embeddings": 262144,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10_000_000,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
}
_SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_MARKUP_TOKENS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
# With this standard deviation, a few tokens hold most of the probability, as in a trained model.
# A flat distribution would make top_p sort the whole vocabulary, and time the samplers instead.
_LOGIT_DEVIATION = 6


def create_random_hybrid_model() -> Path:
    """Return the model's directory, which is cached."""
    directory = CACHE_DIRECTORY / RANDOM_HYBRID_MODEL
    if not directory.exists():
        partial_directory, tokenizer = directory.with_name("random.part"), _build_tokenizer()
        tokenizer.save_pretrained(partial_directory)
        _build_model(tokenizer).save_pretrained(partial_directory)
        partial_directory.rename(directory)
    return directory


def _build_tokenizer() -> Any:
    data_directory = llama_cpp.download_source() / "models"
    fields = gguf.GGUFReader(data_directory / "ggml-vocab-qwen35.gguf").fields
    tokens, merges = (fields[f"tokenizer.ggml.{name}"].contents() for name in ("tokens", "merges"))
    tokens = tokens[: tokens.index("<|endoftext|>")]
    filler_count = _CONFIG_FIELDS["vocab_size"] - len(tokens + _SPECIAL_TOKENS + _MARKUP_TOKENS)
    tokens += [f"Ġw{index}" for index in range(filler_count)] + _SPECIAL_TOKENS
    tokenizer = transformers.Qwen3_5Tokenizer(
        {token: token_id for token_id, token in enumerate(tokens)},
        [tuple(merge.split(" ")) for merge in merges],  # type: ignore[misc]
        eos_token="<|im_end|>",
        extra_special_tokens=["<|im_start|>"],
        chat_template=(data_directory / "templates/Qwen3.5-4B.jinja").read_text(),
    )
    tokenizer.add_tokens(_MARKUP_TOKENS)
    return tokenizer


@torch.no_grad()
def _build_model(tokenizer: Any) -> Any:
    torch.manual_seed(0)
    config = transformers.Qwen3_5TextConfig(**_CONFIG_FIELDS, eos_token_id=tokenizer.eos_token_id)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)  # type: ignore[no-untyped-call]
    norm_weight = _LOGIT_DEVIATION / (config.initializer_range * config.hidden_size**0.5)
    model.model.norm.weight.fill_(norm_weight - 1)  # The norm adds 1 to its weight.
    # Markup and incomplete characters get small logits, so that each sampled token is plain text.
    texts = tokenizer.backend_tokenizer.decode_batch([[index] for index in range(len(tokenizer))])
    unsampled_ids = [index for index, text in enumerate(texts) if "\ufffd" in text]
    model.lm_head.weight[[*unsampled_ids, *tokenizer.added_tokens_decoder]] /= 4
    return model
