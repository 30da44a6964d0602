"""The benchmarked model's files, tokenizer, chat template and arithmetic cost per token."""

import json
from pathlib import Path

from huggingface_hub import snapshot_download
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from tiercel._engine import TensorKind
from tiercel.models.architectures import read_model_config
from tiercel.models.config import AttentionConfig, MoeConfig
from tiercel.models.tensor_table import list_tensors

Messages = list[dict[str, str]]


class ModelInfo:
    def __init__(self, name: str, directory: Path | None = None) -> None:
        """`directory` defaults to the path or the Hub repository that `name` identifies."""
        self.name = name
        self.directory = directory or Path(name)
        if not self.directory.is_dir():
            patterns = ["*.json", "*.jinja", "*.txt", "tokenizer.model", "model*.safetensors"]
            self.directory = Path(snapshot_download(name, allow_patterns=patterns))
        self._tokenizer = Tokenizer.from_file(str(self.directory / "tokenizer.json"))
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()

        tokenizer_config = json.loads((self.directory / "tokenizer_config.json").read_bytes())
        template_file = self.directory / "chat_template.jinja"
        self._template = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        ).from_string(
            template_file.read_text()
            if template_file.exists()
            else tokenizer_config.get("chat_template", ""),
            globals={key: tokenizer_config.get(key) or "" for key in ("bos_token", "eos_token")},
        )

        self._config = read_model_config(self.directory)
        self._matrices = [s for s in list_tensors(self._config) if s.kind is TensorKind.MATRIX]
        # The weights that one token is multiplied with, with and without lm_head.
        self.weight_count = self.count_step_weights(token_count=1)
        lm_head_count = sum(s.rows * s.columns for s in self._matrices if s.role == "lm_head")
        self.layer_weight_count = self.weight_count - lm_head_count
        mixers = [layer.mixer for layer in self._config.layers]
        attentions = [mixer for mixer in mixers if isinstance(mixer, AttentionConfig)]
        self.attention_ops_per_position = sum(4 * a.query_heads * a.head_size for a in attentions)
        self.kv_elements_per_position = sum(2 * a.kv_heads * a.head_size for a in attentions)

    def count_step_weights(self, token_count: int) -> float:
        """Return the expected number of weights that a step with `token_count` tokens reads.

        Each token is assumed to select its experts uniformly and independently.
        """
        total = 0.0
        for spec in self._matrices:
            read_probability, mlp = 1.0, self._config.layers[spec.layer_index or 0].mlp
            if spec.expert_index is not None and isinstance(mlp, MoeConfig):
                active_fraction = mlp.router.experts_per_token / mlp.router.expert_count
                read_probability = 1 - (1 - active_fraction) ** token_count
            total += read_probability * spec.columns * sum(source.rows for source in spec.sources)
        return total

    def encode_chat(self, messages: Messages) -> list[int]:
        text = self._template.render(messages=messages, add_generation_prompt=True)
        return self.encode_text(text)

    def encode_text(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def count_tokens(self, text: str) -> int:
        return len(self._tokenizer.encode(text))

    def truncate_text(self, text: str, token_count: int) -> str:
        offsets = self._tokenizer.encode(text, add_special_tokens=False).offsets
        return text[: offsets[token_count - 1][1]]
