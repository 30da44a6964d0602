"""RPCs to the coordinator that carry the client's credential."""

from tiercel.api import rpc_connection
from tiercel.api.http.request import Request
from tiercel.rpc.control import AuthenticatedCall, ClientCall
from tiercel.rpc.session import Reply


def call_coordinator(request: Request, call: ClientCall, reply_type: type[Reply]) -> Reply:
    """Return the coordinator's reply to `call`, or raise ApiError."""
    return rpc_connection.get_coordinator_connection().call_method(
        AuthenticatedCall(request.credential, call), reply_type
    )


def notify_coordinator(request: Request, call: ClientCall) -> None:
    rpc_connection.get_coordinator_connection().send_notification(
        AuthenticatedCall(request.credential, call)
    )
