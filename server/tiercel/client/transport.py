"""HTTP requests over `http.client`, which takes the least CPU from a server on the same cores."""

import json
import ssl
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

JsonObject = dict[str, Any]

_TIMEOUT_SECONDS = 1800
_MAX_ERROR_BYTES = 2**16
_MAX_ERROR_LENGTH = 500


class ServerError(HTTPException):
    """The server rejected or failed a request, or does not implement the OpenAI API."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Credentials:
    api_key: str = field(default="", repr=False)
    ssl_context: ssl.SSLContext | None = None  # None trusts the system's CAs.


ANONYMOUS = Credentials()


def open_connection(url: str, credentials: Credentials = ANONYMOUS) -> HTTPConnection:
    parts = urlsplit(url)
    if parts.scheme == "https":
        return HTTPSConnection(
            parts.netloc, timeout=_TIMEOUT_SECONDS, context=credentials.ssl_context
        )
    return HTTPConnection(parts.netloc, timeout=_TIMEOUT_SECONDS)


@contextmanager
def post_json(
    url: str, path: str, body: JsonObject, credentials: Credentials = ANONYMOUS
) -> Iterator[HTTPResponse]:
    """POST `body` and yield the response. Leaving the context closes the connection.

    `url` may end with the /v1 that `path` starts with.
    """
    with closing(open_connection(url, credentials)) as connection:
        yield _send_request(connection, url, path, json.dumps(body).encode(), credentials)


def list_models(url: str, credentials: Credentials = ANONYMOUS) -> list[JsonObject]:
    with closing(open_connection(url, credentials)) as connection:
        listing = _send_request(connection, url, "/v1/models", None, credentials).read()
    try:
        return [model for model in json.loads(listing)["data"] if isinstance(model["id"], str)]
    except (ValueError, LookupError, TypeError):
        raise ServerError("the response of /v1/models is not a list of models") from None


def get_error_message(error: object) -> str:
    """Return the truncated message of `error`, an OpenAI error object or a string."""
    message = error.get("message", error) if isinstance(error, dict) else error
    return str(message)[:_MAX_ERROR_LENGTH]


def _send_request(
    connection: HTTPConnection, url: str, path: str, body: bytes | None, credentials: Credentials
) -> HTTPResponse:
    headers = {"Content-Type": "application/json"} if body else {}
    if credentials.api_key:
        headers["Authorization"] = f"Bearer {credentials.api_key}"
    prefix = urlsplit(url).path.rstrip("/").removesuffix("/v1")
    connection.request("POST" if body else "GET", prefix + path, body, headers)
    response = connection.getresponse()
    if response.status == 200:
        return response
    text = response.read(_MAX_ERROR_BYTES).decode(errors="replace")
    try:
        reason = json.loads(text)["error"]
    except (ValueError, LookupError, TypeError):
        reason = " ".join(text.split()) or response.reason
    raise ServerError(f"HTTP {response.status}: {get_error_message(reason)}", response.status)
