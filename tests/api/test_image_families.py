"""The Qwen and Gemma families take images through a server, with random weights."""

import json

import pytest
import transformers

from tests.support.pictures import draw_circle, make_image_part, make_text_part
from tests.support.server import start_server
from tests.support.templates import read_template, save_tokenizer
from tests.support.vision_towers import PATCH_SIZE, save_random_tower

# For each family: its template, its image processor, and its special tokens by config field.
FAMILIES = {
    "qwen3_5": (
        "qwen3_5_think",
        transformers.Qwen2VLImageProcessorPil(
            patch_size=PATCH_SIZE, min_pixels=2**8, max_pixels=2**13
        ),
        {"image_token_id": "<|image_pad|>"},
    ),
    "gemma3": (
        "gemma3",
        transformers.Gemma3ImageProcessorPil(size={"height": 64, "width": 64}),
        {
            "image_token_index": "<image_soft_token>",
            "boi_token_index": "<start_of_image>",
            "eoi_token_index": "<end_of_image>",
        },
    ),
    "gemma4": (
        "gemma4_v10",
        transformers.Gemma4ImageProcessorPil(patch_size=PATCH_SIZE, max_soft_tokens=70),
        {"image_token_id": "<|image|>", "boi_token_id": "<|image>", "eoi_token_id": "<image|>"},
    ),
}
TEXT_FIELDS = {
    "qwen3_5": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    "gemma3": {},
    "gemma4": {"use_bidirectional_attention": "vision"},
}


def save_model(directory, family):
    template_name, image_processor, tokens = FAMILIES[family]
    tokenizer = save_tokenizer(directory, [])
    tokenizer.add_special_tokens(list(tokens.values()))
    tokenizer.save(str(directory / "tokenizer.json"))
    (directory / "chat_template.jinja").write_text(read_template(template_name))
    save_random_tower(
        directory, family, vocab_size=tokenizer.get_vocab_size(), **TEXT_FIELDS[family]
    )
    image_processor.save_pretrained(directory)
    config = json.loads((directory / "config.json").read_text())
    config |= {field: tokenizer.token_to_id(token) for field, token in tokens.items()}
    (directory / "config.json").write_text(json.dumps(config))
    return f"{family}={directory}"


def post_chat(server, family, *colors):
    images = [draw_circle(color, (90, 50 + 30 * index)) for index, color in enumerate(colors)]
    content = [*map(make_image_part, images), make_text_part("What differs?")]
    body = {"model": family, "max_tokens": 3, "temperature": 0, "logprobs": True}
    body["chat_template_kwargs"] = {"enable_thinking": False}  # Reasoning has no logprobs.
    messages = [{"role": "user", "content": content}]
    return server.http.post("/v1/chat/completions", json=body | {"messages": messages})


@pytest.mark.parametrize("family", FAMILIES)
def test_images_affect_output_and_hit_prefix_cache(tmp_path, family):
    # A step is smaller than an image, which Gemma must attend to as a whole.
    with start_server(save_model(tmp_path, family), "--step-tokens", "12") as server:
        responses = [post_chat(server, family, "red", color) for color in ("blue", "green", "blue")]
    assert [response.status_code for response in responses] == [200] * 3, responses[0].text
    first, other, repeated = (response.json() for response in responses)
    assert first["choices"] == repeated["choices"] != other["choices"]
    first_count, other_count, repeated_count = (
        reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        for reply in (first, other, repeated)
    )
    assert first_count <= other_count < repeated_count
    # A hybrid model takes no snapshot within 16 tokens of the previous one.
    assert repeated_count >= first["usage"]["prompt_tokens"] - 17


def test_no_vision_serves_text_only(tmp_path):
    with start_server(save_model(tmp_path, "gemma3"), "--no-vision") as server:
        assert post_chat(server, "gemma3").status_code == 200
        assert "--no-vision" in post_chat(server, "gemma3", "red").json()["error"]["message"]
