"""The column balance that packing estimates from the weights."""

import numpy as np
import pytest
from safetensors.torch import load, save_file

from tests.support.architectures import save_random_model
from tests.support.engine import pack_model
from tests.support.numerics import compute_relative_error, make_normal_array
from tiercel import _engine
from tiercel.models.architectures import read_model_config
from tiercel.ops import Matrix, Processor

HIDDEN_SIZE, LARGE_CHANNELS, CHANNEL_FACTOR = 128, [5, 70], 20
EXPERT_FIELDS = {"hidden_size": HIDDEN_SIZE, "num_local_experts": 4, "num_experts_per_tok": 2}


def scale_columns(directory, projection, columns, factor):
    """Change the checkpoint's first attention layer, and return all its tensors."""
    path = directory / "model.safetensors"
    tensors = load(path.read_bytes())
    tensors[f"model.layers.0.self_attn.{projection}.weight"][:, columns] *= factor
    save_file(tensors, path)
    return tensors


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Return the tensors and the packed form of a model whose v_proj attenuates some channels."""
    directory = save_random_model(tmp_path_factory.mktemp("model"), "mixtral", EXPERT_FIELDS)
    tensors = scale_columns(directory, "v_proj", LARGE_CHANNELS, 1 / CHANNEL_FACTOR)
    return tensors, pack_model(Processor(1), directory, read_model_config(directory))


def test_channels_that_v_proj_attenuates_add_little_error(model):
    tensors, packed = model
    parts = [tensors[f"model.layers.0.self_attn.{part}_proj.weight"] for part in "qkv"]
    weights, cpu = np.concatenate([part.float() for part in parts]), Processor(1)
    x = make_normal_array(32, HIDDEN_SIZE)
    x[:, LARGE_CHANNELS] = CHANNEL_FACTOR
    packed_bytes = np.array(packed.tensors["layers.0.qkv_proj"])
    error, unbalanced_error = (
        compute_relative_error(matmul(x), x @ weights.T)
        for matmul in (
            _engine.Matmul(cpu, packed_bytes, *weights.shape, "q8"),
            Matrix(cpu, weights),
        )
    )
    # The error is proportional to the input's RMS, 2.7, and with an ideal balance to its mean, 1.3.
    assert error < 0.65 * unbalanced_error


@pytest.mark.parametrize(
    ("family", "factor", "expected"),
    [("mixtral", 0.1, False), ("mixtral", 30, True), ("mistral", 30, False)],
)
def test_large_keys_select_16bit_keys_only_with_experts(tmp_path, family, factor, expected):
    directory = save_random_model(tmp_path, family, EXPERT_FIELDS if family == "mixtral" else {})
    scale_columns(directory, "k_proj", slice(None), factor)
    packed = pack_model(Processor(1), directory, read_model_config(directory))
    assert packed.config.use_16bit_keys == expected


def test_experts_share_input_prescale(model):
    """ExpertOps::grouped_linear() requires this. A packed matrix starts with its prescale."""
    tensors = (model[1].tensors[f"layers.1.expert_gate_up_proj.{index}"] for index in range(4))
    assert len({bytes(tensor[: 4 * HIDDEN_SIZE]) for tensor in tensors}) == 1
