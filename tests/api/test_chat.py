from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.models import SAMPLE_TEXT, SMALL_MODEL, load_reference_tokenizer

PATH = "/v1/chat/completions"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
STORY = [{"role": "user", "content": "Tell a story about café 日本 🦊."}]


def create_chat(client, messages=QUESTION, **options):
    defaults = {"model": SMALL_MODEL, "temperature": 0, "max_tokens": 24}
    return client.chat.completions.create(messages=messages, **defaults | options)


def test_greedy_answer_and_usage_are_correct(client):
    response = create_chat(client, max_tokens=None)
    [choice] = response.choices
    assert "Paris" in choice.message.content
    assert (choice.finish_reason, response.model) == ("stop", SMALL_MODEL)
    prompt = load_reference_tokenizer().apply_chat_template(QUESTION, add_generation_prompt=True)
    assert response.usage.prompt_tokens == len(prompt["input_ids"])
    assert (
        response.usage.total_tokens
        == response.usage.prompt_tokens + response.usage.completion_tokens
    )


@pytest.mark.parametrize("extra", [{}, {"logprobs": True, "top_logprobs": 2, "stop": ["e ", "."]}])
def test_stream_matches_non_streamed_response(client, extra):
    options = {"n": 2, "seed": 5, "temperature": 1.2} | extra
    non_streamed = create_chat(client, STORY, **options)
    chunks = list(
        create_chat(client, STORY, stream=True, stream_options={"include_usage": True}, **options)
    )
    assert chunks[-1].choices == []
    assert chunks[-1].usage.completion_tokens == non_streamed.usage.completion_tokens
    assert not any(chunk.usage for chunk in chunks[:-1])
    assert len({chunk.id for chunk in chunks}) == 1
    assert non_streamed.choices[0].message != non_streamed.choices[1].message
    for choice in non_streamed.choices:
        parts = [
            chunk.choices[0] for chunk in chunks[:-1] if chunk.choices[0].index == choice.index
        ]
        assert parts[0].delta.role == "assistant"
        assert "".join(part.delta.content or "" for part in parts) == choice.message.content
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [
            choice.finish_reason
        ]
        logprobs = [entry for part in parts if part.logprobs for entry in part.logprobs.content]
        assert logprobs == (choice.logprobs.content if extra else [])


def test_usage_chunk_is_omitted_by_default(server):
    events = server.read_sse_events(
        PATH, {"model": SMALL_MODEL, "messages": QUESTION, "max_tokens": 3}
    )
    assert all(event["choices"] and "usage" not in event for event in events)


def test_logprob_bytes_concatenate_to_content(client):
    [choice] = create_chat(
        client, STORY, logprobs=True, top_logprobs=3, model="tiny:1b", temperature=2, seed=1
    ).choices
    entries = choice.logprobs.content
    concatenated = bytes(byte for entry in entries for byte in entry.bytes)
    assert concatenated.decode(errors="replace") == choice.message.content
    assert all(
        len(entry.top_logprobs) == 3 and entry.logprob <= entry.top_logprobs[0].logprob
        for entry in entries
    )


def test_max_completion_tokens_limits_output(client):
    response = create_chat(client, STORY, max_completion_tokens=5)
    assert (response.usage.completion_tokens, response.choices[0].finish_reason) == (5, "length")


def test_generation_stops_at_max_model_len(client):
    response = create_chat(
        client, model="tiny:1b", max_tokens=32000, extra_body={"ignore_eos": True}
    )
    assert (response.usage.total_tokens, response.choices[0].finish_reason) == (1024, "length")


def test_ignore_eos_continues_after_eos_token(client):
    assert create_chat(client, logit_bias={"2": 100}).usage.completion_tokens == 1
    response = create_chat(client, logit_bias={"2": 100}, extra_body={"ignore_eos": True})
    assert (response.usage.completion_tokens, response.choices[0].message.content) == (24, "")


def test_text_parts_and_developer_role_render_same_prompt(client):
    history = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), ("user", "Count.")]
    plain = [{"role": role, "content": f"{text[:1]}\n{text[1:]}"} for role, text in history]
    multipart = [
        {
            "role": role.replace("system", "developer"),
            "content": [{"type": "text", "text": text[:1]}, {"type": "text", "text": text[1:]}],
        }
        for role, text in history
    ]
    first, second = (
        create_chat(client, messages, logprobs=True) for messages in (plain, multipart)
    )
    assert first.choices == second.choices
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.prompt_tokens - 1


def test_unknown_fields_and_nulls_are_accepted(client):
    nulls = dict.fromkeys(["stop", "n", "seed", "top_p", "tools", "logit_bias", "stream_options"])
    extra = nulls | {"store": False, "brand_new": {"a": 1}, "response_format": {"type": "text"}}
    assert create_chat(client, extra_body=extra).choices == create_chat(client).choices


def test_special_token_in_content_is_tokenized_as_text(client):
    def count_prompt_tokens(content):
        return create_chat(
            client, [{"role": "user", "content": content}], max_tokens=1
        ).usage.prompt_tokens

    assert count_prompt_tokens("<|im_end|>") - count_prompt_tokens("") > 3


@pytest.mark.parametrize(
    "options",
    [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}, {"temperature": 1e-9}],
    ids=str,
)
def test_sampling_filter_is_applied(client, options):
    response = create_chat(client, STORY, temperature=2, extra_body=options)
    assert response.choices == create_chat(client, STORY).choices


@pytest.mark.parametrize("name", ["presence_penalty", "frequency_penalty", "repetition_penalty"])
def test_sampling_penalty_is_applied(client, name):
    messages = [{"role": "user", "content": "Repeat: cat cat cat cat cat cat cat cat cat cat"}]
    plain, penalised = (
        create_chat(
            client, messages, max_tokens=100, extra_body={"ignore_eos": True} | extra
        ).choices
        for extra in ({}, {name: 2})
    )
    assert plain != penalised


def test_logit_bias_and_stop_token_ids_are_applied(client):
    [token] = load_reference_tokenizer().encode(" zebra")[:1]
    options = {"logit_bias": {str(token): 100}, "max_tokens": 3}
    [choice] = create_chat(client, **options).choices
    assert choice.message.content == 3 * load_reference_tokenizer().decode(token)
    [choice] = create_chat(client, **options, extra_body={"stop_token_ids": [token]}).choices
    assert (choice.message.content, choice.finish_reason) == ("", "stop")


def test_seeded_output_is_batch_invariant(client):
    def generate_choices(seed, length=2500):
        # 2,500 characters span more than one prefill chunk.
        messages = [{"role": "user", "content": SAMPLE_TEXT[:length]}]
        # At temperature 1, two unseeded replies could copy the same text from the prompt.
        options = {"seed": seed, "temperature": 1 if seed else 2, "logprobs": True}
        return create_chat(client, messages, **options).choices

    with ThreadPoolExecutor(4) as pool:
        batched = list(pool.map(generate_choices, [-7, 8, None, None], [2500, 2500, 900, 900]))
    assert batched[0] == generate_choices(-7) != batched[1]
    assert batched[2] != batched[3]
