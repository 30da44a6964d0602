"""Models with random weights, and a tokenizer that needs no download."""

from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_CONFIG_FIELDS = (
    "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads "
    "vocab_size tie_word_embeddings"
)
SHAPES = {
    "SmolLM2-360M": (32, 960, 2560, 15, 5, 49152, True),
    "Llama-3.2-1B": (16, 2048, 8192, 32, 8, 128256, True),
    "Llama-3.1-8B": (32, 4096, 14336, 32, 8, 128256, False),
    "tiny": (1, 64, 64, 2, 1, 512, True),
}
# Shapes of other families, which only bench.gpu_profile runs. Their other dimensions are the
# defaults of each config class.
FAMILY_SHAPES: dict[str, tuple[str, str, dict[str, Any]]] = {
    "gpt-oss-20b": (
        "GptOssConfig",
        "GptOssForCausalLM",
        {
            "num_hidden_layers": 24,
            "num_local_experts": 32,
            "quantization_config": {"quant_method": "mxfp4"},
        },
    ),
    "Qwen3.5-9B": ("Qwen3_5TextConfig", "Qwen3_5ForCausalLM", {}),
    "Qwen3.5-35B-A3B": ("Qwen3_5MoeTextConfig", "Qwen3_5MoeForCausalLM", {}),
}


def make_config(name: str) -> Any:
    if name in FAMILY_SHAPES:
        class_name, architecture, overrides = FAMILY_SHAPES[name]
        return getattr(transformers, class_name)(
            **overrides, max_position_embeddings=65536, architectures=[architecture]
        )
    fields: dict[str, Any] = dict(zip(_CONFIG_FIELDS.split(), SHAPES[name], strict=True))
    return transformers.LlamaConfig(
        **fields, max_position_embeddings=65536, architectures=["LlamaForCausalLM"]
    )


def save_random_model(name: str, directory: Path, device: str) -> None:
    config = make_config(name)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)  # type: ignore[no-untyped-call]
    model.save_pretrained(directory)
    save_tokenizer(directory, config.vocab_size)


def save_tokenizer(directory: Path, vocab_size: int) -> None:
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens += [f"Ġw{token_id}" for token_id in range(vocab_size - len(tokens))]
    tokenizer = Tokenizer(
        models.BPE({token: token_id for token_id, token in enumerate(tokens)}, [])
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.save(str(directory / "tokenizer.json"))
