"""CORS for the origins in --cors-origins."""

import falcon

from tiercel.api.http.request import Request

_PREFLIGHT_HEADERS = {
    "Access-Control-Allow-Methods": "GET, POST, DELETE",
    "Access-Control-Allow-Private-Network": "true",
    "Access-Control-Max-Age": "600",
}


class CorsMiddleware:
    """Answers preflight requests before authentication.

    Falcon's CORSMiddleware needs a preflight to reach its route, but a preflight has no API key.
    """

    def __init__(self, allowed_origins: frozenset[str]) -> None:
        self._allowed_origins = allowed_origins

    def process_request(self, request: Request, response: falcon.Response) -> None:
        response.vary = ["Origin"]
        origin = request.get_header("Origin", default="")
        if origin not in self._allowed_origins:
            return
        response.set_header("Access-Control-Allow-Origin", origin)
        response.set_header("Access-Control-Expose-Headers", "*")
        if request.method == "OPTIONS" and request.get_header("Access-Control-Request-Method"):
            # SDKs send custom headers, and `*` does not cover Authorization.
            requested_headers = request.get_header("Access-Control-Request-Headers", default="")
            response.set_headers(
                _PREFLIGHT_HEADERS | {"Access-Control-Allow-Headers": requested_headers}
            )
            response.status, response.complete = 204, True
