"""The small layers that are applied to a pooled vector."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tiercel.models.checkpoint import Checkpoint
from tiercel.models.config import ModelConfig
from tiercel.models.row_sources import FloatArray, to_float32

_erf = np.vectorize(math.erf, [np.float32])
_ACTIVATIONS: dict[str, Callable[[FloatArray], Any]] = {
    "identity": lambda x: x,
    "tanh": np.tanh,
    "gelu": lambda x: x * (1 + _erf(x / 2**0.5)) / 2,
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,  # Unlike exp, tanh cannot overflow.
}


class DenseLayer:
    def __init__(
        self, directory: Path, name: str, rows: int, columns: int, has_bias: bool, activation: str
    ) -> None:
        self._weight, self._bias = _read_parameters(directory, name, (rows, columns), has_bias)
        self._activation = _ACTIVATIONS[activation]

    def __call__(self, vector: bytes) -> bytes:
        # The `@` operator would call BLAS, whose threads compete with the engine's.
        output = np.einsum("rc,c->r", self._weight, np.frombuffer(vector, np.float32)) + self._bias
        return bytes(self._activation(output).data)


class LayerNorm:
    def __init__(
        self, directory: Path, name: str, size: int, has_bias: bool, epsilon: float
    ) -> None:
        self._weight, self._bias = _read_parameters(directory, name, (size,), has_bias)
        self._epsilon = epsilon

    def __call__(self, vector: bytes) -> bytes:
        x = np.frombuffer(vector, np.float32)
        normalized = (x - x.mean()) / np.sqrt(x.var() + self._epsilon)
        return bytes((normalized * self._weight + self._bias).data)


class LogitScoreLayer:
    """The logit of `true_token_id` minus that of `false_token_id`, from unrounded lm_head rows."""

    def __init__(
        self, directory: Path, config: ModelConfig, true_token_id: int, false_token_id: int | None
    ) -> None:
        [name] = config.checkpoint.tensor_names["lm_head"]
        shape = config.vocab_size, config.hidden_size
        lm_head = Checkpoint(directory).get_tensor(f"{name}.weight", *shape)
        self._weight = to_float32(lm_head[true_token_id : true_token_id + 1])
        if false_token_id is not None:
            self._weight = self._weight - to_float32(lm_head[false_token_id : false_token_id + 1])

    def __call__(self, vector: bytes) -> bytes:
        return bytes(np.einsum("rc,c->r", self._weight, np.frombuffer(vector, np.float32)).data)


def _read_parameters(
    directory: Path, name: str, shape: tuple[int, ...], has_bias: bool
) -> tuple[FloatArray, FloatArray | float]:
    """Return a layer's weight and its bias, which is 0 without `has_bias`."""
    get_tensor = Checkpoint(directory).get_tensor
    weight = to_float32(get_tensor(f"{name}.weight", *shape)[:])
    return weight, to_float32(get_tensor(f"{name}.bias", shape[0])[:]) if has_bias else 0.0
