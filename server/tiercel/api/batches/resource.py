"""/v1/batches."""

from typing import Annotated, Literal

import falcon
import msgspec
from msgspec import Meta

from tiercel.api.batches.runner import request_poll
from tiercel.api.coordinator_client import call_coordinator
from tiercel.api.endpoints import ENDPOINTS
from tiercel.api.http.request import Request, parse_input
from tiercel.api.openai.pagination import format_page
from tiercel.api.translation.fields import Json
from tiercel.api.translation.response_formatter import send_json
from tiercel.rpc import batches

_Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]],
    Meta(max_length=16),
]


class OutputExpiry(msgspec.Struct):
    seconds: Annotated[int, Meta(ge=3600, le=30 * 86400)]
    anchor: Literal["created_at"] = "created_at"


class BatchRequest(msgspec.Struct):
    input_file_id: str
    endpoint: Literal[*ENDPOINTS]  # type: ignore[valid-type]
    completion_window: Literal["24h"]
    metadata: _Metadata | None = None
    output_expires_after: OutputExpiry | None = None


class BatchQuery(msgspec.Struct):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=100)] = 20


class BatchesResource:
    @parse_input(BatchRequest)
    def on_post(self, request: Request, response: falcon.Response, body: BatchRequest) -> None:
        """Create a batch from an uploaded JSONL file."""
        lifetime_seconds = body.output_expires_after.seconds if body.output_expires_after else None
        call = batches.CreateBatch(
            body.input_file_id, body.endpoint, body.metadata, lifetime_seconds
        )
        _send_batch(request, response, call)
        request_poll()

    @parse_input(BatchQuery, "query")
    def on_get(self, request: Request, response: falcon.Response, query: BatchQuery) -> None:
        """List your batches, newest first."""
        call = batches.ListBatches(query.after, query.limit)
        page = call_coordinator(request, call, batches.BatchList)
        send_json(response, format_page(list(map(_format_batch, page.batches)), page.has_more))

    def on_get_item(self, request: Request, response: falcon.Response, batch_id: str) -> None:
        """Get a batch."""
        _send_batch(request, response, batches.GetBatch(batch_id))

    def on_post_cancel(self, request: Request, response: falcon.Response, batch_id: str) -> None:
        """Cancel a batch. It keeps the results that it already has."""
        _send_batch(request, response, batches.CancelBatch(batch_id))
        request_poll()


def _send_batch(request: Request, response: falcon.Response, call: batches.BatchCall) -> None:
    send_json(response, _format_batch(call_coordinator(request, call, batches.BatchInfo)))


def _format_batch(batch: batches.BatchInfo) -> Json:
    progress = batch.progress
    times = {
        "created_at": batch.created,
        "expires_at": batch.expires,
        "in_progress_at": batch.started,
        "cancelling_at": batch.cancel_requested,
        "finalizing_at": batch.ended if batch.status == "completed" else None,
    } | {
        f"{status}_at": batch.ended if batch.status == status else None
        for status in ("completed", "failed", "expired", "cancelled")
    }
    errors = sorted(progress.errors, key=lambda error: error.line or 0)
    return {
        "id": batch.id,
        "object": "batch",
        "endpoint": batch.endpoint,
        "model": batch.model,
        "status": batch.status,
        "completion_window": "24h",
        "input_file_id": batch.input_file_id,
        "output_file_id": batch.result_file_ids.get("output"),
        "error_file_id": batch.result_file_ids.get("error"),
        "errors": {"object": "list", "data": errors} if errors else None,
        "metadata": batch.metadata,
        "request_counts": {
            "total": progress.total_count,
            "completed": progress.completed_count,
            "failed": progress.failed_count,
        },
        "usage": {
            "input_tokens": progress.input_tokens,
            "input_tokens_details": {"cached_tokens": progress.cached_tokens},
            "output_tokens": progress.output_tokens,
            "output_tokens_details": {"reasoning_tokens": progress.reasoning_tokens},
            "total_tokens": progress.input_tokens + progress.output_tokens,
        },
    } | {name: value and int(value) for name, value in times.items()}
