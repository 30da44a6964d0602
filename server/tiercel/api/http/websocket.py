"""A WebSocket on gunicorn's socket. Nothing is queued, so a slow peer blocks only itself."""

import errno
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import falcon
import gevent
import wsproto
from gevent.event import Event
from gevent.lock import Semaphore
from wsproto import events
from wsproto.connection import ConnectionState
from wsproto.frame_protocol import CloseReason
from wsproto.utilities import ProtocolError

from tiercel.api.disconnect import CLIENT_DISCONNECTED
from tiercel.api.http.request import Request
from tiercel.api.http.time_slice import TimeSlice
from tiercel.errors import ApiError
from tiercel.rpc.common import Failure
from tiercel.settings import MIB

_PING_INTERVAL_SECONDS = 20
_MAX_UNANSWERED_PINGS = 15
_CLOSE_TIMEOUT_SECONDS = 2
_MAX_READ_AHEAD_BYTES = 2**18
_open_sockets: set["WebSocket"] = set()


class WebSocket:
    def __init__(self, request: Request) -> None:
        """Parse the handshake. Raise ApiError if `request` is not a WebSocket upgrade."""
        self.active_response_count = 0  # A drain closes the socket only when this is 0.
        self._socket: Any = request.env["gunicorn.socket"]
        self._max_message_bytes = request.settings.max_body_mib * MIB
        self._request_id, self._memory_limiter = request.id, request.memory_limiter
        self._send_lock = Semaphore()
        self._deferred_events: deque[events.Event] = deque()  # from `read_ahead`
        self._protocol = wsproto.WSConnection(wsproto.ConnectionType.SERVER)
        headers = [
            (name.encode(), value.encode("latin-1"))
            for name, value in request.headers_lower.items()
        ]
        try:
            self._protocol.initiate_upgrade_connection(headers, "/")
        except Exception as error:  # from wsproto or h11
            raise ApiError(426, f"This route requires a WebSocket upgrade: {error}.") from None
        handshake = next(self._protocol.events())
        assert isinstance(handshake, events.Request)
        self.subprotocols = handshake.subprotocols

    def accept_connection(
        self, response: falcon.Response, run_session: Callable[[], None], subprotocol: str | None
    ) -> None:
        """Complete the handshake and call `run_session` when the response body is iterated."""

        def generate_body() -> Iterator[bytes]:
            _open_sockets.add(self)
            try:
                headers = [(b"x-request-id", self._request_id.encode())]
                self._send_events(events.AcceptConnection(subprotocol, extra_headers=headers))
                run_session()
            finally:
                _open_sockets.discard(self)
                self._memory_limiter.release_bytes()
            yield _abort_http_response()

        # The status stays 200: Falcon discards the body of a 101 response.
        response.stream = generate_body()

    def receive_messages(self) -> Iterator[bytes]:
        """Yield complete messages until the connection closes."""
        message = bytearray()
        for event in self._receive_events():
            match event:
                case events.Message(data=data) if self._protocol.state is ConnectionState.OPEN:
                    fragment = data.encode() if isinstance(data, str) else data
                    message += fragment
                    if (
                        self._reserve_or_close(len(message), len(fragment))
                        and event.message_finished
                    ):
                        yield bytes(message)
                        message.clear()
                        self._memory_limiter.release_bytes()
                case events.Ping():
                    self._send_events(event.response())
                case events.CloseConnection():
                    self._send_events(event.response())
                    return

    @contextmanager
    def read_ahead(self, on_close: Callable[[Failure], None]) -> Iterator[None]:
        """Answer pings and detect a close while the consumer of `receive_messages` is blocked.

        It receives the other events afterwards.
        """

        def read_until_close() -> None:
            self._defer_events()
            on_close(CLIENT_DISCONNECTED)

        reader = gevent.spawn(read_until_close)
        try:
            yield
        finally:
            with self._send_lock:  # The reader must not stop in the middle of a frame.
                reader.kill()

    def send_messages(self, messages: list[str]) -> None:
        """Send `messages`, unless the connection is closing. Safe to call from any greenlet."""
        self._send_events(*map(events.TextMessage, messages))

    def close(self, code: int, reason: str) -> None:
        self._send_events(events.CloseConnection(code, reason))
        gevent.spawn_later(_CLOSE_TIMEOUT_SECONDS, self._socket.close)

    def _reserve_or_close(self, message_size: int, fragment_size: int) -> bool:
        """Reserve memory for a fragment. If a limit is exceeded, close and return False."""
        if message_size > self._max_message_bytes:
            message = f"The message exceeds the limit of {self._max_message_bytes // MIB} MiB."
            self.close(CloseReason.MESSAGE_TOO_BIG, message)
            return False
        try:
            self._memory_limiter.reserve_bytes(fragment_size)
        except ApiError as error:
            self.close(CloseReason.TRY_AGAIN_LATER, error.message)
            return False
        return True

    def _receive_events(self) -> Iterator[events.Event]:
        unanswered_pings, time_slice = 0, TimeSlice()
        while unanswered_pings < _MAX_UNANSWERED_PINGS:
            data = None
            try:
                with gevent.Timeout(_PING_INTERVAL_SECONDS, False):
                    data = self._socket.recv(2**16)
            except OSError:
                return
            unanswered_pings = 0 if data else unanswered_pings + 1
            if data is None:
                self._send_events(events.Ping())
            else:
                self._protocol.receive_data(data or None)
                for event in self._protocol.events():
                    yield event
                    while self._deferred_events:
                        yield self._deferred_events.popleft()
                    time_slice.yield_if_expired()

    def _defer_events(self) -> None:
        """Return when the connection closes. Above a size limit, block without reading."""
        received_bytes = 0
        while True:
            for event in self._protocol.events():
                if isinstance(event, events.Ping):
                    self._send_events(event.response())
                    continue
                self._deferred_events.append(event)
                if isinstance(event, events.CloseConnection):
                    return
            if received_bytes > _MAX_READ_AHEAD_BYTES:
                Event().wait()
            try:
                data = self._socket.recv(2**16)
            except OSError:
                return
            received_bytes += len(data)
            self._protocol.receive_data(data or None)

    def _send_events(self, *outgoing: events.Event) -> None:
        with self._send_lock, suppress(ProtocolError):
            try:
                self._socket.sendall(b"".join(map(self._protocol.send, outgoing)))
            except OSError:
                self._socket.close()  # This ends receive_messages().


def _abort_http_response() -> NoReturn:
    """Raise an error on which gunicorn closes the socket without logging or an HTTP response."""
    raise OSError(errno.ENOTCONN, "the WebSocket has closed")


def close_idle_sockets() -> None:
    for socket in [socket for socket in _open_sockets if not socket.active_response_count]:
        _open_sockets.discard(socket)
        gevent.spawn(socket.close, CloseReason.GOING_AWAY, "The server is shutting down.")
