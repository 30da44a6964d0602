"""The asyncio transport for an RPC session. It can both make calls and handle them."""

import asyncio
import logging
from collections.abc import Coroutine
from functools import partial
from typing import Any, cast

from tiercel.errors import ApiError
from tiercel.rpc.common import Cancel, Failure, Message
from tiercel.rpc.frames import NOTIFICATION_ID, Envelope, RpcError, encode_frame
from tiercel.rpc.session import Reply, RpcSession, unwrap_reply

_HandlerCoroutine = Coroutine[Any, Any, Message]
HandlerResult = Message | _HandlerCoroutine | None

_MAX_WRITE_BUFFER_BYTES = 2**28  # With more unsent data, the peer has stopped reading.
_CONNECTION_CLOSED = Failure(503, "the connection is closed")
_log = logging.getLogger(__name__)


class RpcProtocol(asyncio.Protocol):
    def __init__(self, *, is_client: bool = False) -> None:
        self._loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[None] = self._loop.create_future()
        self._session = RpcSession(is_client=is_client)
        self._unsent_envelopes: list[Envelope] = []
        self._handler_tasks: dict[int, asyncio.Task[None]] = {}  # by call id

    def handle_call(self, call_id: int, message: Message) -> HandlerResult:
        """Return the call's final reply, a coroutine that returns it, or None to send nothing.

        Subclasses that accept calls override this, and may raise ApiError. The coroutine is
        cancelled if the peer cancels the call or the connection closes.
        """
        raise NotImplementedError

    def send_message(self, call_id: int, message: Message) -> None:
        """Queue `message`. All messages of one event loop iteration are sent as one frame."""
        if not self._unsent_envelopes:
            self._loop.call_soon(self._write_frame)
        self._unsent_envelopes.append((call_id, message))

    def send_notification(self, message: Message) -> None:
        self.send_message(NOTIFICATION_ID, message)

    async def call_method(self, message: Message, reply_type: type[Reply]) -> Reply:
        """Return the reply. Raise ApiError for a Failure, or RpcError if the connection closes."""
        future: asyncio.Future[Message] = self._loop.create_future()
        call_id = self._session.open_call(partial(_resolve_future, future))
        self.send_message(call_id, message)
        try:
            reply = await future
        finally:
            self._session.close_call(call_id)
        if reply is _CONNECTION_CLOSED:
            raise RpcError(_CONNECTION_CLOSED.message)
        return unwrap_reply(reply, reply_type)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        try:
            for call_id, message in self._session.receive_data(data):
                self._dispatch_message(call_id, message)
        except RpcError as error:
            _log.warning("Closing an RPC connection: %s", error)
            self.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set_result(None)
        self._session.close(_CONNECTION_CLOSED)
        for task in self._handler_tasks.values():
            task.cancel()

    def _dispatch_message(self, call_id: int, message: Message) -> None:
        if isinstance(message, Cancel):
            if task := self._handler_tasks.get(call_id):
                task.cancel()
            return
        try:
            result = self.handle_call(call_id, message)
        except Exception as error:
            result = to_failure(error)
        if isinstance(result, Message):
            if call_id != NOTIFICATION_ID:
                self.send_message(call_id, result)
        elif result is not None:
            task = self._loop.create_task(self._run_handler(call_id, result))
            self._handler_tasks[call_id] = task
            task.add_done_callback(partial(self._remove_handler, call_id, result))

    async def _run_handler(self, call_id: int, coroutine: _HandlerCoroutine) -> None:
        # Sending from this task puts the final reply in the same frame as the last events.
        try:
            self.send_message(call_id, await coroutine)
        except Exception as error:
            self.send_message(call_id, to_failure(error))

    def _remove_handler(self, call_id: int, coroutine: _HandlerCoroutine, _task: object) -> None:
        del self._handler_tasks[call_id]
        coroutine.close()  # The task may have been cancelled before the coroutine started.

    def _write_frame(self) -> None:
        envelopes, self._unsent_envelopes = self._unsent_envelopes, []
        if self.transport.is_closing():
            return
        if self.transport.get_write_buffer_size() > _MAX_WRITE_BUFFER_BYTES:
            self.transport.abort()
        else:
            self.transport.write(encode_frame(envelopes))


def to_failure(error: BaseException) -> Failure:
    """Convert `error`. Any error but an ApiError is logged and becomes a generic 500."""
    if not isinstance(error, ApiError):
        _log.error("An RPC handler failed", exc_info=error)
        error = ApiError.internal()
    return Failure.from_error(error)


def _resolve_future(future: asyncio.Future[Message], reply: Message) -> None:
    if not future.done():
        future.set_result(reply)
