"""Extracts a request's credential, which the coordinator verifies."""

import re

import falcon

from tiercel.errors import quote_text
from tiercel.rpc.control import Credential
from tiercel.settings import Settings, is_loopback

_HOST_PATTERN = re.compile(r"\[(.*)\](?::\d+)?|([^:]*)(?::\d+)?")
# A browser cannot set headers on a WebSocket, so it sends the API key as a subprotocol.
_SUBPROTOCOL_KEY_PATTERN = re.compile(r"openai-insecure-api-key\.([\w-]+)")
_PROXY_HEADERS = ("Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Real-IP", "Via")


def read_credential(request: falcon.Request, settings: Settings) -> Credential:
    scheme, _, bearer = request.get_header("Authorization", default="").strip().partition(" ")
    subprotocol_match = _SUBPROTOCOL_KEY_PATTERN.search(
        request.get_header("Sec-WebSocket-Protocol", default="")
    )
    tokens = [
        bearer.strip() if scheme.lower() == "bearer" else "",
        request.get_header("x-api-key", default="").strip(),
        subprotocol_match[1] if subprotocol_match else "",
    ]
    # A client that sends both headers may put a placeholder in one of them.
    token = max(tokens, key=lambda token: (token.startswith("tk_"), bool(token)))
    # REMOTE_ADDR is empty on a Unix socket. On TCP, SERVER_NAME is the listener's address.
    peer = request.env.get("REMOTE_ADDR")
    is_local = not peer or (is_loopback(peer) and is_loopback(request.env["SERVER_NAME"]))
    return Credential(token or None, is_local, _get_nonlocal_reason(request, settings))


def format_origin_error(origin: str) -> str:
    return f"Requests from the origin {quote_text(origin)} are not allowed; see --cors-origins."


def _get_nonlocal_reason(request: falcon.Request, settings: Settings) -> str:
    """Return why a server without keys must reject this request from loopback, or "".

    A web page can reach loopback under its own host name (DNS rebinding) or with a cross-origin
    request. A proxy on the same machine makes every remote client appear local.
    """
    for header in _PROXY_HEADERS:
        if request.get_header(header) is not None:
            return (
                f"A server without keys rejects proxied requests (header {header} is set). "
                "Create an API key with `tiercel keys create`."
            )
    host = request.get_header("Host", default="localhost")
    host_match = _HOST_PATTERN.fullmatch(host)
    if not host_match or not is_loopback(host_match[1] or host_match[2] or ""):
        return f"The host {quote_text(host)} is not a loopback name."
    origin = request.get_header("Origin")
    if origin is None or origin == f"{request.scheme}://{host}":
        return ""
    return "" if origin in settings.parse_cors_origins() else format_origin_error(origin)
