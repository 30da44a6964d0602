"""The Falcon application."""

import falcon
from falcon.routing import CompiledRouter

from tiercel.api.auth_middleware import AuthMiddleware
from tiercel.api.http import errors
from tiercel.api.http.cors import CorsMiddleware
from tiercel.api.http.request import Request
from tiercel.api.routes import add_routes
from tiercel.errors import ApiError
from tiercel.settings import Settings


def create_app(settings: Settings) -> falcon.App[Request, falcon.Response]:
    Request.settings = settings
    router = CompiledRouter()
    app = falcon.App(request_type=Request, router=router)
    if origins := settings.parse_cors_origins():
        app.add_middleware(CorsMiddleware(origins))
    app.add_middleware(AuthMiddleware(router, origins))
    app.req_options.strip_url_path_trailing_slash = True
    app.add_error_handler(Exception, _handle_error)
    app.add_error_handler(falcon.HTTPError, _handle_error)
    add_routes(app)
    return app


def _handle_error(
    request: Request, response: falcon.Response, exception: Exception, _: object
) -> None:
    if isinstance(exception, falcon.HTTPError):
        response.set_headers(exception.headers or {})
    error = errors.convert_exception(exception, request)
    if admission := request.admission:
        try:
            admission.wait_until_admitted()
        except ApiError as rejection:  # It takes precedence over an error in a pipelined body.
            error = rejection
        if error.headers:  # They are newer than the rate-limit headers from admission.
            admission.response_headers = {}
        admission.end_request(error.status, error.code, error.message)
    errors.send_error(request, response, error)
