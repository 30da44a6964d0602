"""Tool calls and reasoning through a server whose scripted models have real chat templates."""

import json

import pytest

from tests.support.scripted_model import save_single_script_model
from tests.support.server import start_server
from tests.support.templates import read_template

# For each template, the tokens of a reply. Those in a list of their own are special tokens.
SCRIPTS = {
    "qwen3_5_think": [
        *("Let me", " ponder.\n", ["</think>"], "\n\n<tool_call>\n<function=wea"),
        *('ther>\n<parameter=city>\n"Os', 'lo"\n<b>\n</para', "meter>\n<parameter=days>\n3"),
        "\n</parameter>\n</function>\n</tool_call>",
    ],
    "glm4moe": [
        *("\n<think>Let me", " ponder.</think>\n", ["<tool_call>"], "weather\n<arg_key>ci"),
        *('ty</arg_key>\n<arg_value>"Oslo"\n<b>', "</arg_value>\n<arg_key>days</arg_key>\n"),
        *("<arg_value>3</arg_value>\n", ["</tool_call>"]),
    ],
    "mistral_medium_3_5": [
        *(["[THINK]"], "Let me", " ponder.", ["[/THINK]"], ["[TOOL_CALLS]"], "weather[ARGS]"),
        '{"city": "\\"Oslo\\"\\n<b>", "days": 3}',
    ],
    "gemma4_v5": [
        *(["<|channel>"], "thought\nLet me", " ponder.\n", ["<channel|>"], ["<|tool_call>"]),
        *('call:weather{city:<|"|>"Os', 'lo"\n<b><|"|>,days:3}', ["<tool_call|>"]),
    ],
    "lfm2_2_5_v4": [
        *("<think>Let me", " ponder.</think>", ["<|tool_call_start|>"], "[weather(city='\"Os"),
        *("lo\"\\n<b>', days=3)]", ["<|tool_call_end|>"]),
    ],
    "gptoss": [
        *(["<|channel|>"], "analysis<|message|>Let me", " ponder.", ["<|end|>"], ["<|start|>"]),
        *("assistant<|channel|>commentary to=functions.weather ", ["<|constrain|>"]),
        'json<|message|>{"city": "\\"Oslo\\"\\n<b>", "days": 3}',
    ],
    "granite": [
        *(["<|tool_call|>"], '[{"name": "weather", "argu'),
        'ments": {"city": "\\"Oslo\\"\\n<b>", "days": 3}}]',
    ],
}
HARMONY_ANSWER = [["<|channel|>"], "final ", ["<|message|>"], "It will", " rain!!"]
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
TOOL = {
    "type": "function",
    "function": {"name": "weather", "parameters": PARAMETERS, "strict": True},
}
EXPECTED_ARGUMENTS = {"city": '"Oslo"\n<b>', "days": 3}
MESSAGES = [{"role": "user", "content": "Will it rain?"}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = []
    for name, script in (SCRIPTS | {"gptoss:answer": HARMONY_ANSWER}).items():
        template_name = name.partition(":")[0]
        tokens = [item if isinstance(item, str) else item[0] for item in script]
        special_tokens = [item[0] for item in script if isinstance(item, list)]
        directory = tmp_path_factory.mktemp(template_name)
        save_single_script_model(directory, tokens, read_template(template_name), special_tokens)
        models.append(f"{name}={directory}")
    with start_server(*models) as running:
        yield running


@pytest.mark.parametrize("name", SCRIPTS)
@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_call_is_returned_streamed_and_replayed(server, name, tool_choice):
    chat = server.client.chat.completions
    request = {"model": name, "tools": [TOOL], "tool_choice": tool_choice, "temperature": 0}
    request["max_tokens"] = 40
    with chat.stream(messages=MESSAGES, **request) as stream:
        streamed = stream.get_final_completion()
    for response in (streamed, chat.create(messages=MESSAGES, **request)):
        [choice] = response.choices
        message, [call] = choice.message, choice.message.tool_calls
        assert (choice.finish_reason, message.content or None) == ("tool_calls", None)
        expected_reasoning = None if name == "granite" else "Let me ponder."
        assert getattr(message, "reasoning", None) == expected_reasoning
        assert call.function.name == "weather"
        assert json.loads(call.function.arguments) == EXPECTED_ARGUMENTS

    result = {"role": "tool", "tool_call_id": call.id, "content": "Rain."}
    history = [*MESSAGES, message.model_dump(exclude_none=True), result]
    usage = chat.create(messages=history, **request | {"max_tokens": 1}).usage
    assert usage.prompt_tokens > response.usage.prompt_tokens + response.usage.completion_tokens


def test_bracket_reasoning_is_separated_without_tools(server):
    response = server.client.chat.completions.create(
        model="mistral_medium_3_5", messages=MESSAGES, temperature=0, max_tokens=4
    )
    message = response.choices[0].message
    assert (message.reasoning, message.content or None) == ("Let me ponder.", None)
    assert response.usage.completion_tokens_details.reasoning_tokens == 4


def test_harmony_header_is_not_in_content_or_logprobs(server):
    [choice] = server.client.chat.completions.create(
        model="gptoss:answer", messages=MESSAGES, temperature=0, max_tokens=9, logprobs=True
    ).choices
    assert choice.message.content == "It will rain!!"
    assert [item.token for item in choice.logprobs.content] == ["It will", " rain!!"]


@pytest.mark.parametrize("name", ["gemma4_v5", "gptoss"])
def test_reasoning_budget_closes_block_in_model_syntax(server, name):
    message = server.anthropic.messages.create(
        model=name,
        messages=MESSAGES,
        max_tokens=150,
        thinking={"type": "enabled", "budget_tokens": 1},
        tools=[{"name": "weather", "input_schema": {"type": "object"}}],
        tool_choice={"type": "tool", "name": "weather"},
        extra_body={"temperature": 0},
    )
    thinking, call = message.content
    assert (thinking.thinking, call.name, call.input) == ("Let me", "weather", {})
