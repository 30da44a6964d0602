"""Small random mixture-of-experts models, and their comparison with transformers."""

import numpy as np

from tests.support.architectures import GRANITE_CONFIG
from tests.support.models import compute_mean_kl

# The grouped matmul of transformers requires sizes that are multiples of 4.
_SIZES = {"intermediate_size": 88, "num_experts_per_tok": 3}
MOE_DECODERS = {
    "granitemoe": {**GRANITE_CONFIG, **_SIZES, "num_local_experts": 6},
    "mixtral": {"intermediate_size": 72, "num_local_experts": 4, "sliding_window": 70},
    "qwen3_moe": {
        **_SIZES,
        "head_dim": 48,
        "moe_intermediate_size": 40,
        "num_experts": 70,
        "mlp_only_layers": [0],
    },
    "glm4_moe": {
        **_SIZES,
        "head_dim": 32,
        "attention_bias": True,
        "use_qk_norm": True,
        "moe_intermediate_size": 40,
        "n_routed_experts": 12,
        "n_shared_experts": 2,
        "n_group": 4,
        "topk_group": 2,
        "routed_scaling_factor": 1.5,
    },
    "gpt_oss": {**_SIZES, "num_local_experts": 5, "sliding_window": 70},
}


def compute_typical_kl(expected, actual):
    """Return the median of the tokens' KL divergences.

    Routing is discontinuous. Where two experts nearly tie, a rounding error selects the other one,
    and no bound that is derived from rounding applies to that token.
    """
    divergences = [compute_mean_kl(*rows) for rows in zip(expected, actual, strict=True)]
    return float(np.median(divergences))
