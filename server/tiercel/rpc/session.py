"""The state of one end of an RPC connection, without I/O.

The asyncio transport (`RpcProtocol`) and the gevent transport (the API's `RpcConnection`) both use
it, and add only their own way to read, write and wait.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import TypeVar

from tiercel.rpc.common import Failure, Message
from tiercel.rpc.frames import NOTIFICATION_ID, Envelope, FrameReader, RpcError

Reply = TypeVar("Reply", bound=Message)
ReplyHandler = Callable[[Message], None]


class RpcSession:
    """Allocates call ids, and routes each reply to the handler of its call."""

    def __init__(self, *, is_client: bool) -> None:
        # Both ends can start calls: the client uses odd ids, and the server even ids.
        self._call_id_parity = int(is_client)
        self._call_ids = itertools.count(2 + self._call_id_parity, 2)
        self._reply_handlers: dict[int, ReplyHandler] = {}  # by call id
        self._frame_reader = FrameReader()
        self.close_failure: Failure | None = None  # set once the session is closed

    def open_call(self, on_reply: ReplyHandler) -> int:
        """Return a new call id. On a closed session, the call fails immediately."""
        call_id = next(self._call_ids)
        if self.close_failure:
            on_reply(self.close_failure)
        else:
            self._reply_handlers[call_id] = on_reply
        return call_id

    def close_call(self, call_id: int) -> bool:
        """Discard any further replies to `call_id`. Return whether the call was open."""
        return self._reply_handlers.pop(call_id, None) is not None

    def receive_data(self, data: bytes) -> Iterator[Envelope]:
        """Deliver the replies in `data`, and yield the peer's calls, cancels and notifications.

        Raise RpcError if a frame is invalid.
        """
        for call_id, message in self._frame_reader.decode_frames(data):
            if call_id == NOTIFICATION_ID or call_id % 2 != self._call_id_parity:
                yield call_id, message
            elif on_reply := self._reply_handlers.get(call_id):
                on_reply(message)

    def fail_calls(self, failure: Failure) -> None:
        for on_reply in list(self._reply_handlers.values()):
            on_reply(failure)

    def close(self, failure: Failure) -> None:
        """End all open and future calls with `failure`, unless the session is already closed."""
        if not self.close_failure:
            self.close_failure = failure
            self.fail_calls(failure)
            self._reply_handlers.clear()


def unwrap_reply(reply: Message, reply_type: type[Reply]) -> Reply:
    """Return `reply`. Raise ApiError if it is a Failure, or RpcError if its type is wrong."""
    if isinstance(reply, Failure):
        raise reply.to_error()
    if not isinstance(reply, reply_type):
        raise RpcError(f"expected a {reply_type.__name__} reply, got {type(reply).__name__}")
    return reply
