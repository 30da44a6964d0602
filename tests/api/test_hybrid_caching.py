"""Conversations with a hybrid model resume from snapshots, under Qwen3.5's real chat template."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.hybrid import save_hybrid_model
from tests.support.models import SAMPLE_TEXT, SMALL_MODEL
from tests.support.server import start_server
from tests.support.templates import read_template, save_tokenizer
from tiercel.models.source import resolve_model_directory

WORDS = SAMPLE_TEXT.split()
# The tokens between the end of a prompt's last message and its reply, and a snapshot's tolerance.
MAX_REPEATED_TOKENS = 16
NO_REASONING = {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}
TOOL = {"type": "function", "function": {"name": "read", "parameters": {"type": "object"}}}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    path = tmp_path_factory.mktemp("qwen3_5")
    save_hybrid_model(path, "qwen3_5", vocab_size=49216, max_position_embeddings=8192)
    save_tokenizer(path, ["<think>", "</think>", "<tool_call>", "</tool_call>"])
    shutil.copy(resolve_model_directory(SMALL_MODEL) / "tokenizer_config.json", path)
    (path / "chat_template.jinja").write_text(read_template("qwen3_5_think"))
    return path


@pytest.fixture(scope="module")
def server(directory):
    # Model `cold` gets each prompt once, and is the reference for outputs from the cache.
    with start_server(f"m={directory}", f"cold={directory}", "--threads", "1") as running:
        yield running


def make_message(role, label, word_count=30, **fields):
    return {"role": role, "content": f"{label}: {' '.join(WORDS[:word_count])}", **fields}


def make_tool_turn(index, **assistant_fields):
    call = {"id": f"c{index}", "type": "function", "function": {"name": "read", "arguments": "{}"}}
    return [
        make_message("assistant", index, tool_calls=[call]) | assistant_fields,
        make_message("tool", index, tool_call_id=call["id"]),
    ]


def send_chat(server, messages, model="m", **options):
    options = {"max_tokens": 4, "seed": 1, "logprobs": True} | options
    return server.client.chat.completions.create(model=model, messages=messages, **options)


def get_cached_tokens(response):
    return response.usage.prompt_tokens_details.cached_tokens


def assert_matches_cold_model(server, response, messages, **options):
    expected = send_chat(server, messages, "cold", **options)
    assert get_cached_tokens(expected) < 64
    assert response.choices[0].logprobs.content
    assert response.choices[0].logprobs == expected.choices[0].logprobs


def test_chat_turn_computes_only_new_tokens_when_reasoning_is_dropped(server):
    messages, previous_length = [make_message("system", "chat", 200)], 0
    for turn in range(10):
        messages.append(make_message("user", turn))
        response = send_chat(server, messages, **NO_REASONING if turn == 9 else {})
        assert get_cached_tokens(response) >= previous_length - MAX_REPEATED_TOKENS
        previous_length = response.usage.prompt_tokens
        messages.append(make_message("assistant", turn, reasoning_content="Let me think. " * 9))
    assert_matches_cold_model(server, response, messages[:-1], **NO_REASONING)


def test_tool_loop_resumes_at_each_turn_and_at_the_next_user_message(server):
    messages, prompt_lengths = [make_message("system", "loop", 200), make_message("user", 0)], [0]
    for turn in range(10):
        response = send_chat(server, messages, tools=[TOOL])
        assert get_cached_tokens(response) >= prompt_lengths[-1] - MAX_REPEATED_TOKENS
        prompt_lengths.append(response.usage.prompt_tokens)
        messages += make_tool_turn(turn, reasoning_content="Let me think. " * 9)
    # The template now drops the reasoning of all ten turns.
    messages.append(make_message("user", 1))
    response = send_chat(server, messages, tools=[TOOL], **NO_REASONING)
    assert 0 < prompt_lengths[1] - get_cached_tokens(response) <= MAX_REPEATED_TOKENS
    assert_matches_cold_model(server, response, messages, tools=[TOOL], **NO_REASONING)


def test_unchanged_reply_is_not_computed_again(server):
    [digit_token] = server.http.post(
        "/tokenize", json={"model": "m", "prompt": "7", "add_special_tokens": False}
    ).json()["tokens"]
    messages = [make_message("system", "reply"), make_message("user", 0)]
    first = send_chat(
        server, messages, max_tokens=60, logit_bias={digit_token: 100}, **NO_REASONING
    )
    messages += make_tool_turn(0, content=first.choices[0].message.content)
    second = send_chat(server, messages, **NO_REASONING)
    assert get_cached_tokens(second) == first.usage.total_tokens - 1


def test_simultaneous_agents_compute_their_system_prompt_once(server):
    def run_agent(index):
        messages = [make_message("system", "agents", 600), make_message("user", index)]
        return get_cached_tokens(send_chat(server, messages))

    with ThreadPoolExecutor(16) as executor:
        first, *others = sorted(executor.map(run_agent, range(16)))
    assert first == 0
    assert min(others) > 600


def test_choices_match_with_and_without_echo(server):
    def get_choices(**fields):
        options = {"prompt": " ".join(WORDS[100:200]), "max_tokens": 20, "seed": 1, "logprobs": 1}
        return server.post_request(n=4, ignore_eos=True, **options | fields).json()["choices"]

    # With echo, each choice computes the whole prompt. Without it, three resume from a snapshot.
    for choice, echoed in zip(get_choices(), get_choices(echo=True), strict=True):
        logprobs = choice["logprobs"]["token_logprobs"]
        assert logprobs == echoed["logprobs"]["token_logprobs"][-20:]
