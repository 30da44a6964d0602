"""The tool types and request shapes that coding agents send."""

import json

import anthropic
import pytest

from tests.support.scripted_model import FUNCTIONS
from tests.support.server import assert_error

CLOCK = {"type": "function"} | FUNCTIONS[1]
NAMESPACE = {"type": "namespace", "name": "time", "description": "Clocks.", "tools": [CLOCK]}
GRAMMAR = {"syntax": "lark", "definition": r'start: "say \"é\"" /\n/ "\\"'}
GRAMMAR_TEXT = 'say "é"\n\\'
CUSTOM = {"type": "custom", "name": "patch", "format": {"type": "grammar"} | GRAMMAR}
TOOLS = [CLOCK, NAMESPACE, CUSTOM, {"type": "web_search"}]


def count_tokens(client, **options):
    return client.responses.input_tokens.count(model="scripted", **options).input_tokens


def test_namespaced_call_carries_its_namespace_and_can_be_replayed(client):
    options = {"model": "scripted", "tools": TOOLS, "store": False}
    choice = {"type": "function", "name": "clock"}
    [plain] = client.responses.create(input="a", tool_choice=choice, **options).output
    choice |= {"namespace": "time"}
    [call] = client.responses.create(input="a", tool_choice=choice, **options).output
    assert (plain.name, plain.namespace) == ("clock", None)
    assert (call.name, call.namespace, call.arguments) == ("clock", "time", "{}")

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "noon"}
    reply = client.responses.create(input=[call, result], **options)
    assert reply.output_text == "The result came back."
    qualified = call.model_copy(update={"name": "time__clock", "namespace": None})
    assert reply.usage.input_tokens == count_tokens(client, input=[qualified, result], tools=TOOLS)


def test_custom_call_streams_input_that_matches_its_grammar(client):
    options = {"model": "scripted", "tools": TOOLS}
    choice = {"type": "custom", "name": "patch"}
    events = list(client.responses.create(input="a", tool_choice=choice, stream=True, **options))
    [call] = events[-1].response.output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "patch", GRAMMAR_TEXT)
    *deltas, done = [event for event in events if "custom_tool_call_input" in event.type]
    assert "".join(event.delta for event in deltas) == done.input == GRAMMAR_TEXT

    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "ok"}
    reply = client.responses.create(input=[call, result], **options)
    assert reply.output_text == "The result came back."


def test_chat_completion_calls_custom_tool(server, client):
    custom = {"name": "patch", "format": {"type": "grammar", "grammar": GRAMMAR}}
    messages = [{"role": "user", "content": "a"}]
    options = {"model": "scripted", "tools": [{"type": "custom", "custom": custom}]}
    forced = options | {"messages": messages, "tool_choice": "required"}
    message = client.chat.completions.create(**forced, parallel_tool_calls=False).choices[0].message
    [call] = message.tool_calls
    assert (call.type, call.custom.input) == ("custom", GRAMMAR_TEXT)
    chunks = server.read_sse_events("/v1/chat/completions", forced | {"parallel_tool_calls": False})
    deltas = [
        item for chunk in chunks for item in chunk["choices"][0]["delta"].get("tool_calls", ())
    ]
    assert "".join(delta["custom"]["input"] for delta in deltas) == GRAMMAR_TEXT

    messages += [message, {"role": "tool", "tool_call_id": call.id, "content": "ok"}]
    reply = client.chat.completions.create(messages=messages, **options)
    assert reply.choices[0].message.content == "The result came back."


def test_hosted_tool_is_omitted_unless_forced(server, client):
    search = {"type": "web_search"}
    assert count_tokens(client, input="a", tools=[search]) == count_tokens(client, input="a")
    for choice in (search, "required"):
        body = {"model": "scripted", "input": "a", "tools": [search], "tool_choice": choice}
        response = server.http.post("/v1/responses", json=body)
        assert_error(response, 400, param="tool_choice", message_part="'web_search'")

    options = {"model": "scripted", "messages": [{"role": "user", "content": "greet"}]}
    options |= {"max_tokens": 9, "tools": [{"type": "web_search_20250305", "name": "search"}]}
    assert server.anthropic.messages.create(**options).stop_reason == "end_turn"
    with pytest.raises(anthropic.BadRequestError, match="hosted tool"):
        server.anthropic.messages.create(**options, tool_choice={"type": "tool", "name": "search"})


def test_invalid_custom_grammar_names_its_tool(server):
    tool = CUSTOM | {"format": {"type": "grammar", "syntax": "regex", "definition": "(a"}}
    body = {"model": "scripted", "input": "a", "tools": [CLOCK, tool]}
    assert_error(server.http.post("/v1/responses", json=body), 400, message_part="'patch'")


def test_billing_header_does_not_reach_prompt(server, client):
    prompt, header = "Be careful. " * 40, "x-anthropic-billing-header: cc_version=1.0; cch={};"
    messages = [{"role": "user", "content": "greet"}]
    options = {"model": "scripted", "max_tokens": 1}
    blocks = [{"type": "text", "text": text} for text in (header.format(1), prompt)]
    for system in (prompt, blocks, f"{header.format(2)}\n{prompt}"):
        usage = server.anthropic.messages.create(system=system, messages=messages, **options).usage
        assert system is prompt or usage.input_tokens == 1
    messages.insert(0, {"role": "system", "content": header.format(3) + prompt})
    usage = client.chat.completions.create(messages=messages, **options).usage
    assert usage.prompt_tokens_details.cached_tokens == usage.prompt_tokens - 1


def test_overflow_uses_anthropic_wording(server):
    messages = [{"role": "user", "content": "word " * 1100}]
    with pytest.raises(
        anthropic.BadRequestError, match=r"prompt is too long: 11\d\d tokens > 1023"
    ):
        server.anthropic.messages.create(model="tiny:1b", messages=messages, max_tokens=1)


@pytest.mark.parametrize(
    "content", [[{"type": "tool_reference", "tool_name": "fetch"}], "truncated \ud83d"], ids=repr
)
def test_tool_result_content_is_accepted(server, content):
    call = {"type": "tool_use", "id": "t", "name": "read", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "t", "content": content}
    messages = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    body = json.dumps({"model": "scripted", "max_tokens": 9, "messages": messages})
    [block] = server.http.post("/v1/messages", content=body).json()["content"]
    assert block["text"] == "The result came back."


@pytest.mark.parametrize(
    "text",
    ["a\ud83d", "\udc00b", "\ud83d🦊\udc00", "\\ud83d\udc00", "\\\ud83d\\udc00 \ud83d\n"],
    ids=ascii,
)
def test_unpaired_surrogate_becomes_replacement_character(server, text):
    def tokenize(prompt):
        body = json.dumps({"model": "tiny:1b", "prompt": prompt})
        return server.http.post("/tokenize", content=body).json()["tokens"]

    expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert tokenize(text) == tokenize(expected)
