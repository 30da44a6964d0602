"""The 4-bit grids of published checkpoints on the GPU."""

import numpy as np
import pytest

from tests.support.architectures import MAX_KL, TOKENS, save_random_model
from tests.support.engine import compute_logits, start_engine
from tests.support.models import compute_reference_logits, load_reference_model
from tests.support.moe import compute_typical_kl
from tests.support.quantization import QUANTIZERS, save_quantized_model


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4", "gptq act-order"])
def test_model_matches_dequantized_reference_and_is_batch_invariant(gpu, tmp_path, name):
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), 128)
    fields = sizes | {"num_local_experts": 3, "num_experts_per_tok": 2}
    source = save_random_model(tmp_path / "float", "qwen3_moe", fields)
    quantized, dequantized = save_quantized_model(source, tmp_path, QUANTIZERS[name])
    unchunked, chunked = (
        compute_logits(
            start_engine(quantized, device=gpu, max_num_batched_tokens=count), TOKENS[:57]
        )
        for count in (64, 27)
    )
    expected = compute_reference_logits(load_reference_model(dequantized), TOKENS[:57])
    assert compute_typical_kl(expected, unchunked) < MAX_KL["q8"]
    np.testing.assert_array_equal(chunked, unchunked)
