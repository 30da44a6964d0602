"""Limits the total number of events that a worker buffers for slow clients."""

from typing import Protocol

from tiercel.rpc.common import Message
from tiercel.rpc.generation import TextDelta

MAX_BACKLOG_SIZE = 2**19  # events and logprobs, of about 130 bytes each


class BacklogConsumer(Protocol):
    def abort_stream(self) -> None: ...


class Backlog:
    def __init__(self) -> None:
        self._sizes: dict[BacklogConsumer, int] = {}
        self._total_size = 0

    def add_message(self, consumer: BacklogConsumer, message: Message) -> None:
        """Count `message`. Above MAX_BACKLOG_SIZE, abort the streams with the largest backlogs."""
        size = _get_message_size(message)
        self._sizes[consumer] = self._sizes.get(consumer, 0) + size
        self._total_size += size
        while self._total_size > MAX_BACKLOG_SIZE:
            slowest = max(self._sizes, key=self._sizes.__getitem__)
            self.remove_consumer(slowest)
            slowest.abort_stream()

    def remove_messages(self, consumer: BacklogConsumer, messages: list[Message]) -> None:
        if consumer_size := self._sizes.get(consumer):
            size = min(consumer_size, sum(map(_get_message_size, messages)))
            self._sizes[consumer] -= size
            self._total_size -= size

    def remove_consumer(self, consumer: BacklogConsumer) -> None:
        self._total_size -= self._sizes.pop(consumer, 0)


def count_logprobs(message: Message) -> int:
    logprobs = message.logprobs if isinstance(message, TextDelta) else None
    return sum(1 + len(entry.top) for entry in logprobs) if logprobs else 0


def _get_message_size(message: Message) -> int:
    return 1 + count_logprobs(message)
