"""/v1/responses/{id} and /v1/responses/{id}/input_items."""

from typing import Annotated, Literal

import falcon
import msgspec
from msgspec import Meta

from tiercel.api.coordinator_client import call_coordinator
from tiercel.api.http.request import Request, parse_input
from tiercel.api.openai.content import ContentPart
from tiercel.api.openai.items import Item
from tiercel.api.openai.response_storage import read_items, read_part
from tiercel.api.translation.fields import Json, reject_if_set
from tiercel.api.translation.response_formatter import send_json
from tiercel.errors import ApiError, quote_text
from tiercel.rpc.common import Ack
from tiercel.rpc.responses import DeleteResponse


class ResponseQuery(msgspec.Struct):
    stream: bool = False  # Declared only so that it can be rejected.


class InputItemQuery(msgspec.Struct):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


class StoredResponsesResource:
    @parse_input(ResponseQuery, "query")
    def on_get(
        self, request: Request, response: falcon.Response, query: ResponseQuery, response_id: str
    ) -> None:
        """Get a stored response."""
        reject_if_set(
            query, "stream", reason="is not supported: a response's events are not stored"
        )
        response.data = bytes(read_part(request, response_id, "response"))

    def on_delete(self, request: Request, response: falcon.Response, response_id: str) -> None:
        """Delete a stored response."""
        call_coordinator(request, DeleteResponse(response_id), Ack)
        send_json(response, {"id": response_id, "object": "response.deleted", "deleted": True})

    @parse_input(InputItemQuery, "query")
    def on_get_items(
        self, request: Request, response: falcon.Response, query: InputItemQuery, response_id: str
    ) -> None:
        """List the input items of a stored response."""
        items = [entry.item for entry in read_items(request, response_id, "input")]
        if query.order == "desc":
            items.reverse()
        if query.after is not None:
            ids = [item.id for item in items]
            if query.after not in ids:
                message = f"The response has no input item {quote_text(query.after)}."
                raise ApiError(404, message, "item_not_found", "after")
            items = items[ids.index(query.after) + 1 :]
        page = items[: query.limit]
        page_ids = [item.id for item in page] or [""]
        listing = {"object": "list", "data": list(map(_format_input_item, page))}
        cursors = {"first_id": page_ids[0], "last_id": page_ids[-1]}
        send_json(response, listing | cursors | {"has_more": len(items) > len(page)})


def _format_input_item(item: Item) -> Json:
    """Add the fields that a request may omit and a listed item must have."""
    fields: Json = {"type": "message", "status": "completed"} | msgspec.to_builtins(item)
    if fields["type"] == "reasoning":
        return fields | {"summary": []}
    if fields["type"] != "message":
        return fields
    content = item.content or []
    parts = [ContentPart(type="text", text=content)] if isinstance(content, str) else content
    text_fields: Json = {"type": "input_text"}
    if item.role == "assistant":
        text_fields = {"type": "output_text", "annotations": []}
    formatted_parts = [
        ({"detail": "auto"} if part.type == "input_image" else {})
        | msgspec.to_builtins(part)
        | ({} if part.text is None else text_fields)
        for part in parts
    ]
    return fields | {"content": formatted_parts}
