"""Maps exceptions to ApiError, and ApiError to each API's error body."""

import logging
import re
from typing import Any

import falcon
import msgspec

from tiercel.errors import ApiError, quote_text

OLLAMA_PATH_PREFIX = "/api/"

_log = logging.getLogger(__name__)
_OPENAI_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
}
_ANTHROPIC_ERROR_TYPES = _OPENAI_ERROR_TYPES | {
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
}
_VALIDATION_ERROR_PATTERN = re.compile(
    r"(?P<problem>.*?)(?: - at `(?:key` in `)?\$\.?(?P<path>[^`]*)`)?", re.DOTALL
)
_MISSING_FIELD_PATTERN = re.compile(r"Object missing required field `(.+)`")


def convert_exception(exception: Exception, request: falcon.Request) -> ApiError:
    """Return the error to report for `exception`, and log the exception if it is unexpected."""
    if isinstance(exception, ApiError):
        return exception
    if isinstance(exception, falcon.HTTPError):
        reason = exception.description or exception.title.partition(" ")[2]
        message = f"{reason}: {request.method} {quote_text(request.path)}."
        return ApiError(exception.status_code, message)
    _log.error("Unhandled exception in request to %s", quote_text(request.path), exc_info=exception)
    return ApiError.internal()


def convert_validation_error(error: msgspec.ValidationError) -> ApiError:
    """Return a 400 that names the invalid field, which msgspec gives only in its message."""
    error_match = _VALIDATION_ERROR_PATTERN.fullmatch(str(error))
    assert error_match
    problem, path = error_match["problem"][:300], error_match["path"]
    if missing_match := _MISSING_FIELD_PATTERN.fullmatch(problem):
        param = f"{path}.{missing_match[1]}" if path else missing_match[1]
        return make_missing_parameter_error(param)
    if not path:
        return ApiError.invalid(f"The request is not valid: {problem}.")
    param = path.removesuffix("[...]")
    return ApiError.invalid(f"Invalid '{param}': {problem}.", param, "invalid_value")


def make_missing_parameter_error(param: str) -> ApiError:
    return ApiError.invalid(f"'{param}' is required.", param, "missing_required_parameter")


def format_openai_error(error: ApiError) -> dict[str, Any]:
    error_type = "server_error" if error.status >= 500 else "invalid_request_error"
    error_type = _OPENAI_ERROR_TYPES.get(error.status, error_type)
    return {
        "error": {
            "message": error.message,
            "type": error_type,
            "param": error.param,
            "code": error.code,
        }
    }


def format_anthropic_error(error: ApiError) -> dict[str, Any]:
    error_type = _ANTHROPIC_ERROR_TYPES.get(error.status) or (
        "api_error" if error.status >= 500 else "invalid_request_error"
    )
    return {"type": "error", "error": format_openai_error(error)["error"] | {"type": error_type}}


def format_ollama_error(error: ApiError) -> dict[str, Any]:
    return {"error": error.message}


def send_error(request: falcon.Request, response: falcon.Response, error: ApiError) -> None:
    """Write `error` to `response`, in the format of the requested route."""
    if request.path.startswith("/v1/messages"):
        body = format_anthropic_error(error)
    elif request.path.startswith(OLLAMA_PATH_PREFIX):
        body = format_ollama_error(error)
    else:
        body = format_openai_error(error)
    response.status, response.content_type = error.status, falcon.MEDIA_JSON
    response.data = msgspec.json.encode(body)
    response.set_headers(error.headers or {})
    if error.status == 503:
        response.retry_after = 1
