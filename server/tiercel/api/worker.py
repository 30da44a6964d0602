"""gunicorn's gevent worker, with socket timeouts and a drain that notifies clients."""

import gc
import resource
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import gevent
import gevent.ssl
import gunicorn.sock
from gevent.event import Event
from gevent.pool import Pool
from gevent.server import StreamServer
from gunicorn.workers.base_async import AsyncWorker
from gunicorn.workers.ggevent import GeventWorker

from tiercel.api import library_patches
from tiercel.api.server_certificate import ServerCertificate
from tiercel.errors import ApiError
from tiercel.process.garbage_collection import enable_gc_after_imports, set_full_gc_threshold
from tiercel.settings import Settings

_SOCKET_TIMEOUT_SECONDS = 90
_HANDSHAKE_TIMEOUT_SECONDS = 10
# The end of graceful_timeout, reserved for sending an error to requests that are still running.
_SHUTDOWN_NOTICE_SECONDS = 2
_DRAIN_POLL_SECONDS = 0.1  # also the grace period for a request that is already in transit


class Worker(GeventWorker):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # The keep-alive timeout of each connection that is between requests, by greenlet.
        self._idle_timeouts: dict[Any, gevent.Timeout] = {}

    def patch(self) -> None:
        gc.disable()  # Imports create many objects and little garbage. `run` enables it.
        gevent.config.track_greenlet_tree = False  # It records a stack trace at each spawn.
        with library_patches.restrict_entry_points():
            super().patch()

    def init_signals(self) -> None:
        super().init_signals()
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # The arbiter handles it as SIGTERM.

    def run(self) -> None:
        from tiercel.api.batches.runner import BatchRunner  # only after gevent's monkey-patching

        library_patches.patch_worker()
        # Raise the soft limit, usually 1,024, to the hard limit.
        _, max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max_open_files, max_open_files))
        settings = Settings.from_environment()
        self._certificate = ServerCertificate(settings, gevent.ssl) if settings.uses_tls else None
        enable_gc_after_imports()
        stop_event = Event()
        gevent.signal_handler(signal.SIGTERM, stop_event.set)
        connections = Pool(self.worker_connections)
        servers = []
        for listener in self.sockets:
            listener.setblocking(True)
            server = StreamServer(listener, partial(self.handle, listener), spawn=connections)
            if self.cfg.workers > 1:
                server.max_accept = 1  # Leaves some connections to the other workers.
            server.start()
            servers.append(server)
        batch_runner = BatchRunner(settings)
        while self.alive and not stop_event.wait(1):
            self.notify()
            set_full_gc_threshold(len(connections))
        self.alive = False
        for server in servers:
            server.close()
        batches_stopped = gevent.spawn(batch_runner.stop_batches, _SHUTDOWN_NOTICE_SECONDS)
        self._drain_connections(connections)
        batches_stopped.join()

    def _drain_connections(self, connections: Pool) -> None:
        # These modules must be imported after gevent's monkey-patching.
        from tiercel.api import rpc_connection
        from tiercel.api.http import websocket

        deadline = time.monotonic() + self.cfg.graceful_timeout - _SHUTDOWN_NOTICE_SECONDS
        while not connections.join(_DRAIN_POLL_SECONDS):
            self.notify()
            websocket.close_idle_sockets()
            for greenlet, timeout in list(self._idle_timeouts.items()):
                greenlet.kill(timeout, block=False)
            if time.monotonic() > deadline:
                rpc_connection.fail_all_calls(ApiError.unavailable("The server is shutting down."))
                connections.join(_SHUTDOWN_NOTICE_SECONDS / 2)
                return

    @contextmanager
    def timeout_ctx(self) -> Iterator[None]:  # type: ignore[override]
        with gevent.Timeout(self.cfg.keepalive, False) as timeout:
            self._idle_timeouts[gevent.getcurrent()] = timeout
            try:
                yield
            finally:
                del self._idle_timeouts[gevent.getcurrent()]

    def handle(self, listener: Any, client: Any, addr: Any) -> None:
        client.settimeout(_SOCKET_TIMEOUT_SECONDS)
        if self._certificate or self.cfg.is_ssl:
            try:
                with gevent.Timeout(_HANDSHAKE_TIMEOUT_SECONDS, TimeoutError):
                    client = self._wait_for_tls_context().wrap_socket(client, server_side=True)
            except OSError:
                return
        AsyncWorker.handle(self, listener, client, addr)

    def _wait_for_tls_context(self) -> Any:
        if self._certificate is None:  # TLS is configured by gunicorn's --certfile.
            return gunicorn.sock.ssl_context(self.cfg)
        while not (context := self._certificate.get_context()):
            gevent.sleep(0.05)
        return context

    def handle_request(self, listener_name: Any, req: Any, sock: Any, addr: Any) -> Any:
        if self._certificate:
            req.scheme = "https"
        try:
            return super().handle_request(listener_name, req, sock, addr)
        except TimeoutError:
            raise StopIteration from None  # gunicorn closes the connection without logging.
