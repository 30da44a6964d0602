"""Downloads an image from a host that --image-hosts lists."""

import http.client
from collections.abc import Callable, Collection
from contextlib import closing
from functools import partial
from string import punctuation
from urllib.parse import quote, urljoin, urlsplit

from tiercel import __version__
from tiercel.api.files.source import AttachmentSource
from tiercel.errors import ApiError, get_first_line, quote_text
from tiercel.settings import ImageHost

DOWNLOAD_TIMEOUT_SECONDS = 30  # for all the images of a request
_MAX_REDIRECTS = 5
_MAX_URL_LENGTH = 2**13
_CHUNK_BYTES = 2**16
_REDIRECT_STATUSES = (301, 302, 303, 307, 308)
_CONNECTION_TYPES: dict[str, type[http.client.HTTPConnection]] = {
    "http": http.client.HTTPConnection,
    "https": http.client.HTTPSConnection,
}
_HEADERS = {"User-Agent": f"tiercel/{__version__}", "Accept": "image/*"}


class _DownloadError(Exception):
    """The message completes "The image cannot be downloaded: "."""


def download_image(
    source: AttachmentSource,
    url: str,
    timeout_seconds: float,
    write_chunk: Callable[[bytes], None],
    param: str,
) -> None:
    """Pass the body of `url` to `write_chunk`, which enforces the size limit. Raise ApiError."""
    if not (hosts := source.settings.parse_image_hosts()):
        raise ApiError.invalid(
            f"'{param}' is a URL, which the server does not fetch unless its operator lists the "
            "host in --image-hosts. Send a data URL, base64 or a 'file_id'.",
            param,
            "invalid_image_url",
        )
    timeout_error = _DownloadError(f"the downloads exceed {DOWNLOAD_TIMEOUT_SECONDS} s")
    try:
        with source.limit_duration(timeout_seconds, timeout_error):
            for _ in range(_MAX_REDIRECTS + 1):
                if not (location := _request_url(url, hosts, write_chunk)):
                    return
                url = urljoin(url, location)
        raise _DownloadError(f"it has more than {_MAX_REDIRECTS} redirects")
    except (_DownloadError, OSError, ValueError, http.client.HTTPException) as error:
        message = f"The image in '{param}' cannot be downloaded: {get_first_line(error)[:300]}."
        raise ApiError.invalid(message, param, "invalid_image_url") from None


def _request_url(
    url: str, hosts: Collection[ImageHost], write_chunk: Callable[[bytes], None]
) -> str | None:
    """Return the location of a redirect, or None after the body has been read."""
    if len(url) > _MAX_URL_LENGTH:
        raise _DownloadError(f"the URL exceeds {_MAX_URL_LENGTH} characters")
    parts = urlsplit(url)
    if not (connection_type := _CONNECTION_TYPES.get(parts.scheme)):
        raise _DownloadError(f"the scheme {quote_text(parts.scheme)} is not http or https")
    # The connection gets the host and the port that were checked, so the URL is parsed only once.
    host, port = parts.hostname or "", parts.port or connection_type.default_port
    is_default_port = port == connection_type.default_port
    if (host, port) not in hosts and not (is_default_port and (host, None) in hosts):
        raise _DownloadError(f"{quote_text(f'{host}:{port}')} is not listed in --image-hosts")
    target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
    with closing(connection_type(host, port, timeout=DOWNLOAD_TIMEOUT_SECONDS)) as connection:
        connection.request("GET", quote(target, safe=punctuation), headers=_HEADERS)
        with connection.getresponse() as response:
            location = response.getheader("Location")
            if response.status in _REDIRECT_STATUSES and location:
                return location
            if response.status != http.HTTPStatus.OK:
                raise _DownloadError(f"the host answered with status {response.status}")
            for chunk in iter(partial(response.read, _CHUNK_BYTES), b""):
                write_chunk(chunk)
    return None
