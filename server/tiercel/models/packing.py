"""Converts a checkpoint to the engine's tensors.

Before quantization, each matrix's columns are balanced against the magnitudes of its input
channels. Those are estimated from the weights alone: from the weight and bias of the preceding
norm, or from the rows of the matrix that produces the input. A norm's own input, the residual, is
estimated from the columns of the layer's value projection.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from tiercel._engine import TensorKind
from tiercel.errors import StartError
from tiercel.models.checkpoint import Checkpoint
from tiercel.models.checkpoint_tensor import Tensor
from tiercel.models.config import AttentionConfig, ModelConfig, MoeConfig
from tiercel.models.lora_checkpoint import LoraCheckpoint
from tiercel.models.precision import CHECKPOINT_DTYPE
from tiercel.models.row_sources import (
    FloatArray,
    PermutedColumns,
    ShiftedRows,
    StackedRows,
    fuse_rows,
    to_float32,
)
from tiercel.models.tensor_table import TensorSource, TensorSpec, list_tensors
from tiercel.ops import TILE, Matrix, Processor, RowSource, get_row_chunks

# A tensor's name and data. Consecutive chunks with the same name are concatenated.
Chunk = tuple[str, NDArray[Any]]

# The error of a dot product of rotated int8 vectors x and y is this * rms(x) * rms(y) * sqrt(size).
_INT8_ERROR = 0.012
_MAX_SCORE_ERROR = 0.04
_MAX_LOGIT_ERROR = 0.1
# A residual channel's relative magnitude is estimated as its v_proj column's attenuation, up to
# this limit, to this power. The power was fitted to the measured activations of Granite 3.1 1B.
_MAX_ATTENUATION, _ATTENUATION_POWER = 8, 1.5


class Packer:
    def __init__(
        self,
        cpu: Processor,
        checkpoint: Checkpoint,
        config: ModelConfig,
        merged_lora: LoraCheckpoint | None,
    ) -> None:
        self._cpu, self._checkpoint, self._merged_lora = cpu, checkpoint, merged_lora
        self._config, self._formats = config, dict(config.formats)
        self._specs = list_tensors(config)
        self._value_sources = {  # by the name of the RMS norm before them
            spec.input_name: source
            for spec in self._specs
            for source in spec.sources
            if source.name.endswith(".v_proj") and not config.use_layer_norm
        }
        # By tensor name: the estimated RMS of each output channel, in the checkpoint's row order.
        self._magnitudes: dict[str, FloatArray] = {}
        self._residual_magnitudes = np.ones(config.hidden_size, np.float32)  # of the current layer
        # By the role and the input of the current layer's matrices. Experts with one input share
        # the first one's balance, so that the engine quantizes a token once for all of them.
        self._balances: dict[tuple[str, str], FloatArray] = {}
        self._qkv_magnitudes: dict[int | None, FloatArray] = {}  # by layer, if its qkv_proj is q8

    def list_stages(self) -> list[Iterator[Chunk]]:
        """Return a lazy iterator for each tensor. They must be consumed in order."""
        self._check_tensors()
        return [self._pack_tensor(spec) for spec in self._specs]

    def get_packed_config(self) -> ModelConfig:
        """Return the config with the storage that packing chose. Call it after the last stage."""
        use_16bit_keys = self._config.use_16bit_keys or any(
            self._estimate_score_error(index) > _MAX_SCORE_ERROR
            for index in range(self._config.own_layer_count)  # An MTP head may change no logit.
        )
        return replace(self._config, formats=self._formats, use_16bit_keys=use_16bit_keys)

    def _check_tensors(self) -> None:
        """Check the norms and the layers' matrices now, because packing can take minutes."""
        for spec in self._specs:
            if spec.kind is TensorKind.NORM:
                self._read_norm_weight(spec)
            elif spec.kind is TensorKind.MATRIX and spec.role != "lm_head":
                for source in spec.sources:
                    self._get_matrix_tensor(source, spec.columns)

    def _pack_tensor(self, spec: TensorSpec) -> Iterator[Chunk]:
        if spec.kind is TensorKind.VECTOR:
            return self._pack_vector(spec)
        if spec.kind is TensorKind.NORM:
            return self._pack_norm(spec)
        if spec.kind is TensorKind.EMBEDDING:
            return self._pack_embedding(spec)
        return self._pack_lm_head(spec) if spec.role == "lm_head" else self._pack_linear(spec)

    def _pack_vector(self, spec: TensorSpec) -> Iterator[Chunk]:
        name = spec.sources[0].name
        if spec.role == "conv_weight":  # [channels, 1, kernel_size] -> [kernel_size, channels]
            values = self._checkpoint.get_tensor(name, spec.columns, 1, spec.rows)[:].T.ravel()
        else:
            values = self._checkpoint.get_tensor(name, spec.columns)[:]
        yield spec.name, _pad_vector(to_float32(values))

    def _pack_norm(self, spec: TensorSpec) -> Iterator[Chunk]:
        if spec.role == "mixer_norm":  # A layer starts. The preceding one may have many experts.
            self._magnitudes.clear()
            self._balances.clear()
            self._residual_magnitudes = self._estimate_residual_magnitudes(spec)
        scale = self._config.checkpoint.norm_scales.get(spec.role, 1)
        weight = self._read_norm_weight(spec) * np.float32(scale)
        yield spec.name, _pad_vector(weight)
        self._magnitudes[spec.name] = np.abs(weight)
        if spec.role in ("mixer_norm", "mlp_norm"):
            self._magnitudes[spec.name] *= self._residual_magnitudes
        if spec.has_bias:
            bias = np.zeros_like(weight)  # The engine identifies a layer norm by its bias.
            if self._config.checkpoint.has_norm_bias:
                name = f"{spec.sources[0].name}.bias"
                bias = to_float32(self._checkpoint.get_tensor(name, spec.columns)[:])
            yield f"{spec.name}.bias", _pad_vector(bias)
            self._magnitudes[spec.name] = np.hypot(weight, bias)

    def _pack_embedding(self, spec: TensorSpec) -> Iterator[Chunk]:
        offset = self._config.checkpoint.position_offset * (spec.role == "position_embeddings")
        name = f"{spec.sources[0].name}.weight"
        table = self._checkpoint.get_tensor(name, offset + spec.rows, spec.columns)
        format_name = self._formats.get(spec.name)
        if format_name == CHECKPOINT_DTYPE:
            self._formats[spec.name] = table.dtype
            yield from ((spec.name, table[rows]) for rows in get_row_chunks(table))
        elif format_name == "F32":
            yield spec.name, to_float32(table[offset:])
        elif format_name:
            yield from self._quantize_matrix(spec, table)

    def _pack_lm_head(self, spec: TensorSpec) -> Iterator[Chunk]:
        """In q8, store the rows' mean unrounded. Inputs are large in its large columns too."""
        name = f"{spec.sources[0].name}.weight"
        weights: RowSource = self._checkpoint.get_tensor(name, spec.rows, spec.columns)
        balance = None
        if self._formats[spec.name] == "q8":
            chunks = (to_float32(weights[rows]) for rows in get_row_chunks(weights))
            sums = np.sum([[x.sum(axis=0), np.square(x).sum(axis=0)] for x in chunks], axis=0)
            mean, mean_square = sums / np.float32(spec.rows)
            deviation = np.sqrt(np.maximum(mean_square - mean**2, np.float32(1e-20)))
            outlier_factors = np.minimum(np.hypot(1, mean / deviation), 10)
            inputs = self._magnitudes[spec.input_name]
            balance = _compute_balance(deviation, inputs * outlier_factors)
            rms_product = _compute_rms(inputs * balance) * _compute_rms(deviation / balance)
            if _INT8_ERROR * rms_product * spec.columns**0.5 > _MAX_LOGIT_ERROR:
                self._formats[spec.name] = "bf16"
            else:
                yield f"{spec.name}.common", _pad_vector(mean)
                weights = ShiftedRows(weights, -mean)
        yield from self._quantize_matrix(spec, weights, balance)

    def _pack_linear(self, spec: TensorSpec) -> Iterator[Chunk]:
        parts = [self._open_matrix(source, spec.columns) for source in spec.sources]
        stacked, balance = StackedRows(parts), None
        outputs = self._magnitudes[spec.name] = np.ones(stacked.shape[0], np.float32)
        if spec.input_name and self._formats[spec.name] in ("q8", "q4"):
            # A gated activation multiplies the two halves of the preceding matrix's output.
            inputs = self._magnitudes[spec.input_name].reshape(-1, spec.columns).prod(axis=0)
            column_squares = np.zeros(spec.columns, np.float32)
            for rows in get_row_chunks(stacked):
                squares = np.square(stacked[rows])
                column_squares += squares.sum(axis=0)
                outputs[rows] = np.sqrt(np.einsum("rc,c->r", squares, np.square(inputs)))
            balance = self._balances.setdefault(
                (spec.role, spec.input_name), _compute_balance(np.sqrt(column_squares), inputs)
            )
        if spec.role == "qkv_proj" and self._formats[spec.name] == "q8":
            # The norm divides the residual by its RMS.
            residual_rms = np.float32(_compute_rms(self._residual_magnitudes))
            self._qkv_magnitudes[spec.layer_index] = outputs / residual_rms
        yield from self._quantize_matrix(spec, fuse_rows(spec, parts), balance)
        if spec.has_bias:
            yield f"{spec.name}.bias", _pad_vector(fuse_rows(spec, self._open_biases(spec))[:])

    def _quantize_matrix(
        self, spec: TensorSpec, weights: RowSource, balance: FloatArray | None = None
    ) -> Iterator[Chunk]:
        name = spec.name
        if self._formats[name] == "q4_unrotated":
            grid = self._checkpoint.find_grid(source.name for source in spec.sources)
            if grid and grid.column_order:
                column_order = np.frombuffer(grid.column_order, np.int32)
                yield f"{name}.column_order", column_order
                weights = PermutedColumns(weights, column_order)
        try:
            yield name, Matrix(self._cpu, weights, balance, self._formats[name]).packed
        except ValueError as error:
            raise StartError(f"cannot pack tensor {name}: {error}") from None

    def _estimate_residual_magnitudes(self, norm: TensorSpec) -> FloatArray:
        """Return the relative magnitude of each channel of the input of `norm`, a mixer's norm.

        A few channels can be large and nearly constant. They act as biases of the queries and keys,
        and training shrinks their columns in v_proj, where they would drown the other channels.
        """
        magnitudes = np.ones(norm.columns, np.float32)
        if source := self._value_sources.get(norm.name):
            weights = self._open_matrix(source, norm.columns)
            chunks = (to_float32(weights[rows]) for rows in get_row_chunks(weights))
            columns = np.sqrt(np.sum([np.square(x).sum(axis=0) for x in chunks], axis=0))
            attenuation = np.clip(1 / _divide_by_median(columns), 1, _MAX_ATTENUATION)
            magnitudes *= attenuation**_ATTENUATION_POWER
        return magnitudes

    def _estimate_score_error(self, layer_index: int) -> float:
        """Return the error of 8-bit attention scores that large norm weights or biases cause.

        Large projection weights count only in a model with experts, where the same error costs
        more: it changes which experts run.
        """
        attention = self._config.layers[layer_index].mixer
        if not isinstance(attention, AttentionConfig):
            return 0
        # A layer's own tensors follow, and so replace, those of its kv_source_layer.
        layers = {attention.kv_source_layer, layer_index} - {None}
        specs = {spec.role: spec for spec in self._specs if spec.layer_index in layers}
        if attention.has_qk_norm:
            queries, keys = ([self._read_norm_weight(specs[role])] for role in ("q_norm", "k_norm"))
        else:
            has_experts = isinstance(self._config.layers[layer_index].mlp, MoeConfig)
            if attention.has_qkv_bias:
                magnitudes = StackedRows(self._open_biases(specs["qkv_proj"]))[:]
            elif has_experts and layer_index in self._qkv_magnitudes:
                magnitudes = self._qkv_magnitudes[layer_index]
            else:
                return 0
            heads = list(magnitudes.reshape(-1, attention.head_size)[: -attention.kv_heads])
            queries, keys = heads[: attention.query_heads], heads[attention.query_heads :]
        rms_product = max(map(_compute_rms, queries)) * max(map(_compute_rms, keys))
        return _INT8_ERROR * attention.scale * rms_product

    def _read_norm_weight(self, spec: TensorSpec) -> FloatArray:
        weight = self._checkpoint.get_tensor(f"{spec.sources[0].name}.weight", spec.columns)
        offset = self._config.checkpoint.norm_weight_offset * (spec.role != "gated_norm")
        return to_float32(weight[:]) + np.float32(offset)

    def _get_matrix_tensor(self, source: TensorSource, columns: int) -> Tensor:
        is_transposed = self._config.checkpoint.is_transposed
        shape = (columns, source.rows) if is_transposed else (source.rows, columns)
        return self._checkpoint.get_tensor(f"{source.name}.weight", *shape)

    def _open_matrix(self, source: TensorSource, columns: int) -> RowSource:
        tensor = self._get_matrix_tensor(source, columns)
        weights: RowSource = tensor[:].T if self._config.checkpoint.is_transposed else tensor
        return self._merged_lora.merge_into(source.name, weights) if self._merged_lora else weights

    def _open_biases(self, spec: TensorSpec) -> list[Tensor]:
        return [self._checkpoint.get_tensor(f"{name}.bias", rows) for name, rows in spec.sources]


def _compute_balance(columns: FloatArray, inputs: FloatArray) -> FloatArray:
    """Return the factors that give each column and its input channel equal relative magnitudes."""
    balance: FloatArray = np.sqrt(_divide_by_median(columns) / _divide_by_median(inputs))
    return balance


def _divide_by_median(magnitudes: FloatArray) -> FloatArray:
    """The lower bound keeps a channel that is nearly zero from being amplified."""
    relative: FloatArray = np.maximum(magnitudes / (np.median(magnitudes) or 1), np.float32(0.1))
    return relative


def _compute_rms(values: FloatArray) -> float:
    return float(np.sqrt(np.mean(np.square(values))))


def _pad_vector(vector: FloatArray) -> FloatArray:
    return np.pad(vector, (0, -len(vector) % TILE))
