"""Has the coordinator admit each request to a non-public route, before its body is read."""

import falcon
from falcon.routing import CompiledRouter

from tiercel.api.console.static_files import STATIC_RESOURCES
from tiercel.api.http.credentials import format_origin_error
from tiercel.api.http.request import Request
from tiercel.errors import ApiError

PUBLIC_PATHS = frozenset({"/health", "/healthz", "/livez", "/readyz"})
# This route's RPC checks the key itself. The console polls it, so it must not write audit records
# or count against rate limits.
ACTIVITY_PATH = "/console/activity"
# A short body for these paths is parsed while the coordinator checks the key, which saves a round
# trip. Their responders must have no side effect before they acquire a lease.
_PIPELINED_PATHS = frozenset({"/v1/embeddings", "/v1/rerank", "/v2/rerank", "/rerank"})
_MAX_PIPELINED_BYTES = 2**12


class AuthMiddleware:
    def __init__(self, router: CompiledRouter, allowed_origins: frozenset[str]) -> None:
        self._router, self._allowed_origins = router, allowed_origins

    def process_request(self, request: Request, response: falcon.Response) -> None:
        response.set_header("x-request-id", request.id)
        path = request.path
        is_console_request = request.method in ("GET", "HEAD") and (
            path in STATIC_RESOURCES or path == ACTIVITY_PATH
        )
        if is_console_request or path in PUBLIC_PATHS:
            return
        route_match = self._router.find(path)
        request.route_template = (route_match and route_match[3]) or "other"
        needs_node = request.method == "POST" and not path.startswith(("/v1/files", "/v1/batches"))
        request.admission = request.begin_admission(
            request.id, needs_node=needs_node, is_pipelined=needs_node and _can_pipeline(request)
        )
        if request.get_header("Sec-WebSocket-Key"):
            self._check_websocket_origin(request)

    def process_response(self, request: Request, response: falcon.Response, *_: object) -> None:
        if admission := request.admission:
            response.set_headers(admission.response_headers)
            if not admission.is_streaming:
                admission.end_request(response.status_code)

    def _check_websocket_origin(self, request: Request) -> None:
        """Reject a cross-origin WebSocket, since browsers do not apply CORS to WebSockets.

        The scheme is not compared, because a proxy may terminate TLS.
        """
        origin = request.get_header("Origin")
        if origin is None or origin in self._allowed_origins:
            return
        hosts = request.get_header("Host"), request.get_header("X-Forwarded-Host")
        if origin.partition("://")[2] not in hosts:
            raise ApiError(403, format_origin_error(origin))


def _can_pipeline(request: Request) -> bool:
    return (
        request.path in _PIPELINED_PATHS
        and 0 < (request.content_length or 0) <= _MAX_PIPELINED_BYTES
    )
