"""A Realtime session's conversation: its items in order, each with its ChatMessage."""

from dataclasses import dataclass

import msgspec

from tiercel.api.openai.items import Item
from tiercel.api.translation.fields import MAX_MESSAGES
from tiercel.errors import ApiError, quote_text
from tiercel.rpc.generation import ChatMessage
from tiercel.settings import MIB


@dataclass
class HistoryEntry:
    item: Item
    message: ChatMessage
    size: int


class History:
    def __init__(self, max_mib: int) -> None:
        self._max_mib = max_mib
        # A circular doubly linked list of item ids, with None as its sentinel, so each edit is
        # O(1).
        self._next: dict[str | None, str | None] = {None: None}
        self._previous: dict[str | None, str | None] = {None: None}
        self._entries: dict[str, HistoryEntry] = {}
        self._size = 0

    def __contains__(self, item_id: str) -> bool:
        return item_id in self._entries

    def get_messages(self) -> list[ChatMessage]:
        messages, item_id = [], self._next[None]
        while item_id is not None:
            messages.append(self._entries[item_id].message)
            item_id = self._next[item_id]
        return messages

    def get_entry(self, item_id: str | None, param: str) -> HistoryEntry:
        if item_id not in self._entries:
            message = f"The conversation has no item {quote_text(item_id or '')}."
            raise ApiError.invalid(message, param, "item_not_found")
        return self._entries[item_id]

    def get_previous_id(self, item_id: str) -> str | None:
        return self._previous[item_id]

    def check_capacity(self) -> None:
        if len(self._entries) >= MAX_MESSAGES or self._size >= self._max_mib * MIB:
            raise ApiError.invalid(
                f"The conversation is at its limit of {MAX_MESSAGES} items or "
                f"{self._max_mib} MiB; delete some items.",
                "item",
            )

    def put_item(self, item: Item, message: ChatMessage, previous_id: str | None = None) -> None:
        """Replace the item with the same id, or insert `item` after `previous_id`.

        A `previous_id` of None appends the item, and "root" prepends it.
        """
        assert item.id
        if existing_entry := self._entries.get(item.id):
            self._size -= existing_entry.size
        elif previous_id is None:
            self._insert_after(self._previous[None], item.id)
        elif previous_id == "root":
            self._insert_after(None, item.id)
        else:
            self.get_entry(previous_id, "previous_item_id")
            self._insert_after(previous_id, item.id)
        size = len(msgspec.json.encode(item)) + len(message.content)
        size += sum(len(image.data) for image in message.images)
        self._entries[item.id] = HistoryEntry(item, message, size)
        self._size += size

    def delete_item(self, item_id: str) -> None:
        self._size -= self.get_entry(item_id, "item_id").size
        del self._entries[item_id]
        self._link_items(self._previous.pop(item_id), self._next.pop(item_id))

    def _insert_after(self, previous_id: str | None, item_id: str) -> None:
        self._link_items(item_id, self._next[previous_id])
        self._link_items(previous_id, item_id)

    def _link_items(self, first_id: str | None, second_id: str | None) -> None:
        self._next[first_id], self._previous[second_id] = second_id, first_id
