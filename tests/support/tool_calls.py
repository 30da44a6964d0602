"""Sample tool calls in the format of each model family."""

import json
from typing import NamedTuple

from tests.support.scripted_model import CITY_SCHEMA
from tiercel.rpc.generation import Tool, ToolOptions

TOOLS = ToolOptions(
    [Tool("f", None, json.dumps(CITY_SCHEMA))], ["f"], required=False, parallel=True
)
FIRST_ARGUMENTS, SECOND_ARGUMENTS = '{"city": "a\\\\"}', '{"city": "}\\""}'


class ToolCallSample(NamedTuple):
    template: str  # the part of the chat template that identifies the format
    output: str  # a model's output with two calls


TOOL_CALL_SAMPLES = {
    "hermes": ToolCallSample(
        "{% if tools %}<tool_call>",
        f'<tool_call>\n{{"name": "f", "arguments": {FIRST_ARGUMENTS}}}\n</tool_call>\n'
        f'<tool_call>\n{{"name": "f", "arguments": {SECOND_ARGUMENTS}}}\n</tool_call>',
    ),
    "llama 3": ToolCallSample(
        "{% if tools %}<|start_header_id|>ipython",
        f'{{"name": "f", "parameters": {FIRST_ARGUMENTS}}}; '
        f'{{"name": "f", "parameters": {SECOND_ARGUMENTS}}}',
    ),
    "mistral": ToolCallSample(
        "{% if tools %}[TOOL_CALLS]",
        f'[TOOL_CALLS] [{{"name": "f", "arguments": {FIRST_ARGUMENTS}}}, '
        f'{{"name": "f", "arguments": {SECOND_ARGUMENTS}}}]',
    ),
    "gemma 4": ToolCallSample(
        "{% if tools %}<|tool_call>call:",
        '<|tool_call>call:f{city:<|"|>a\\<|"|>}<tool_call|>'
        '<|tool_call>call:f{city:<|"|>}"<|"|>}<tool_call|>',
    ),
    "lfm2": ToolCallSample(
        "{% if tools %}<|tool_call_start|>",
        r"""<|tool_call_start|>[f(city="a\\"), f(city='}"')]<|tool_call_end|>""",
    ),
    "qwen xml": ToolCallSample(
        "{% if tools %}<parameter=",
        "<tool_call>\n<function=f>\n<parameter=city>\na\\\n</parameter>\n</function>\n</tool_call>\n"
        '<tool_call>\n<function=f>\n<parameter=city>\n}"\n</parameter>\n</function>\n</tool_call>',
    ),
    "mistral small 3.2": ToolCallSample(
        "{% if tools %}[TOOL_CALLS][ARGS]",
        f"[TOOL_CALLS]f[ARGS]{FIRST_ARGUMENTS}[TOOL_CALLS]f[ARGS]{SECOND_ARGUMENTS}",
    ),
}
