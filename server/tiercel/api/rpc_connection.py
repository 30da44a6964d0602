"""The gevent transport for RPC sessions: a worker's connections to the coordinator and nodes."""

import time
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import closing, suppress
from functools import cache

import gevent
from gevent import socket, ssl
from gevent.event import Event
from gevent.lock import Semaphore

from tiercel.api.backlog import Backlog
from tiercel.errors import ApiError
from tiercel.rpc import nodes, tls
from tiercel.rpc.common import Ack, Cancel, Failure, Message
from tiercel.rpc.control import CheckLiveness
from tiercel.rpc.frames import NOTIFICATION_ID, RpcError, encode_frame
from tiercel.rpc.session import Reply, RpcSession, unwrap_reply
from tiercel.settings import get_socket_path

# Takes the reason for a connection failure, and returns an error that names the peer.
_ErrorFactory = Callable[[str], ApiError]

_CONNECT_TIMEOUT_SECONDS = 3  # long enough for a role to restart
_SEND_TIMEOUT_SECONDS = 30
_MAX_BATCH_SIZE = 256
_SLOW_READER_FAILURE = Failure(408, "The client read the stream too slowly.", "slow_reader")
_backlog = Backlog()


class RpcCall:
    """Buffers the replies to one call, in order."""

    def __init__(self, connection: "RpcConnection") -> None:
        self.connection = connection
        self._replies: deque[Message] = deque()
        self._reply_event = Event()
        self._has_waiter = self._is_closed = False
        self.id = connection.session.open_call(self.deliver_message)

    def deliver_message(self, message: Message) -> None:
        self._replies.append(message)
        self._reply_event.set()
        if not (self._has_waiter or self._is_closed):
            _backlog.add_message(self, message)

    def abort_stream(self) -> None:
        self.close()
        self._replies.clear()
        self.deliver_message(_SLOW_READER_FAILURE)

    def receive_messages(self, timeout: float | None) -> list[Message]:
        """Return the next batch of replies, or an empty list after `timeout` seconds."""
        replies = self._replies
        if not replies:
            self._reply_event.clear()
            self._has_waiter = True
            self._reply_event.wait(timeout)
            self._has_waiter = False
        batch = [replies.popleft() for _ in range(min(len(replies), _MAX_BATCH_SIZE))]
        _backlog.remove_messages(self, batch)
        return batch

    def close(self, *, completed: bool = False) -> None:
        """Stop receiving replies, and cancel the call unless it has `completed`."""
        self._is_closed = True
        _backlog.remove_consumer(self)
        if self.connection.session.close_call(self.id) and not completed:
            self.connection.send_notification(Cancel(), self.id)


class RpcConnection:
    """Multiplexes the calls of many greenlets over one socket."""

    def __init__(self, address: str, make_error: _ErrorFactory, retry_seconds: float) -> None:
        """Connect to `address`, retrying for `retry_seconds`. Raise ApiError on failure."""
        self.session = RpcSession(is_client=True)
        self._make_error, self._is_probing = make_error, False
        self._send_lock = Semaphore()
        self._socket = self._connect_with_retries(address, time.monotonic() + retry_seconds)
        gevent.spawn(self._read_replies)

    @property
    def is_open(self) -> bool:
        return self.session.close_failure is None

    def start_call(self, message: Message) -> RpcCall:
        """Send `message`. If the connection is lost, the call receives a Failure."""
        call = RpcCall(self)
        try:
            frame = encode_frame([(call.id, message)])
        except Exception:
            call.close(completed=True)  # The peer never saw the call, so do not send Cancel.
            raise
        self._send_frame(frame)
        return call

    def call_method(self, message: Message, reply_type: type[Reply]) -> Reply:
        """Return the single reply to `message`, or raise ApiError."""
        return self.receive_reply(self.start_call(message), reply_type)

    def receive_reply(self, call: RpcCall, reply_type: type[Reply]) -> Reply:
        """Close `call` and return its single reply, or raise ApiError."""
        reply = self.receive_first_replies(call)[0]
        call.close(completed=True)
        return unwrap_reply(reply, reply_type)

    def receive_first_replies(self, call: RpcCall) -> list[Message]:
        """Return at least one reply, or cancel `call` and raise ApiError after the RPC timeout."""
        if not (replies := call.receive_messages(nodes.RPC_TIMEOUT_SECONDS)):
            call.close()
            raise self._make_error(nodes.UNRESPONSIVE_REASON)
        return replies

    def send_notification(self, message: Message, call_id: int = NOTIFICATION_ID) -> None:
        """Send `message` from a new greenlet, so that the caller never blocks."""
        gevent.spawn(self._send_frame, encode_frame([(call_id, message)]))

    def probe_liveness(self) -> None:
        """In the background, close the connection and fail its calls unless the peer responds."""

        def run_probe() -> None:
            try:
                self.call_method(CheckLiveness(), Ack)
            except ApiError:
                self._close(nodes.UNRESPONSIVE_REASON)
            self._is_probing = False

        if not self._is_probing:
            self._is_probing = True
            gevent.spawn(run_probe)

    def _connect_with_retries(self, address: str, deadline: float) -> socket.socket:
        while True:
            try:
                return _connect_socket(address)
            except OSError:
                if time.monotonic() >= deadline:
                    raise self._make_error(nodes.STOPPED_REASON) from None
            gevent.sleep(0.01)

    def _send_frame(self, frame: bytearray) -> None:
        try:
            with self._send_lock, gevent.Timeout(_SEND_TIMEOUT_SECONDS, TimeoutError):
                self._socket.sendall(frame)
        except TimeoutError:
            self._close(nodes.UNRESPONSIVE_REASON)
        except OSError:
            self._close(nodes.STOPPED_REASON)

    def _read_replies(self) -> None:
        with closing(self._socket), suppress(OSError):  # RpcError is an OSError.
            while data := self._socket.recv(2**18):
                for _, message in self.session.receive_data(data):
                    raise RpcError(f"an API worker does not accept {type(message).__name__} calls")
        self._close(nodes.STOPPED_REASON)

    def _close(self, reason: str) -> None:
        self.session.close(Failure.from_error(self._make_error(reason)))
        self._socket.close()


def _connect_socket(address: str) -> socket.socket:
    if tcp_address := tls.parse_tcp_address(address):
        context = tls.create_client_context("api", ssl_module=ssl)
        tcp_socket = socket.create_connection(tcp_address, _CONNECT_TIMEOUT_SECONDS)
        tcp_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        tls_socket: socket.socket = context.wrap_socket(
            tcp_socket, server_hostname=tls.NODE_HOSTNAME
        )
        tls_socket.settimeout(None)
        return tls_socket
    unix_socket = socket.socket(socket.AF_UNIX)
    if error_number := unix_socket.connect_ex(address):
        unix_socket.close()
        raise OSError(error_number)
    return unix_socket


# Keyed by address. Connections are opened on first use, which is after gunicorn forks the worker.
_connections: dict[str, RpcConnection] = {}
_connect_locks: defaultdict[str, Semaphore] = defaultdict(Semaphore)


def _get_connection(address: str, make_error: _ErrorFactory, retry_seconds: float) -> RpcConnection:
    if (connection := _connections.get(address)) and connection.is_open:
        return connection
    deadline = time.monotonic() + _CONNECT_TIMEOUT_SECONDS
    with _connect_locks[address]:
        if address not in _connections or not _connections[address].is_open:
            if time.monotonic() > deadline:  # Earlier lock holders have just failed to connect.
                raise make_error(nodes.STOPPED_REASON)
            _connections[address] = RpcConnection(address, make_error, retry_seconds)
        return _connections[address]


def get_node_connection(node_name: str, address: str) -> RpcConnection:
    def make_error(reason: str) -> ApiError:
        return ApiError.unavailable(nodes.format_node_error(node_name, reason), nodes.NODE_LOST)

    return _get_connection(address, make_error, 0)


def get_coordinator_connection() -> RpcConnection:
    def make_error(reason: str) -> ApiError:
        return ApiError.unavailable(f"The coordinator {reason}.")

    return _get_connection(_get_coordinator_address(), make_error, _CONNECT_TIMEOUT_SECONDS)


@cache
def _get_coordinator_address() -> str:
    return get_socket_path("coordinator")


def fail_all_calls(error: ApiError) -> None:
    for connection in _connections.values():
        connection.session.fail_calls(Failure.from_error(error))
