"""Detects that a client has closed its connection, without reading from it."""

import select
from collections.abc import Callable
from typing import Any

import gevent
import gevent.monkey

from tiercel.rpc.common import CLIENT_CLOSED_REQUEST, Failure

CLIENT_DISCONNECTED = Failure(CLIENT_CLOSED_REQUEST, "The client closed the connection.")

# gevent's patched poll switches greenlets, which is not allowed in a watcher callback.
_poll = gevent.monkey.get_original("select", "poll")
_POLL_INTERVAL_SECONDS = 0.1


class DisconnectWatcher:
    """Calls `on_disconnect` at most once. It runs in gevent's hub, so it must not block."""

    def __init__(self, descriptor: int, on_disconnect: Callable[[], object]) -> None:
        self._descriptor, self._on_disconnect = descriptor, on_disconnect
        self._watcher: Any = gevent.get_hub().loop.io(descriptor, 1)
        self._watcher.start(self._check_client)

    def close(self) -> None:
        self._watcher.stop()
        self._watcher.close()

    def _check_client(self) -> None:
        self._watcher.stop()
        poller = _poll()
        poller.register(self._descriptor, select.POLLRDHUP)
        if poller.poll(0):
            self._on_disconnect()
            return
        # The data is a pipelined request, or a TLS close_notify that precedes the disconnect. The
        # socket stays readable in both cases, so poll it on a timer from now on.
        self._watcher.close()
        self._watcher = gevent.get_hub().loop.timer(_POLL_INTERVAL_SECONDS)
        self._watcher.start(self._check_client)
