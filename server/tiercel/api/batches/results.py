"""The lines of a batch's result files: OpenAI's format, and the number of the input line."""

import secrets
from typing import NamedTuple

import msgspec

from tiercel.api.batches.input_file import InputLine
from tiercel.api.http.errors import format_openai_error
from tiercel.api.translation.fields import Json
from tiercel.errors import ApiError
from tiercel.rpc.batches import BatchError

RESULT_ID_PREFIX = "batch_req_"


class LineResult(NamedTuple):
    record: Json
    error: BatchError | None  # None if the request succeeded


def format_response(
    line: InputLine, request_id: str | None, body: Json | msgspec.Raw | ApiError
) -> LineResult:
    """Format the outcome of a request that its endpoint has handled."""
    status, error = 200, None
    if isinstance(body, ApiError):
        status, error, body = body.status, _describe_error(line, body), format_openai_error(body)
    response = {"status_code": status, "request_id": request_id, "body": body}
    return LineResult(_format_record(line, response, None), error)


def format_rejection(line: InputLine, cause: ApiError) -> LineResult:
    """Format the outcome of a line that reached no endpoint."""
    error = _describe_error(line, cause)
    return LineResult(_format_record(line, None, error), error)


def encode_record(record: Json) -> bytes:
    return msgspec.json.encode(record) + b"\n"


def _describe_error(line: InputLine, error: ApiError) -> BatchError:
    code = error.code or format_openai_error(error)["error"]["type"]
    return BatchError(code, f"Line {line.number}: {error.message}", error.param, line.number)


def _format_record(line: InputLine, response: Json | None, error: BatchError | None) -> Json:
    return {
        "id": RESULT_ID_PREFIX + secrets.token_hex(12),
        "custom_id": line.custom_id,
        "line": line.number,
        "response": response,
        "error": error,
    }
