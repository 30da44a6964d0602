"""Pooling of hidden states into one vector, configured by a model's sentence-transformers files."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from tiercel._engine import Pooling
from tiercel.errors import StartError, quote_text
from tiercel.models.config import ClassifierConfig, ModelConfig, PositiveInt
from tiercel.models.files import read_json, require_values

_POOLING_MODES = {"cls": Pooling.FIRST, "mean": Pooling.MEAN, "lasttoken": Pooling.LAST}
_DENSE_ACTIVATIONS = ("Identity", "Tanh", "GELU", "SiLU")  # classes of torch.nn
_LAYER_NORM_EPSILON = 1e-5  # PyTorch's default, which the LayerNorm module keeps


class DenseLayerSpec(NamedTuple):
    directory: Path  # of the checkpoint
    name: str
    rows: int
    columns: int
    has_bias: bool
    activation: str


class LayerNormSpec(NamedTuple):
    directory: Path
    name: str
    size: int
    has_bias: bool
    epsilon: float


class LogitScoreSpec(NamedTuple):
    directory: Path
    config: ModelConfig
    true_token_id: int
    false_token_id: int | None


@dataclass
class Pooler:
    pooling: Pooling
    max_input_length: int
    dimensions: int
    normalize: bool = True
    is_reranker: bool = False  # If so, the output is one logit.
    default_prompt: str = ""
    prompts: dict[str, str] = field(default_factory=dict)  # by name
    pools_prompt: bool = True  # If not, the model excludes a prompt's tokens from pooling.
    lowercase: bool = False
    template_variables: dict[str, Any] | None = None  # None if inputs use no chat template
    layer_specs: list[DenseLayerSpec | LayerNormSpec | LogitScoreSpec] = field(default_factory=list)
    dense_layers: list[Callable[[bytes], bytes]] = field(default_factory=list)  # on float32 data

    def load_weights(self) -> None:
        for spec in self.layer_specs:
            from tiercel.models.dense_layer import DenseLayer, LayerNorm, LogitScoreLayer

            match spec:
                case DenseLayerSpec():
                    self.dense_layers.append(DenseLayer(*spec))
                case LayerNormSpec():
                    self.dense_layers.append(LayerNorm(*spec))
                case LogitScoreSpec():
                    self.dense_layers.append(LogitScoreLayer(*spec))

    def apply_dense_layers(self, pooled: bytes) -> bytes:
        for layer in self.dense_layers:
            pooled = layer(pooled)
        return pooled

    def add_dense_layer(
        self, directory: Path, name: str, rows: int, has_bias: bool, activation: str
    ) -> None:
        self.layer_specs.append(
            DenseLayerSpec(directory, name, rows, self.dimensions, has_bias, activation)
        )
        self.dimensions = rows

    def add_layer_norm(self, directory: Path, name: str, has_bias: bool, epsilon: float) -> None:
        self.layer_specs.append(LayerNormSpec(directory, name, self.dimensions, has_bias, epsilon))


class _ModuleEntry(msgspec.Struct):
    type: str
    path: str = ""


class _ProcessingOptions(msgspec.Struct):
    chat_template: dict[str, Any] = {}


class _SentenceBertConfig(msgspec.Struct):
    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    modality_config: dict[str, Any] = {}
    processing_kwargs: _ProcessingOptions = msgspec.field(default_factory=_ProcessingOptions)


class _TokenizerConfig(msgspec.Struct):
    model_max_length: float | None = None


class _PromptConfig(msgspec.Struct):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None


class _DenseConfig(msgspec.Struct):
    out_features: PositiveInt
    bias: bool = True
    activation_function: str = "Tanh"
    use_residual: bool = False
    module_input_name: str = "sentence_embedding"
    module_output_name: str | None = None


class _LogitScoreConfig(msgspec.Struct):
    true_token_id: int
    false_token_id: int | None = None
    module_input_name: str = "causal_logits"


def drop_missing_lm_head(directory: Path, config: ModelConfig) -> ModelConfig:
    """Return `config`, without lm_head if it is an embedding model's that was not saved."""
    if config.is_encoder or config.has_tied_embeddings or not (directory / "modules.json").exists():
        return config
    from tiercel.models.checkpoint import Checkpoint

    [name] = config.checkpoint.tensor_names["lm_head"]
    omits_lm_head = f"{name}.weight" not in Checkpoint(directory).tensors
    return replace(config, checkpoint=replace(config.checkpoint, omits_lm_head=omits_lm_head))


def read_pooler(directory: Path, config: ModelConfig, max_model_len: int) -> Pooler:
    """Read only config files. Call `load_weights` on the result before using it."""
    sentence_path = directory / "sentence_bert_config.json"
    sentence_config = read_json(sentence_path, _SentenceBertConfig, optional=True)
    tokenizer_path = directory / "tokenizer_config.json"
    tokenizer_config = read_json(tokenizer_path, _TokenizerConfig, optional=True)
    length = sentence_config.max_seq_length or tokenizer_config.model_max_length or max_model_len
    pooling = Pooling.MEAN if config.is_encoder else Pooling.LAST
    pooler = Pooler(pooling, int(min(length, max_model_len)), config.hidden_size)
    pooler.lowercase = sentence_config.do_lower_case
    if classifier := config.checkpoint.classifier:
        _add_classifier(directory, config, classifier, pooler)
    elif (directory / "modules.json").exists():
        _read_modules(directory, config, pooler)
        is_scale_invariant = pooler.normalize and not pooler.layer_specs
        if config.checkpoint.norm_scales.get("final_norm", 1) != 1 and not is_scale_invariant:
            raise StartError("with logits_scaling, modules.json must only pool and normalize")
        if "message" in sentence_config.modality_config:
            pooler.template_variables = sentence_config.processing_kwargs.chat_template
            if "chat_template" in pooler.template_variables:
                raise StartError("a chat_template in processing_kwargs is not supported")
    return pooler


def _add_classifier(
    directory: Path, config: ModelConfig, classifier: ClassifierConfig, pooler: Pooler
) -> None:
    pooler.pooling = _POOLING_MODES[classifier.pooling_mode]
    pooler.is_reranker, pooler.normalize = True, False
    pooler.add_dense_layer(
        directory,
        classifier.dense_name,
        config.hidden_size,
        classifier.has_dense_bias,
        classifier.activation,
    )
    if classifier.norm_name:
        has_bias = config.checkpoint.has_norm_bias
        pooler.add_layer_norm(directory, classifier.norm_name, has_bias, config.norm_epsilon)
    pooler.add_dense_layer(
        directory, classifier.output_name, 1, has_bias=True, activation="identity"
    )


def _read_modules(directory: Path, config: ModelConfig, pooler: Pooler) -> None:
    prompts = read_json(
        directory / "config_sentence_transformers.json", _PromptConfig, optional=True
    )
    pooler.prompts = {name: text or "" for name, text in prompts.prompts.items()}
    pooler.default_prompt = pooler.prompts.get(prompts.default_prompt_name or "", "")
    pooler.normalize = is_pooled = False
    for module in read_json(directory / "modules.json", list[_ModuleEntry]):
        path = directory / module.path / "config.json"
        match module.type.rpartition(".")[2]:
            case "Transformer":
                pass
            case "Normalize":
                pooler.normalize = True
            case "Pooling":
                pooling_config = read_json(path, dict[str, Any])
                is_pooled, pooler.pools_prompt = True, pooling_config.get("include_prompt", True)
                if pooler.default_prompt and not pooler.pools_prompt:
                    raise StartError("include_prompt false is not supported with a default prompt")
                pooler.pooling = _parse_pooling_mode(pooling_config)
            case "LogitScore" if not (config.is_encoder or pooler.layer_specs):
                pooler.layer_specs.append(_read_logit_score(path, directory, config))
                pooler.pooling, pooler.is_reranker, pooler.dimensions = Pooling.LAST, True, 1
            case "Dense" if is_pooled and not pooler.normalize:
                _add_dense_module(path, pooler)
            case "LayerNorm" if is_pooled and not pooler.normalize:
                pooler.add_layer_norm(path.parent, "norm", True, _LAYER_NORM_EPSILON)
            case _:
                raise StartError(
                    f"module {quote_text(module.type)} is not supported at its position in "
                    "modules.json"
                )


def _add_dense_module(path: Path, pooler: Pooler) -> None:
    dense = read_json(path, _DenseConfig)
    require_values(dense, use_residual=False, module_input_name="sentence_embedding")
    activation = dense.activation_function.rpartition(".")[2]
    if activation not in _DENSE_ACTIVATIONS:
        raise StartError(f"activation_function {quote_text(activation)} is not supported")
    if dense.module_output_name == "scores":  # This is the last module of a CrossEncoder.
        require_values(dense, out_features=1)
        pooler.is_reranker = True
    pooler.add_dense_layer(
        path.parent, "linear", dense.out_features, dense.bias, activation.lower()
    )


def _read_logit_score(path: Path, directory: Path, config: ModelConfig) -> LogitScoreSpec:
    score = read_json(path, _LogitScoreConfig)
    require_values(score, module_input_name="causal_logits")
    for token_id in (score.true_token_id, score.false_token_id or 0):
        if not 0 <= token_id < config.vocab_size:
            raise StartError(
                f"{path} has the token id {token_id}, but vocab_size is {config.vocab_size}"
            )
    return LogitScoreSpec(directory, config, score.true_token_id, score.false_token_id)


def _parse_pooling_mode(config: dict[str, Any]) -> Pooling:
    flags = [key for key, enabled in config.items() if enabled and key.startswith("pooling_mode_")]
    legacy_modes = [
        flag.removeprefix("pooling_mode_").removesuffix("_tokens").removesuffix("_token")
        for flag in flags
    ]
    mode = config.get("pooling_mode") or legacy_modes or "mean"
    mode = "+".join(mode) if isinstance(mode, list) else str(mode)
    if mode not in _POOLING_MODES:
        raise StartError(f"pooling_mode {quote_text(mode)} is not supported")
    return _POOLING_MODES[mode]
