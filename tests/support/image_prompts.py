"""Random multimodal models, and prompts whose image features both they and the engine receive."""

from dataclasses import dataclass

import numpy as np
import torch
import transformers
from transformers.models.qwen3_vl.modeling_qwen3_vl import BaseModelOutputWithDeepstackFeatures

from tests.support.architectures import BASE_CONFIG, GEMMA_CONFIG, TOKENS, estimate_max_kl
from tests.support.engine import generate_outputs
from tests.support.gemma4 import randomize_gemma4, save_random_gemma4
from tests.support.hybrid import randomize_hybrid, save_hybrid_model
from tests.support.models import compute_mean_kl, randomize_weights
from tests.support.moe import compute_typical_kl
from tests.support.numerics import make_normal_array
from tiercel import _engine

IMAGE_TOKEN = 0  # It is not in TOKENS, and it is not the pad token.
IMAGE_FAMILIES = (
    "idefics3",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_vl",
    "gemma3",
    "gemma4 e",
    "gemma4 dense",
    "gemma4 unified",
)
_TEXT = BASE_CONFIG | {"num_key_value_heads": 2}
_VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}
_QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 2, "num_heads": 1}
_QWEN_VL_ROPE = {"rope_type": "default", "rope_theta": 20.0, "mrope_section": [11, 8, 5]}


def _build_config(directory, family):
    model_type, _, form = family.partition(" ")
    vision = _VISION
    if model_type.startswith("qwen3_5"):
        save_hybrid_model(directory, family, head_dim=64)
        text, vision = transformers.AutoConfig.from_pretrained(directory).text_config, _QWEN_VISION
    elif model_type == "qwen3_vl":
        text = _TEXT | {"head_dim": 48, "rope_parameters": _QWEN_VL_ROPE}
        vision = _QWEN_VISION | {"deepstack_visual_indexes": [0, 1]}
    elif model_type == "gemma4":
        text = transformers.AutoConfig.from_pretrained(save_random_gemma4(directory, form))
        if form == "unified":
            model_type, vision = "gemma4_unified", {"mm_embed_dim": 16, "output_proj_dims": 16}
    else:
        text = _TEXT | (GEMMA_CONFIG if model_type == "gemma3" else {"model_type": "llama"})
    config = transformers.AutoConfig.for_model(model_type, text_config=text, vision_config=vision)
    config.image_token_id = IMAGE_TOKEN
    return config


def save_multimodal_model(directory, family):
    """Return the model in transformers, after saving it in `directory`."""
    config = _build_config(directory / "text", family)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    if family.startswith("gemma4"):
        randomize_gemma4(model)
    elif family.startswith("qwen3_5"):
        randomize_hybrid(model)
    else:
        randomize_weights(model)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(parameter.bfloat16())
    model.eval().save_pretrained(directory)
    return model


@dataclass
class ImagePrompt:
    tokens: list
    images: list  # the arguments of each ImageSpan

    def get_options(self):
        return {"images": [_engine.ImageSpan(*image) for image in self.images]}


def build_image_prompt(reference, *parts):
    """Each part is a number of text tokens, or an image's (rows, columns, seed)."""
    deepstack_count = 2 * (reference.config.model_type == "qwen3_vl")
    width = reference.config.text_config.hidden_size * (1 + deepstack_count)
    prompt = ImagePrompt([], [])
    for part in parts:
        start = len(prompt.tokens)
        if isinstance(part, int):
            prompt.tokens += (TOKENS * 2)[start : start + part]
            continue
        rows, columns, seed = part
        embeddings = make_normal_array(rows * columns, width, seed=seed)
        prompt.images.append((start, embeddings, bytes([seed]), rows, columns))
        prompt.tokens += [IMAGE_TOKEN] * len(embeddings)
    return prompt


def generate_with_images(engine, prompts, max_tokens, sampling=None, **options):
    tokens = [prompt.tokens for prompt in prompts]
    images = [prompt.get_options() for prompt in prompts]
    return generate_outputs(engine, tokens, max_tokens, sampling, images, **options)


@torch.no_grad()
def run_reference(reference, prompt, output_tokens=(), **options):
    """Run transformers, with the prompt's embeddings as its vision tower's output."""
    model_type = reference.config.model_type
    width = reference.config.text_config.hidden_size
    images = [torch.tensor(image[1]).split(width, dim=1) for image in prompt.images]
    embeddings, *deepstack_features = zip(*images, strict=True)
    tokens = torch.tensor([[*prompt.tokens, *output_tokens]])
    if model_type != "idefics3":
        name = "token_type_ids" if model_type == "gemma3" else "mm_token_type_ids"
        options[name] = (tokens == IMAGE_TOKEN).long()
    if model_type.startswith("qwen"):  # The grids are in patches, of which 2 x 2 form a token.
        grids = [(1, 2 * rows, 2 * columns) for *_, rows, columns in prompt.images]
        options["image_grid_thw"] = torch.tensor(grids)
    if model_type == "gemma4_unified":
        # Its forward() makes full attention bidirectional too, unlike its generate() and Gemma 4.
        options["attention_mask"] = reference.create_masks_for_generate(
            reference.config, torch.zeros(*tokens.shape, width), None, None, None, options[name]
        )
    features = BaseModelOutputWithDeepstackFeatures(
        pooler_output=torch.cat(embeddings) if model_type == "gemma3" else embeddings,
        deepstack_features=deepstack_features,
    )
    return reference(input_ids=tokens, mm_encoder_outputs={"image": features}, **options)


def measure_relative_kl(engine, reference):
    """Return the KL divergence of a prompt and its output, divided by the bound for bf16."""
    prompt = build_image_prompt(reference, 20, (6, 9, 1), 3, (8, 3, 2), 30, (1, 7, 3), 10)
    [output] = generate_with_images(engine, [prompt], 12, prompt_logprobs=True)
    assert IMAGE_TOKEN not in output.tokens
    expected = run_reference(reference, prompt, output.tokens[:-1]).logits[0].numpy()
    config = reference.config.text_config
    compute_kl = compute_typical_kl if "moe" in config.model_type else compute_mean_kl
    attention_count = sum(
        layer_type != "linear_attention"
        for layer_type in getattr(config, "layer_types", [None] * config.num_hidden_layers)
    )
    return compute_kl(expected, np.array(output.logits)) / estimate_max_kl("bf16", attention_count)
