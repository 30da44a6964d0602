"""A model whose layers differ, compared with a chain of one-layer transformers models.

Each layer of the reference is a whole model with its own config, so transformers also computes its
RoPE and its attention mask.
"""

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import save_file

from tests.support.architectures import (
    GEMMA_CONFIG,
    TOKENS,
    estimate_max_kl,
    make_rope_config,
    save_random_model,
)
from tests.support.engine import compute_logits, generate_outputs, start_engine
from tests.support.models import compute_mean_kl, load_reference_model
from tiercel.models.architectures import read_model_config
from tiercel.models.precision import assign_formats

SMALL_LLAMA = {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 40}
WIDE_QWEN3 = {"num_attention_heads": 6, "num_key_value_heads": 3, "intermediate_size": 300}
# In each model, the first layer is the smallest, and a narrow layer follows the widest.
MODELS = {
    "mlps and windows": [
        ("llama", {"intermediate_size": 40, "mlp_bias": True}),
        ("qwen3", {"intermediate_size": 300, "head_dim": 24} | make_rope_config("default")),
        ("gemma3_text", GEMMA_CONFIG | {"head_dim": 24, "intermediate_size": 128}),
        ("mistral", {"sliding_window": 30}),
    ],
    "heads": [
        ("llama", SMALL_LLAMA | {"head_dim": 20, "attention_bias": True}),
        ("qwen3", WIDE_QWEN3 | {"head_dim": 128} | make_rope_config("default")),
        ("gemma3_text", GEMMA_CONFIG),
        ("mistral", {"num_key_value_heads": 4, "head_dim": 24, "sliding_window": 30}),
    ],
}


@pytest.fixture(scope="module", params=MODELS)
def mixed_model(request, tmp_path_factory):
    """Return the model's directory and config, and the reference's logits for TOKENS."""
    directories = [
        save_random_model(tmp_path_factory.mktemp(name), name, fields | {"num_hidden_layers": 1})
        for name, fields in MODELS[request.param]
    ]
    models = list(map(load_reference_model, directories))
    configs = list(map(read_model_config, directories))

    # The first model supplies the tensors outside the layers.
    tensors = {name: t for name, t in models[0].state_dict().items() if ".layers." not in name}
    tensor_names = dict(configs[0].checkpoint.tensor_names)
    for index, (model, config) in enumerate(zip(models, configs, strict=True)):
        for name, tensor in model.model.layers[0].state_dict().items():
            offset = config.checkpoint.norm_weight_offset * ("norm" in name)
            tensors[f"layers.{index}.{name}"] = tensor + offset
        for role, names in config.checkpoint.tensor_names.items():
            tensor_names[f"layers.{index}.{role}"] = names
    directory = tmp_path_factory.mktemp("mixed")
    save_file(tensors, directory / "model.safetensors")
    config = replace(
        configs[0],
        layers=tuple(config.layers[0] for config in configs),
        checkpoint=replace(configs[0].checkpoint, tensor_names=tensor_names),
    )

    with torch.no_grad():
        final_norm = models[0].model.norm
        states = models[0].model.embed_tokens(torch.tensor([TOKENS]))
        for model in models:
            model.model.norm = torch.nn.Identity()
            states = model.model(inputs_embeds=states).last_hidden_state
        logits = models[0].lm_head(final_norm(states))[0].numpy()
    return directory, config, logits


@pytest.mark.parametrize("precision", ["bf16", "q8"])
def test_logits_match_reference(mixed_model, device, precision):
    directory, config, expected = mixed_model
    config = assign_formats(config, precision, None)
    engine = start_engine(directory, model_config=config, device=device, max_num_batched_tokens=90)
    kl_divergence = compute_mean_kl(expected, compute_logits(engine, TOKENS))
    assert kl_divergence < estimate_max_kl(precision, len(config.layers))


@pytest.mark.parametrize("precision", ["q8", "q4"])
def test_logits_are_batch_invariant(mixed_model, device, precision):
    directory, config, _ = mixed_model
    options = {"model_config": assign_formats(config, precision, None), "device": device}
    [unbatched] = generate_outputs(start_engine(directory, **options), [TOKENS[:150]], 9)
    engine = start_engine(directory, max_num_batched_tokens=23, **options)
    batched = generate_outputs(engine, [TOKENS[:140], TOKENS[9:30], TOKENS[:150]], 9)
    np.testing.assert_array_equal(batched[2].logits, unbatched.logits)
