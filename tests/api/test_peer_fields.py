"""The request fields of vLLM and llama-server, with transformers as the reference."""

import json
import re

import pytest

from tests.support.models import (
    EMBEDDING_MODEL,
    RERANKER_MODEL,
    SMALL_MODEL,
    load_reference_tokenizer,
)
from tests.support.scripted_model import CITY_SCHEMA
from tests.support.server import assert_error

CHAT_PATH, COMPLETIONS_PATH = "/v1/chat/completions", "/v1/completions"
QUESTION = "Name the capital of France."


def post_json(server, path, **body):
    response = server.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def create_chat(server, content, model="scripted", **fields):
    messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
    return post_json(server, CHAT_PATH, model=model, messages=messages, temperature=0, **fields)


def get_answer(response):
    return response["choices"][0]["message"]["content"]


def complete_text(server, prompt, model="tiny:1b", **fields):
    body = {"model": model, "prompt": prompt, "temperature": 0} | fields
    return post_json(server, COMPLETIONS_PATH, **body)["choices"][0]


def test_bad_words_and_min_tokens_are_applied(server):
    plain = create_chat(server, QUESTION, SMALL_MODEL, max_tokens=12)
    assert "Paris" in get_answer(plain)
    assert plain["usage"]["completion_tokens"] < 11
    longer = create_chat(server, QUESTION, SMALL_MODEL, max_tokens=12, min_tokens=11)
    assert get_answer(longer).startswith(get_answer(plain))
    assert longer["usage"]["completion_tokens"] == 12
    banned = create_chat(server, QUESTION, SMALL_MODEL, max_tokens=12, bad_words=["Paris"])
    assert get_answer(banned).startswith("The capital of France is")
    assert "Paris" not in get_answer(banned)


def test_bad_word_is_banned_in_every_tokenization(server):
    ids = load_reference_tokenizer().convert_tokens_to_ids(["a", "b", "ab"])
    options = {"allowed_token_ids": ids, "temperature": 2, "seed": 1, "max_tokens": 100}
    text = complete_text(server, "a", **options)["text"]
    assert set(text) == {"a", "b"}
    assert "aab" in text
    assert "aab" not in complete_text(server, "a", bad_words=["aab"], **options)["text"]
    body = {"model": "tiny:1b", "prompt": "a", "allowed_token_ids": ids[:1], "bad_words": ["aaa"]}
    assert_error(server.http.post(COMPLETIONS_PATH, json=body), 400, message_part="allow no token")


def test_allowed_tokens_equal_logit_bias_although_drafts_differ(server):
    ids = list(range(300, 306))
    options = {"temperature": 0.5, "seed": 2, "max_tokens": 200}
    biased = complete_text(server, "a", logit_bias=[[token, 100] for token in ids], **options)
    assert complete_text(server, "a", allowed_token_ids=ids, **options) == biased


def test_filters_combine_with_grammar(server):
    options = {"guided_choice": ["yes", "no"], "max_tokens": 9}
    for banned, expected in (("yes", "no"), ("no", "yes")):
        choice = complete_text(server, "a", bad_words=[banned[0], banned[:2], banned], **options)
        assert choice["text"] == expected
    assert complete_text(server, "a", min_tokens=9, **options)["finish_reason"] == "stop"


def test_stop_string_can_be_included_or_delayed(server):
    assert get_answer(create_chat(server, "greet", stop="e")) == "H"
    assert get_answer(create_chat(server, "greet", stop="e", min_tokens=2)) == "Hello there, fri"
    options = {"stop": "there", "include_stop_str_in_output": True}
    assert get_answer(create_chat(server, "greet", **options)) == "Hello there"
    body = {"model": "scripted", "messages": [{"role": "user", "content": "greet"}]} | options
    chunks = server.read_sse_events(CHAT_PATH, body)
    assert (
        "".join(item["choices"][0]["delta"].get("content", "") for item in chunks) == "Hello there"
    )


def test_stop_string_that_cuts_format_finishes_with_length(server):
    options = {"response_format": {"type": "json_object", "schema": CITY_SCHEMA}}
    [whole] = create_chat(server, "json", stop="\nObservation:", **options)["choices"]
    assert (json.loads(whole["message"]["content"]).keys(), whole["finish_reason"]) == (
        {"city"},
        "stop",
    )
    [cut] = create_chat(server, "json", stop=" Bergen", **options)["choices"]
    assert (cut["message"]["content"], cut["finish_reason"]) == ('{"city": "<tool_call>', "length")


@pytest.mark.parametrize(
    "fields", [{"continue_final_message": True}, {}], ids=["continued", "closed"]
)
def test_prompt_options_match_transformers(server, fields):
    messages = [
        {"role": "user", "content": "Count."},
        {"role": "assistant", "content": "One, two,"},
    ]
    fields = fields | {"add_generation_prompt": False}
    expected = load_reference_tokenizer().apply_chat_template(messages, **fields)["input_ids"]
    response = create_chat(server, messages, "tiny:1b", max_tokens=1, prompt_logprobs=0, **fields)
    assert [int(*entry) for entry in response["prompt_logprobs"][1:]] == expected[1:]


def test_prompt_logprobs_equal_echoed_logprobs(server):
    echoed = complete_text(server, QUESTION, echo=True, logprobs=2, max_tokens=0)["logprobs"]
    body = {"model": "tiny:1b", "prompt": ["a b", QUESTION], "n": 2, "max_tokens": 1, "logprobs": 0}
    choice = post_json(server, COMPLETIONS_PATH, prompt_logprobs=2, **body)["choices"][3]
    first, *positions = choice["prompt_logprobs"]
    assert first is None
    for entries, expected in zip(positions, echoed["top_logprobs"][1:], strict=True):
        assert {item["decoded_token"]: item["logprob"] for item in entries.values()} == expected
        assert [item["rank"] for item in entries.values()] == [None, 1, 2]
    assert len(choice["logprobs"]["top_logprobs"][0]) == 1


def test_prompt_is_truncated_on_either_side(server):
    text = " ".join(map(str, range(2000)))
    tokenizer = load_reference_tokenizer()
    ids, options = tokenizer.encode(text), {"echo": True, "max_tokens": 0}
    for prompt in (text, ids):
        for side, expected in ((None, ids[-7:]), ("right", ids[:7])):
            fields = {"truncate_prompt_tokens": 7, "truncation_side": side} | options
            assert complete_text(server, prompt, **fields)["text"] == tokenizer.decode(expected)
    usage = create_chat(server, text, "tiny:1b", truncate_prompt_tokens=-1, max_tokens=4)["usage"]
    assert usage["prompt_tokens"] == 1020


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"grammar": '# comment\nroot ::= "yes" | "no"'}, "yes|no"),
        ({"grammar": 'root ::= [a-g]{1,4} "ab"'}, "[a-g]{1,4}ab"),
        ({"structured_outputs": {"grammar": 'root ::= "[" root "]" | "x"'}}, r"\[*x\]*"),
        ({"json_schema": {"enum": [1, 2]}}, "1|2"),
        ({"response_format": {"type": "json_object", "schema": {"const": {"a": 1}}}}, '{"a": 1}'),
    ],
    ids=lambda value: str(value)[:40],
)
def test_output_matches_peer_format(server, fields, pattern):
    [choice] = create_chat(server, "Hi", "tiny:1b", max_tokens=60, **fields)["choices"]
    assert re.fullmatch(pattern, choice["message"]["content"])
    assert choice["finish_reason"] == "stop"


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking_token_budget": 3},
        {"reasoning_budget_tokens": 3},
        {"reasoning": {"max_tokens": 3}},
    ],
    ids=str,
)
def test_reasoning_budget_applies_in_chat_and_responses(server, fields):
    usage = create_chat(server, "long_reasoning", max_tokens=20, **fields)["usage"]
    assert usage["completion_tokens_details"]["reasoning_tokens"] == 3
    body = {"model": "scripted", "input": "long_reasoning", "max_output_tokens": 20}
    response = post_json(server, "/v1/responses", **body, **fields)
    assert response["usage"]["output_tokens_details"]["reasoning_tokens"] == 3
    assert response["status"] == "completed"


def test_reasoning_budget_applies_in_realtime(server):
    url = server.url.replace("http", "ws") + "/v1"
    with server.client.with_options(websocket_base_url=url).realtime.connect(
        model="scripted"
    ) as connection:
        part = {"type": "input_text", "text": "long_reasoning"}
        item = {"type": "message", "role": "user", "content": [part]}
        options = {"input": [item], "reasoning": {"max_tokens": 3}, "max_output_tokens": 20}
        connection.send_raw(json.dumps({"type": "response.create", "response": options}))
        done = next(event for event in connection if event.type in ("response.done", "error"))
    assert (done.response.status, done.response.usage.output_tokens) == ("completed", 4)


def test_reasoning_can_be_disabled_or_hidden(server):
    assert get_answer(create_chat(server, "think", thinking_token_budget=0)).startswith("Hello")
    [choice] = create_chat(server, "think", include_reasoning=False)["choices"]
    assert choice["message"] == {"role": "assistant", "content": "It is four!!", "refusal": None}


def test_llama_server_names_and_special_tokens_are_applied(server):
    expected = complete_text(server, "a", max_tokens=30, repetition_penalty=2)
    assert complete_text(server, "a", n_predict=30, repeat_penalty=2) == expected
    options = {"allowed_token_ids": [1], "max_tokens": 1}
    assert complete_text(server, "a", **options)["text"] == ""
    assert (
        complete_text(server, "a", skip_special_tokens=False, **options)["text"] == "<|im_start|>"
    )


def test_neutral_values_change_nothing(server):
    neutral_fields = {
        **{"use_beam_search": False, "min_tokens": 0, "bad_words": [], "vllm_xargs": {}},
        **{"typical_p": 1.0, "top_n_sigma": -1.0, "mirostat": 0, "mirostat_tau": 5.0, "lora": []},
        **{
            "dry_multiplier": 0.0,
            "repeat_last_n": 64,
            "grammar": "",
            "logit_bias": [],
            "n_probs": 0,
        },
        **{"max_tokens": -1, "n_predict": -1, "reasoning_budget_tokens": -1, "echo": False},
        "structured_outputs": {"json": None, "disable_any_whitespace": False},
    }
    assert get_answer(create_chat(server, "greet", **neutral_fields)) == "Hello there, friend. Bye."


@pytest.mark.parametrize(
    "fields",
    [
        {"use_beam_search": True},
        {"typical_p": 0.9},
        {"mirostat": 2},
        {"cache_salt": "a"},
        {"repeat_last_n": 8, "repeat_penalty": 1.1},
        {"min_tokens": 9, "n_predict": 8},
        {"allowed_token_ids": [10**6]},
        {"grammar": "root ::= missing"},
        {"grammar": "root ::= " + "(" * 5000},
        {"truncate_prompt_tokens": 0},
    ],
    ids=lambda value: str(value)[:40],
)
def test_unsupported_or_invalid_field_is_named_in_every_api(server, fields):
    messages = [{"role": "user", "content": "greet"}]
    body = {"model": "scripted", "messages": messages, "input": "a", "prompt": "a", "max_tokens": 9}
    for path in (CHAT_PATH, COMPLETIONS_PATH, "/v1/responses", "/v1/messages"):
        response = server.http.post(
            path, json=body | fields | ({"prompt": None} if "responses" in path else {})
        )
        assert_error(response, 400, param=next(iter(fields)))


def test_rerank_limits_equal_shorter_texts(server):
    def compute_logit(query, document, **fields):
        body = {"model": RERANKER_MODEL, "query": query, "documents": [document]} | fields
        return post_json(server, "/rerank", **body)["results"][0]["logit"]

    expected = compute_logit("cats", "a cat " * 2)
    assert compute_logit("cats", "a cat " * 400, max_tokens_per_doc=4) == expected
    assert compute_logit("cats", "a cat " * 400, truncate_prompt_tokens=8) == expected
    assert compute_logit("cats and dogs", "a cat " * 2, max_tokens_per_query=1) == expected


def test_embedding_options_are_applied(server):
    def embed_text(text, **fields):
        body = {"model": EMBEDDING_MODEL, "input": text} | fields
        return post_json(server, "/v1/embeddings", **body)["data"][0]["embedding"]

    expected = embed_text("a cat")
    assert embed_text("a cat " * 400, truncate_prompt_tokens=4) == expected
    unnormalized = embed_text("a cat", use_activation=False)
    norm = sum(value**2 for value in unnormalized) ** 0.5
    assert norm > 2
    assert [value / norm for value in unnormalized] == pytest.approx(expected, abs=1e-6)
    body = {"model": EMBEDDING_MODEL, "input": "a", "truncate_prompt_tokens": 2}
    assert_error(server.http.post("/v1/embeddings", json=body), 400, param="truncate_prompt_tokens")


@pytest.mark.parametrize(("seed", "distinct_count"), [(-1, 2), (-2, 1)])
def test_seed_of_minus_one_is_random(server, seed, distinct_count):
    options = {"temperature": 2, "max_tokens": 20, "ignore_eos": True, "seed": seed}
    assert len({complete_text(server, "a", **options)["text"] for _ in range(2)}) == distinct_count
