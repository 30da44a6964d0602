"""Rewrites a conversation into the role sequences that stricter chat templates can express."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, takewhile

from msgspec.structs import replace

from tiercel.node.structured.model_formats import (
    END_TOOL_RESPONSE,
    TOOL_RESPONSE,
    CallText,
    ModelFormat,
)
from tiercel.rpc.generation import ChatMessage

_SEPARATOR = "\n\n"


@dataclass(frozen=True)
class MessageLayout:
    """A set of rewrites, each of which preserves all text and its order."""

    # Tool calls become assistant text.
    inline_calls: bool = False
    # Tool results become user text.
    inline_results: bool = False
    # Only the first message may be a system message, and adjacent messages have different roles.
    merge_roles: bool = False
    # Empty messages are inserted, so that user and assistant alternate, starting with the user.
    pad_roles: bool = False
    # The first system message becomes user text too.
    inline_system: bool = False

    def rewrite_messages(
        self, messages: list[ChatMessage], model_format: ModelFormat
    ) -> list[ChatMessage]:
        if self.inline_calls:
            messages = [_inline_calls(message, model_format) for message in messages]
        if self.inline_results:
            messages = list(_inline_results(messages))
        if self.merge_roles:
            messages = list(_merge_adjacent(_convert_system_messages(messages, self.inline_system)))
        if self.pad_roles:
            messages = list(_pad_roles(messages))
        messages = [part for message in messages for part in _split_calls(message, model_format)]
        return _pair_results(messages) if model_format.needs_adjacent_results else messages


def list_layouts(*, native_calls: bool, native_results: bool) -> list[MessageLayout]:
    """Return the layouts to try, starting with the one that changes the least."""
    inlining = [(False, False)] * native_calls + [(True, False)] * native_results + [(True, True)]
    return [
        layout
        for flags in inlining
        for layout in (
            MessageLayout(*flags),
            MessageLayout(*flags, merge_roles=True),
            MessageLayout(*flags, merge_roles=True, pad_roles=True),
            MessageLayout(*flags, merge_roles=True, pad_roles=True, inline_system=True),
        )
    ]


def add_instructions(messages: list[ChatMessage], instructions: str) -> list[ChatMessage]:
    """Append `instructions` to the leading system message, creating one if there is none."""
    if messages and messages[0].role == "system":
        content = messages[0].content + _SEPARATOR + instructions
        return [replace(messages[0], content=content), *messages[1:]]
    return [ChatMessage("system", instructions), *messages]


def _inline_calls(message: ChatMessage, model_format: ModelFormat) -> ChatMessage:
    if not message.tool_calls:
        return message
    content = _join_texts([message.content, model_format.format_calls(message.tool_calls)], "\n")
    return replace(message, content=content, tool_calls=[])


def _inline_results(messages: list[ChatMessage]) -> Iterator[ChatMessage]:
    for are_results, group in groupby(messages, lambda message: message.role == "tool"):
        if are_results:
            results = (
                f"{TOOL_RESPONSE}\n{message.content}\n{END_TOOL_RESPONSE}" for message in group
            )
            yield ChatMessage("user", "\n".join(results))
        else:
            yield from group


def _split_calls(message: ChatMessage, model_format: ModelFormat) -> Iterator[ChatMessage]:
    """Divide a message with tool calls into the messages that the format's templates accept."""
    calls = message.tool_calls
    if calls and message.content:
        if model_format.call_text is CallText.PRECEDING_MESSAGE:
            yield replace(message, tool_calls=[])
            message = replace(message, content="", reasoning=None)
        elif model_format.call_text is CallText.JOINED_WITH_REASONING:
            content = _join_texts([message.reasoning, message.content])
            message = replace(message, content=content, reasoning=None)
    if model_format.one_call_per_message:
        yield replace(message, tool_calls=calls[:1])
        yield from (ChatMessage(message.role, "", tool_calls=[call]) for call in calls[1:])
    else:
        yield message


def _pair_results(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Move each tool result to just after the message with its call."""
    groups: list[list[ChatMessage]] = []
    unanswered: dict[str | None, list[ChatMessage]] = {}  # groups, by call id
    for message in messages:
        if message.role == "tool" and message.tool_call_id in unanswered:
            unanswered.pop(message.tool_call_id).append(message)
            continue
        groups.append([message])
        if not message.tool_calls:  # A result is not moved across other text.
            unanswered.clear()
        unanswered |= {call.id: groups[-1] for call in message.tool_calls}
    return [message for group in groups for message in group]


def _convert_system_messages(
    messages: list[ChatMessage], include_leading: bool
) -> Iterator[ChatMessage]:
    """Convert system messages to user messages without moving them.

    Moving a late one to the start would invalidate the conversation's cached prefix.
    """
    leading: list[ChatMessage] = []
    if not include_leading:
        leading += takewhile(lambda message: message.role == "system", messages)
    yield from leading
    for message in messages[len(leading) :]:
        yield replace(message, role="user") if message.role == "system" else message


def _merge_adjacent(messages: Iterable[ChatMessage]) -> Iterator[ChatMessage]:
    for role, members in groupby(messages, lambda message: message.role):
        group = list(members)
        if role == "tool" or len(group) == 1:  # Each result keeps its own tool_call_id.
            yield from group
            continue
        yield ChatMessage(
            role,
            _join_texts(message.content for message in group),
            name=group[0].name if all(message.name == group[0].name for message in group) else None,
            reasoning=_join_texts(message.reasoning for message in group),
            tool_calls=[call for message in group for call in message.tool_calls],
        )


def _pad_roles(messages: list[ChatMessage]) -> Iterator[ChatMessage]:
    """Insert empty messages so that user and assistant alternate.

    Tool calls and their results belong to an assistant turn, which a text message must end.
    """
    assistant_is_next = False
    for message in messages:
        if message.role == "user" and assistant_is_next:
            yield ChatMessage("assistant", "")
        elif message.role in ("assistant", "tool") and not assistant_is_next:
            yield ChatMessage("user", "")
        if message.role != "system":
            assistant_is_next = message.role != "assistant" or bool(message.tool_calls)
        yield message
    if all(message.role == "system" for message in messages):
        yield ChatMessage("user", "")


def _join_texts(texts: Iterable[str | None], separator: str = _SEPARATOR) -> str:
    return separator.join(filter(None, texts))
