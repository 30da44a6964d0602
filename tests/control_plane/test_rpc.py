"""The RPC session, and both transports against an asyncio server."""

import asyncio

import pytest

from tiercel.api.rpc_connection import RpcConnection
from tiercel.errors import ApiError
from tiercel.rpc import control
from tiercel.rpc.common import Ack, Failure
from tiercel.rpc.frames import NOTIFICATION_ID, RpcError, encode_frame
from tiercel.rpc.protocol import RpcProtocol
from tiercel.rpc.session import RpcSession

CLOSED = Failure(503, "closed")


@pytest.mark.parametrize("is_client", [True, False])
def test_session_separates_replies_from_peer_calls(is_client):
    session, replies = RpcSession(is_client=is_client), []
    call_id = session.open_call(replies.append)
    peer_call_id = RpcSession(is_client=not is_client).open_call(None)
    peer_messages = [(peer_call_id, control.CheckLiveness()), (NOTIFICATION_ID, Ack())]
    assert list(session.receive_data(encode_frame([(call_id, Ack()), *peer_messages]))) == (
        peer_messages
    )
    assert replies == [Ack()]


def test_session_discards_replies_to_closed_call():
    session, replies = RpcSession(is_client=True), []
    call_id = session.open_call(replies.append)
    assert [session.close_call(call_id) for _ in range(2)] == [True, False]
    assert list(session.receive_data(encode_frame([(call_id, Ack())]))) == replies == []


def test_closed_session_fails_open_and_later_calls_once():
    session, replies = RpcSession(is_client=True), []
    session.open_call(replies.append)
    session.close(CLOSED)
    session.close(Failure(503, "closed again"))
    session.open_call(replies.append)
    assert replies == [CLOSED, CLOSED]


class ScriptedServer(RpcProtocol):
    def handle_call(self, call_id, message):
        match message:
            case control.CheckLiveness():
                return Ack()
            case control.CheckReadiness():
                raise ApiError(429, "not ready")
            case control.ReadMetrics():
                return control.MetricsText(b"")
        self.transport.abort()
        return None


# The last call is made after the previous one has closed the connection.
CALLS = [
    control.CheckLiveness(),
    control.CheckReadiness(),
    control.ReadMetrics(),
    control.ReadActivity(),
    control.CheckLiveness(),
]


async def call_with_asyncio(address):
    loop, results = asyncio.get_running_loop(), []
    _, connection = await loop.create_unix_connection(lambda: RpcProtocol(is_client=True), address)
    for message in CALLS:
        results += await asyncio.gather(
            connection.call_method(message, Ack), return_exceptions=True
        )
    return results


async def call_with_gevent(address):
    def make_calls():
        connection, results = RpcConnection(address, ApiError.unavailable, 0), []
        for message in CALLS:
            try:
                results.append(connection.call_method(message, Ack))
            except (ApiError, RpcError) as error:
                results.append(error)
        return results

    return await asyncio.to_thread(make_calls)


@pytest.mark.parametrize(
    ("make_calls", "closed_error_type"),
    [(call_with_asyncio, RpcError), (call_with_gevent, ApiError)],
)
def test_transport_reports_reply_failure_and_disconnect(
    tmp_path_factory, make_calls, closed_error_type
):
    async def run_client():
        address = str(tmp_path_factory.mktemp("rpc") / "s")
        async with await asyncio.get_running_loop().create_unix_server(ScriptedServer, address):
            return await make_calls(address)

    reply, failure, wrong_type, *closed_errors = asyncio.run(run_client())
    assert reply == Ack()
    assert (failure.status, failure.message) == (429, "not ready")
    assert "got MetricsText" in str(wrong_type)
    assert list(map(type, closed_errors)) == [closed_error_type] * 2
