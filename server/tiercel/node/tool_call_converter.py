"""Converts calls to namespaced and custom tools, which the model makes as plain function calls."""

import json
import re
from collections.abc import Callable

from tiercel.rpc.common import Message
from tiercel.rpc.generation import Conversation, Generation, Tool, ToolCallDelta, ToolCallStart

_INPUT_OPENING = re.compile(r'[^:]*:\s*"')
# The content of a JSON string, up to its closing quote or an incomplete escape or surrogate pair.
_COMPLETE_CONTENT = re.compile(
    r'(?:[^"\\]++|\\[^u]|\\u(?![dD][89abAB])....|\\u....\\u....)*+', re.DOTALL
)


def convert_tool_calls(
    request: Generation, emit: Callable[[Message], None]
) -> Callable[[Message], None]:
    """Return a function that converts an event and passes it to `emit`."""
    options = request.source.tools if isinstance(request.source, Conversation) else None
    definitions = options.definitions if options else []
    tools = {tool.name: tool for tool in definitions if tool.namespace or tool.is_custom}
    return _ToolCallConverter(tools, emit).emit_event if tools else emit


class _ToolCallConverter:
    def __init__(self, tools: dict[str, Tool], emit: Callable[[Message], None]) -> None:
        self._tools, self._emit = tools, emit
        self._decoders: dict[tuple[int, int], _InputDecoder] = {}  # by choice and call index

    def emit_event(self, event: Message) -> None:
        match event:
            case ToolCallStart(choice_index, index, call_id, name) if name in self._tools:
                tool = self._tools[name]
                if tool.is_custom:
                    self._decoders[choice_index, index] = _InputDecoder()
                event = ToolCallStart(
                    choice_index, index, call_id, tool.local_name, tool.namespace, tool.is_custom
                )
            case ToolCallDelta(choice_index, index, text):
                if decoder := self._decoders.get((choice_index, index)):
                    event = ToolCallDelta(choice_index, index, decoder.decode_text(text))
                    if not event.text:
                        return
        self._emit(event)


class _InputDecoder:
    """Incrementally extracts the value from a JSON object whose only member is a string."""

    def __init__(self) -> None:
        self._buffer, self._is_in_value = "", False

    def decode_text(self, json_text: str) -> str:
        self._buffer += json_text
        if not self._is_in_value:
            if not (opening := _INPUT_OPENING.match(self._buffer)):
                return ""
            self._buffer, self._is_in_value = self._buffer[opening.end() :], True
        content = _COMPLETE_CONTENT.match(self._buffer)
        assert content
        self._buffer = self._buffer[content.end() :]
        return str(json.loads(f'"{content[0]}"', strict=False))
