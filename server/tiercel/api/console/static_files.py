"""The console's static files. They contain no server data, so they need no API key."""

import hashlib
from functools import cache
from pathlib import Path

import falcon

from tiercel.api.http.request import Request

_MEDIA_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".svg": "image/svg+xml",
    ".txt": "text/plain; charset=utf-8",
}
_HEADERS = {
    # With Trusted Types and no policy, the browser does not parse any string as HTML.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}
_DIRECTORY = Path(__file__).parent


@cache
def _read_file(file: Path) -> tuple[bytes, str]:
    """Return the file's content and its entity tag."""
    content = file.read_bytes()
    return content, hashlib.sha256(content).hexdigest()


class StaticFileResource:
    def __init__(self, file: Path) -> None:
        self._file = file

    def on_get(self, request: Request, response: falcon.Response) -> None:
        content, etag = _read_file(self._file)
        response.etag = etag
        response.set_headers(_HEADERS)
        if etag in (request.if_none_match or ()):
            response.status = falcon.HTTP_NOT_MODIFIED
        else:
            response.data, response.content_type = content, _MEDIA_TYPES[self._file.suffix]

    on_head = on_get


STATIC_RESOURCES = {
    "/"
    if file.name == "index.html"
    else f"/console/{file.relative_to(_DIRECTORY)}": StaticFileResource(file)
    for file in _DIRECTORY.rglob("*")
    if file.suffix in _MEDIA_TYPES
}
