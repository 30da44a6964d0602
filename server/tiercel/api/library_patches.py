"""Every runtime patch to gunicorn and gevent, each with its reason.

These depend on the libraries' internals, so review them when either is upgraded. Behaviour that
can be changed by overriding a worker method is in `worker.py`.

The arbiter imports this module before gevent's monkey-patching, so it must not import Falcon or
the application at the top level.
"""

import signal
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from importlib import metadata
from types import SimpleNamespace
from typing import Any

import gevent.ssl
import gunicorn.http.parser
import gunicorn.http.wsgi
import gunicorn.util
import msgspec
from gunicorn.http.unreader import SocketUnreader

from tiercel.api.http.time_slice import TimeSlice
from tiercel.errors import ApiError

_MAX_COALESCED_BYTES = 2**16


def patch_arbiter(arbiter: Any) -> None:
    """Apply the arbiter's patches. Call this from the `on_starting` hook."""
    # If setproctitle is installed, gunicorn replaces the command line that ps and pkill match.
    vars(gunicorn.util)["_setproctitle"] = lambda title: None
    # gunicorn stops immediately on SIGINT. Drain as on SIGTERM; a second SIGINT does not wait.
    arbiter.handle_int = arbiter.handle_term


def preserve_early_sigterm(arbiter: Any, worker: Any) -> None:
    """Make a new worker exit on an early SIGTERM. Call this from the `post_fork` hook.

    Until a worker installs its own signal handlers it has the arbiter's, which put the signal in a
    queue that the worker never reads.
    """
    signal.signal(signal.SIGTERM, worker.handle_exit)
    if not arbiter.SIG_QUEUE.empty() and arbiter.SIG_QUEUE.get() == signal.SIGTERM:
        worker.alive = False


@contextmanager
def restrict_entry_points() -> Iterator[None]:
    """Limit the plugins of gevent's monkey-patching to gevent's own.

    For each module that it patches, gevent would read the metadata of every installed package.
    """
    read_entry_points = metadata.entry_points
    vars(metadata)["entry_points"] = metadata.distribution("gevent").entry_points.select
    try:
        yield
    finally:
        metadata.entry_points = read_entry_points


def patch_worker() -> None:
    """Apply a worker's patches. Call this once, after gevent's monkey-patching."""
    gunicorn.util.write_error = _write_json_error
    vars(gunicorn.http.parser)["SocketUnreader"] = _YieldingSocketReader
    vars(gunicorn.http.wsgi)["Response"] = _CoalescingResponse
    _isolate_tls_errors()


def _write_json_error(sock: Any, status_int: int, reason: str, mesg: str) -> None:
    """Respond to a request that gunicorn cannot parse with a JSON error, instead of HTML."""
    from tiercel.api.http.errors import format_openai_error

    body = msgspec.json.encode(format_openai_error(ApiError(status_int, mesg[:300] or reason)))
    headers = (
        f"HTTP/1.1 {status_int} {reason}\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    sock.sendall(headers.encode() + body)


class _YieldingSocketReader(SocketUnreader):
    """Yields between reads, so that a fast sender cannot starve the other connections."""

    # To discard the body of a rejected request, gunicorn copies this many bytes for each KiB.
    max_body_chunk = 2**16

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._time_slice = TimeSlice()

    def chunk(self, *arguments: Any) -> bytes:
        self._time_slice.yield_if_expired()
        return super().chunk(*arguments)


class _CoalescingResponse(gunicorn.http.wsgi.Response):
    """Sends a short body together with its headers, which saves a packet and a client's wakeup."""

    def write(self, arg: bytes) -> None:
        if self.headers_sent or len(arg) > _MAX_COALESCED_BYTES:
            super().write(arg)
            return
        client, parts = self.sock, list[bytes]()
        self.sock: Any = SimpleNamespace(sendall=parts.append)
        try:
            super().write(arg)
        finally:
            self.sock = client
        client.sendall(b"".join(parts))


def _isolate_tls_errors() -> None:
    """Keep one TLS connection's system error from failing another connection.

    Python 3.14 leaves such an error, ECONNRESET for example, in OpenSSL's error queue. All
    greenlets share that queue, so the next read that has to wait on any connection would report
    the error.
    """
    context = gevent.ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)

    def clear_after_error(method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def call_method(*arguments: Any, **options: Any) -> Any:
            try:
                return method(*arguments, **options)
            except OSError:
                # Python has no ERR_clear_error(), but calls it when it rejects a cipher list.
                with suppress(ssl.SSLError):
                    context.set_ciphers("")
                raise

        return call_method

    for name in ("do_handshake", "read", "write", "send", "unwrap"):
        setattr(gevent.ssl.SSLSocket, name, clear_after_error(getattr(gevent.ssl.SSLSocket, name)))
