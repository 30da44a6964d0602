"""A server whose models have the chat templates and stop tokens of real checkpoints."""

import json
import shutil

import pytest

from tests.support.scripted_model import CHAT_TEMPLATE
from tests.support.server import start_server
from tests.support.templates import read_template

GREETING = "Hello there, friend. Bye."


@pytest.fixture(scope="module")
def server(scripted_model, tmp_path_factory):
    strict, reasoner = (
        shutil.copytree(scripted_model, tmp_path_factory.mktemp(name), dirs_exist_ok=True)
        for name in ("strict", "reasoner")
    )
    (strict / "chat_template.jinja").write_text(read_template("gemma3") + "{{ '<go:greet>' }}")
    # As in a fine-tune, only tokenizer_config.json names the model's EOS token.
    (strict / "generation_config.json").write_text(json.dumps({"eos_token_id": 0}))
    # This model emits <think> as one token, and its template has no enable_thinking variable.
    (reasoner / "chat_template.jinja").write_text(CHAT_TEMPLATE.replace("enable_thinking", "unset"))
    tokenizer_path = reasoner / "tokenizer.json"
    tokenizer_path.write_text(tokenizer_path.read_text().replace(r"<think>\nLet me", "<think>"))
    with start_server(f"strict={strict}", f"reasoner={reasoner}") as running:
        yield running


def test_generation_stops_at_tokenizer_eos_token(server):
    messages = [{"role": "user", "content": "Start."}, {"role": "user", "content": "No, wait."}]
    [choice] = server.client.chat.completions.create(
        model="strict", messages=messages, temperature=0, max_tokens=20
    ).choices
    assert (choice.message.content, choice.finish_reason) == (GREETING, "stop")


def test_strict_template_accepts_agent_histories(server):
    items = [{"role": "developer", "content": "Use metres."}, {"role": "user", "content": "Hi"}]
    response = server.client.responses.create(
        model="strict", instructions="Be brief.", input=items, temperature=0
    )
    assert response.output_text == GREETING

    call = {"type": "tool_use", "id": "t1", "name": "read", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "t1", "content": "done"}
    messages = [
        {"role": "user", "content": "Read it."},
        {"role": "system", "content": "Answer in French."},
        {"role": "assistant", "content": [call]},
        {"role": "user", "content": [result, {"type": "text", "text": "Sum it up."}]},
    ]
    message = server.anthropic.messages.create(
        model="strict", messages=messages, max_tokens=20, extra_body={"temperature": 0}
    )
    assert message.content[0].text == GREETING


@pytest.mark.parametrize(("effort", "expected"), [("low", "ponder."), ("none", None)])
def test_reasoning_can_be_disabled_without_template_support(server, effort, expected):
    messages = [{"role": "user", "content": "think"}]
    response = server.client.chat.completions.create(
        model="reasoner", messages=messages, reasoning_effort=effort, temperature=0, max_tokens=9
    )
    assert getattr(response.choices[0].message, "reasoning", None) == expected
