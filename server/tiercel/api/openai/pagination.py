"""The list object of OpenAI's cursor pagination."""

from tiercel.api.translation.fields import Json


def format_page(items: list[Json], has_more: bool) -> Json:
    ids = [item["id"] for item in items] or [None]
    cursors = {"first_id": ids[0], "last_id": ids[-1]}
    return {"object": "list", "data": items, **cursors, "has_more": has_more}
