"""Assembles the input of a response from the request's items and from stored responses."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import msgspec
from msgspec.structs import replace

from tiercel.api.files.attachments import AttachmentReader
from tiercel.api.files.source import AttachmentSource
from tiercel.api.openai.content import ContentPart
from tiercel.api.openai.items import Item
from tiercel.api.openai.response_storage import StoredItem
from tiercel.api.translation.fields import MAX_MESSAGES, raise_missing_parameter
from tiercel.errors import ApiError, quote_text
from tiercel.rpc.generation import ChatMessage
from tiercel.rpc.responses import ResponsePart
from tiercel.settings import MIB

# An id that this server assigns names the response that stores the item, so items need no index.
_ITEM_ID = re.compile(r"[a-z]+_(?P<request_id>[0-9a-f]{24})-(?P<is_input>in)?\d+")

# Returns the items in one part of the stored response with an id, or raises ApiError (404).
ItemReader = Callable[[str, ResponsePart], list[StoredItem]]


class ResponseInput:
    """The whole conversation before a response, without its instructions."""

    def __init__(
        self,
        source: AttachmentSource,
        read_items: ItemReader,
        items: list[Item],
        previous_id: str | None,
        *,
        can_truncate: bool,
    ) -> None:
        self._source, self._attachments = source, AttachmentReader(source)
        self._read_items = read_items
        self._max_bytes = source.settings.max_body_mib * MIB
        self._referenced_parts: dict[tuple[str, ResponsePart], dict[str | None, StoredItem]] = {}
        self._referenced_bytes = 0
        self._entries: list[StoredItem] = []
        self.messages: list[ChatMessage] = []
        for entry in self._read_history(previous_id, can_truncate) if previous_id else ():
            self._add_entry(entry, "previous_response_id")
        for index, item in enumerate(items):
            param = f"input[{index}]"
            entry = self._resolve_reference(item, param) if item.is_reference else StoredItem(item)
            self._add_entry(entry, param)

    def list_stored_items(self, request_id: str) -> list[StoredItem]:
        """Return the items with unique ids, which pagination needs."""
        entries: dict[str, StoredItem] = {}
        for index, entry in enumerate(self._entries):
            item_id = entry.item.id
            if not item_id or item_id in entries:
                prefix = "msg" if entry.item.role else "item"
                item_id = f"{prefix}_{request_id}-in{index}"
            entries[item_id] = replace(entry, item=replace(entry.item, id=item_id))
        return list(entries.values())

    def _add_entry(self, entry: StoredItem, param: str) -> None:
        item, file_count = entry.item, self._attachments.file_count
        message = entry.message or item.to_message(self._attachments, param)
        if entry.message:  # Its images' positions are those in an earlier request.
            message = message.relocate_images(param)
        elif message.images or self._attachments.file_count > file_count:
            content, output = _remove_file_data(item.content), _remove_file_data(item.output)
            entry = StoredItem(replace(item, content=content, output=output), message)
        self._entries.append(entry)
        self.messages.append(message)

    def _read_history(self, previous_id: str, can_truncate: bool) -> list[StoredItem]:
        message = f"Previous response with id {quote_text(previous_id)} not found."
        error = ApiError.invalid(message, "previous_response_id", "previous_response_not_found")
        with self._replace_not_found(error):
            history = self._read_items(previous_id, "input")
            history += self._read_items(previous_id, "output")
        size = sum(map(_get_size, history))
        if len(history) <= MAX_MESSAGES and size <= self._max_bytes:
            return history
        if not can_truncate:
            raise ApiError.invalid(
                f"The stored conversation exceeds {MAX_MESSAGES} items or "
                f"{self._max_bytes // MIB} MiB. Start a new one, or set 'truncation' to 'auto'.",
                "previous_response_id",
                "context_length_exceeded",
            )
        return _drop_older_half(history, size)

    def _resolve_reference(self, reference: Item, param: str) -> StoredItem:
        item_id = reference.id or raise_missing_parameter(f"{param}.id")
        message = f"Item with id {quote_text(item_id)} not found."
        error = ApiError(404, message, "item_not_found", param)
        with self._replace_not_found(error):
            if not (match := _ITEM_ID.fullmatch(item_id)):
                raise error
            part: ResponsePart = "input" if match["is_input"] else "output"
            key = f"resp_{match['request_id']}", part
            if key not in self._referenced_parts:
                entries = self._read_items(*key)
                self._referenced_parts[key] = {entry.item.id: entry for entry in entries}
            if not (entry := self._referenced_parts[key].get(item_id)):
                raise error
        # The body limit counts only the short ids.
        self._referenced_bytes += (size := _get_size(entry))
        if self._referenced_bytes > self._max_bytes:
            message = f"The referenced items exceed {self._max_bytes // MIB} MiB."
            raise ApiError(413, message, "request_too_large", param)
        self._source.reserve_bytes(size)
        return entry

    @contextmanager
    def _replace_not_found(self, replacement: ApiError) -> Iterator[None]:
        try:
            yield
        except ApiError as error:
            if error.status != 404:
                raise
            replacement.message += (
                " It was not stored, or it has expired, been evicted or been deleted."
                if self._source.settings.store_responses
                else " This server does not store responses; send the conversation as 'input'."
            )
            raise replacement from None


def _get_size(entry: StoredItem) -> int:
    return len(msgspec.json.encode(entry))


def _drop_older_half(history: list[StoredItem], total_size: int) -> list[StoredItem]:
    """Keep the leading system messages, and the newer half of the rest by count and by size."""
    start = next(
        (i for i, entry in enumerate(history) if entry.item.role not in ("system", "developer")), 0
    )
    end, dropped_size = start, 0
    while end < len(history) and (2 * end < len(history) or 2 * dropped_size < total_size):
        dropped_size += _get_size(history[end])
        end += 1
    return history[:start] + history[end:]


def _remove_file_data(content: str | list[ContentPart] | None) -> str | list[ContentPart] | None:
    if not isinstance(content, list):
        return content
    return [replace(part, file_data=None, file=None, image_url=None) for part in content]
