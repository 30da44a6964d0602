"""Drops the oldest messages of a conversation that does not fit in the context."""

from bisect import bisect_left
from collections.abc import Callable
from functools import cache

from msgspec.structs import replace

from tiercel.rpc.generation import ChatMessage, Conversation

_OUTPUT_FRACTION = 4  # At most one in this many tokens of the context is reserved for the output.
_MARKUP_CHARACTERS = 16  # an estimate of what a template adds to a message
_IMAGE_CHARACTERS = 4096  # an estimate of the text that has as many tokens as an image


def truncate_conversation(
    conversation: Conversation,
    count_tokens: Callable[[Conversation], int],
    max_model_len: int,
    max_tokens: int | None,
) -> Conversation:
    """Return a conversation that leaves room for the output, or else the best attempt.

    The leading system messages, the last user message and the last message are always kept, and a
    tool call is dropped together with its results.
    """
    messages = conversation.messages
    start = next((i for i, message in enumerate(messages) if message.role != "system"), 0)
    last_user = max((i for i, message in enumerate(messages) if message.role == "user"), default=-1)
    # A step of about a quarter of the context: the cut, and so the cached prefix, seldom changes.
    cuts = _list_cuts(messages, start, step_characters=max_model_len)

    def drop_messages(cut: int) -> Conversation:
        question = [messages[last_user]] if start <= last_user < cut else []
        return replace(conversation, messages=[*messages[:start], *question, *messages[cut:]])

    count_remaining = cache(lambda cut: count_tokens(drop_messages(cut)))
    reserved_count = min(max_tokens or max_model_len, max_model_len // _OUTPUT_FRACTION)
    for max_length in (max_model_len - reserved_count, max_model_len - 1):
        index = _find_first_fit(cuts, count_remaining, max_length)
        if index < len(cuts):
            return drop_messages(cuts[index])
    return drop_messages(cuts[-1])


def _find_first_fit(cuts: list[int], count_remaining: Callable[[int], int], max_length: int) -> int:
    if count_remaining(cuts[0]) <= max_length:  # the usual case
        return 0
    return bisect_left(cuts, True, lo=1, key=lambda cut: count_remaining(cut) <= max_length)


def _list_cuts(messages: list[ChatMessage], start: int, step_characters: int) -> list[int]:
    """Return the candidate indices of the first kept message, in increasing order.

    Each but the last depends only on the messages before it, so it is the same in later turns.
    """
    cuts, last_cut, character_count = [start], start, 0
    for index in range(start, len(messages)):
        message = messages[index]
        if message.role != "tool":
            last_cut = index
            if character_count >= step_characters:
                cuts.append(index)
                character_count = 0
        character_count += _MARKUP_CHARACTERS + len(message.content)
        character_count += sum(len(call.arguments) for call in message.tool_calls)
        character_count += _IMAGE_CHARACTERS * len(message.images)
    return list(dict.fromkeys([*cuts, last_cut]))
