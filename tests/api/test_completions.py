import json
import shutil

import numpy as np
import pytest

from tests.support.models import (
    SAMPLE_TEXT,
    SMALL_MODEL,
    compute_reference_logits,
    load_reference_model,
    load_reference_tokenizer,
    log_softmax,
)
from tests.support.server import start_server

PATH = "/v1/completions"


@pytest.fixture
def create_completion(server):
    # The SDK's types omit the nulls that OpenAI sends here, so strict validation cannot be used.
    def post_completion(prompt, **options):
        body = {"model": SMALL_MODEL, "prompt": prompt, "temperature": 0} | options
        return server.http.post(PATH, json=body).raise_for_status().json()

    return post_completion


def test_max_tokens_defaults_to_16(client):
    response = client.completions.create(model=SMALL_MODEL, prompt="1, 2, 3,", temperature=0)
    assert response.choices[0].text.startswith(" 4, 5, 6")
    assert response.usage.completion_tokens == 16


@pytest.mark.parametrize(
    ("stop", "text", "reason"),
    [("5, 6", " 4, ", "stop"), ("5, 7", " 4, 5, 6,", "length"), ("6, 8", " 4, 5, 6,", "length")],
)
def test_stop_string_truncates_text_and_logprobs(server, create_completion, stop, text, reason):
    options = {"stop": [stop], "max_tokens": 9, "logprobs": 0, "temperature": 0}
    [non_streamed] = create_completion("1, 2, 3,", **options)["choices"]
    events = server.read_sse_events(PATH, {"model": SMALL_MODEL, "prompt": "1, 2, 3,"} | options)
    parts = [event["choices"][0] for event in events]
    assert "".join(part["text"] for part in parts) == non_streamed["text"] == text
    assert parts[-1]["finish_reason"] == non_streamed["finish_reason"] == reason
    assert "".join(non_streamed["logprobs"]["tokens"]) == text


def test_text_and_token_batches_give_same_choices(create_completion):
    texts = ["Once upon a time", "def main():"]
    options = {"n": 2, "seed": 3, "temperature": 1, "max_tokens": 6}
    batch = create_completion(texts, **options)
    ids = [load_reference_tokenizer().encode(text) for text in texts]
    assert create_completion(ids, **options)["choices"] == batch["choices"]
    assert [choice["index"] for choice in batch["choices"]] == [0, 1, 2, 3]
    assert batch["usage"]["prompt_tokens"] == sum(map(len, ids))
    unbatched = [choice["text"] for choice in create_completion(ids[1], **options)["choices"]]
    assert unbatched == [choice["text"] for choice in batch["choices"][2:]]


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_returns_prompt_logprobs_with_cold_and_warm_cache(create_completion, max_tokens):
    ids = load_reference_tokenizer().encode(SAMPLE_TEXT[:1500] + " naïve 🦊")
    cold, warm = (
        create_completion([ids], echo=True, logprobs=1, max_tokens=max_tokens) for _ in range(2)
    )
    assert cold["choices"] == warm["choices"]
    assert cold["usage"]["completion_tokens"] == max_tokens
    [choice] = cold["choices"]
    logprobs = choice["logprobs"]
    assert choice["text"].startswith(load_reference_tokenizer().decode(ids))
    assert {len(column) for column in logprobs.values()} == {len(ids) + max_tokens}
    assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
    for token, offset in zip(logprobs["tokens"], logprobs["text_offset"], strict=True):
        assert token.startswith("bytes:") or choice["text"].startswith(token, offset)

    expected = log_softmax(compute_reference_logits(load_reference_model(SMALL_MODEL), ids))[
        range(len(ids) - 1), ids[1:]
    ]
    # A mean KL of 0.004 is a standard deviation of about sqrt(2 * 0.004) = 0.09 in the logprobs.
    assert np.abs(logprobs["token_logprobs"][1 : len(ids)] - expected).mean() < 0.09


def test_echo_of_single_token_has_null_logprob(create_completion):
    [choice] = create_completion([100], echo=True, logprobs=1, max_tokens=0)["choices"]
    assert (choice["logprobs"]["token_logprobs"], choice["finish_reason"]) == ([None], "length")


def test_usage_reports_cached_tokens(create_completion):
    ids = list(range(1000, 1150))
    cached = [
        create_completion(prompt, max_tokens=1)["usage"]["prompt_tokens_details"]["cached_tokens"]
        for prompt in (ids, [*ids[:100], 5, 6])
    ]
    assert cached == [0, 100]


def test_generation_config_sets_defaults_and_stop_tokens(tiny_model, tmp_path):
    config = {"do_sample": True, "top_k": 1, "eos_token_id": [2, 777]}
    shutil.copytree(tiny_model, tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    with start_server(f"m={tmp_path}") as server:

        def generate_choice(**options):
            return server.client.completions.create(model="m", prompt="a", **options).choices[0]

        assert (
            generate_choice()
            == generate_choice(temperature=0)
            != generate_choice(extra_body={"top_k": 0})
        )
        assert generate_choice(logit_bias={"777": 100}).finish_reason == "stop"
