"""The api's side of admission: one request, from its API key check to its audit record."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from tiercel.api import rpc_connection
from tiercel.errors import ApiError
from tiercel.rpc.common import Failure, Message
from tiercel.rpc.control import (
    AcquireLease,
    BeginRequest,
    BeginRequestReply,
    EndRequest,
    LeaseGrant,
    ModelLoading,
)
from tiercel.rpc.session import unwrap_reply

# Takes a function that ends the wait for a load with a Failure, such as a client's disconnect.
ClientWatcher = Callable[[Callable[[Failure], None]], AbstractContextManager[None]]


class AdmissionClient:
    def __init__(self, message: BeginRequest) -> None:
        """Begin the request, without waiting for the coordinator's reply."""
        self.request_id = message.request_id
        # If true, the InferenceStream ends the request after the responder has returned.
        self.is_streaming = False
        self.is_ended = False
        self.response_headers: dict[str, str] = {}
        self._coordinator = rpc_connection.get_coordinator_connection()
        self._begin_call: rpc_connection.RpcCall | None = self._coordinator.start_call(message)

    def wait_until_admitted(self) -> None:
        """Raise ApiError if the key is invalid or exceeds a limit. Later calls have no effect."""
        if not (call := self._begin_call):
            return
        self._begin_call = None
        try:
            reply = self._coordinator.receive_reply(call, BeginRequestReply)
        except ApiError as error:
            if error.status >= 500:  # The coordinator may still receive the call.
                self.fail_request(Failure.from_error(error))
            self.is_ended = True
            raise
        self.response_headers = reply.headers

    def acquire_lease(self, message: AcquireLease, watch_client: ClientWatcher) -> LeaseGrant:
        """Wait without a timeout if the model is loading, within the context of `watch_client`."""
        call = self._coordinator.start_call(message)
        try:
            self.wait_until_admitted()  # The coordinator grants no lease to a rejected request.
            reply = _find_final_reply(self._coordinator.receive_first_replies(call))
            if not reply:
                with watch_client(call.deliver_message):
                    while not reply:
                        reply = _find_final_reply(call.receive_messages(None))
        finally:
            call.close(completed=True)  # EndRequest, not Cancel, ends a wait.
        grant = unwrap_reply(reply, LeaseGrant)
        self.response_headers |= {
            "x-tiercel-version": grant.model.version,
            "x-tiercel-node": grant.node_name,
        }
        return grant

    def end_request(self, status: int, code: str | None = None, error: str | None = None) -> None:
        """Report the outcome to the coordinator. Calls after the first have no effect."""
        if not self.is_ended:
            self.is_ended = True
            self._coordinator.send_notification(EndRequest(self.request_id, status, code, error))

    def fail_request(self, failure: Failure) -> None:
        self.end_request(failure.status, failure.code, failure.message)


def _find_final_reply(replies: list[Message]) -> Message | None:
    return next((reply for reply in replies if not isinstance(reply, ModelLoading)), None)
