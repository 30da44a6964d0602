"""The q8 error of real models, compared with that of llama.cpp's Q8_0 format."""

import pytest
import torch

from tests.support.engine import compute_logits, start_engine
from tests.support.models import (
    MEDIUM_MODEL,
    SAMPLE_TEXT,
    SMALL_MODEL,
    compute_mean_kl,
    compute_reference_logits,
    load_reference_model,
    load_reference_tokenizer,
)
from tiercel.ops import Processor, supported_isas


def round_to_q8_0(x):
    """Round to int8 with one float16 scale for each block of 32 values."""
    blocks = x.reshape(*x.shape[:-1], -1, 32)
    scale = (blocks.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-30)
    return ((blocks / scale).round() * scale.half().float()).reshape(x.shape)


@pytest.mark.parametrize(
    ("source", "isas"), [(SMALL_MODEL, supported_isas()), (MEDIUM_MODEL, [""])]
)
def test_q8_error_is_at_most_that_of_q8_0(source, isas):
    tokens = load_reference_tokenizer().encode(SAMPLE_TEXT[:6000])[:768]
    model = load_reference_model(source)
    expected = compute_reference_logits(model, tokens)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = round_to_q8_0(layer.weight.data)
            layer.register_forward_pre_hook(lambda _, inputs: round_to_q8_0(inputs[0]))
    q8_0_kl = compute_mean_kl(expected, compute_reference_logits(model, tokens))
    for isa in isas:
        engine = start_engine(source, device=Processor(1, isa))
        q8_kl = compute_mean_kl(expected, compute_logits(engine, tokens))
        print(f"{source} {isa}: q8 {q8_kl:.4f}, Q8_0 {q8_0_kl:.4f}")
        assert q8_kl <= q8_0_kl
