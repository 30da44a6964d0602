"""Runs one inference request on a node, from lease acquisition to the last event."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import NoReturn

from tiercel.api import rpc_connection
from tiercel.api.admission_client import ClientWatcher
from tiercel.api.disconnect import CLIENT_DISCONNECTED, DisconnectWatcher
from tiercel.api.http.request import Request
from tiercel.api.request_estimate import estimate_request
from tiercel.errors import ApiError
from tiercel.rpc.common import Failure, Message, Usage
from tiercel.rpc.control import AcquireLease, ModelInfo, ModelSelector
from tiercel.rpc.generation import Accepted, InferenceRequest, RunInference
from tiercel.rpc.nodes import RETRYABLE_CODES
from tiercel.rpc.session import Reply

_MAX_ATTEMPTS = 3


class InferenceStream:
    """The event stream of one inference request. The caller must close it.

    The constructor returns once a node accepts, so a rejection is an ApiError with its own HTTP
    status. Until the first output event, a retryable failure moves the request to another node.
    Closing the stream early or a client disconnect cancels the request.
    """

    model: ModelInfo
    accepted: Accepted

    def __init__(
        self,
        request: Request,
        selector: ModelSelector,
        inference_request: InferenceRequest,
        *,
        response_index: int = 0,
        watch_client: ClientWatcher | None = None,
    ) -> None:
        """`response_index` numbers a WebSocket's responses from 1, and is 0 for plain HTTP.

        A WebSocket session detects disconnects itself, with `watch_client` while a model loads.
        """
        admission = (
            request.begin_admission(f"{request.id}-{response_index}", needs_node=True)
            if response_index
            else request.admission
        )
        assert admission
        self.admission, self.id, self.created = admission, admission.request_id, int(time.time())
        self.usage = Usage()  # set when the stream ends
        self._keepalive_seconds = request.settings.keepalive_seconds
        self._inference_request = inference_request
        self._lease_request = AcquireLease(
            admission.request_id,
            selector.to_selector(),
            *estimate_request(inference_request),
            selector.get_user(),
        )
        self._watch_client = watch_client  # Storing a bound method would be a reference cycle.
        self._end_wait: Callable[[Failure], None] | None = None  # set while the model loads
        self._attempt_count = 0
        self._call: rpc_connection.RpcCall | None = None
        self._buffered_events: list[Message] = []  # events received together with Accepted
        self._interruption: Failure | None = None
        self._final_event: Message = CLIENT_DISCONNECTED
        self._watcher: DisconnectWatcher | None = None
        try:
            if not response_index:
                on_disconnect = partial(self.interrupt, CLIENT_DISCONNECTED)
                self._watcher = DisconnectWatcher(request.socket_descriptor, on_disconnect)
            if failure := self._dispatch_request(None):
                self._final_event = failure
                raise failure.to_error()
        except BaseException:
            self.close()
            raise

    def iter_batches(self) -> Iterator[list[Message]]:
        """Yield events as they arrive, and an empty batch after each idle keepalive interval.

        The last event is Usage or Failure.
        """
        has_output = False
        while True:
            batch = self._receive_batch()
            if not has_output and batch and isinstance(batch[0], Failure):
                if not (failure := self._dispatch_request(batch[0])):
                    continue
                batch = [failure]
            has_output = has_output or bool(batch)
            for index, event in enumerate(batch):
                if isinstance(event, Usage | Failure):
                    self._final_event = event
                    self.usage = event if isinstance(event, Usage) else self.usage
                    yield batch[: index + 1]
                    return
            yield batch

    def iter_events(self) -> Iterator[Message]:
        """Yield the output events, then close the stream. Raise ApiError for a Failure."""
        with closing(self):
            for batch in self.iter_batches():
                for event in batch:
                    if isinstance(event, Failure):
                        raise event.to_error()
                    if not isinstance(event, Usage):
                        yield event

    def collect_events(self, event_type: type[Reply]) -> list[Reply]:
        return [event for event in self.iter_events() if isinstance(event, event_type)]

    def interrupt(self, failure: Failure) -> None:
        """End `iter_batches` with `failure`. Any greenlet may call this."""
        self._interruption = failure
        if self._end_wait:
            self._end_wait(failure)
        if self._call:
            self._call.deliver_message(failure)

    def abort(self, error: ApiError) -> NoReturn:
        self._final_event = Failure.from_error(error)
        self.close()
        raise error

    def close(self) -> None:
        if self._watcher is not None:
            self._watcher.close()
            self._watcher = None
        if self._call:
            self._call.close(completed=isinstance(self._final_event, Usage))
        if isinstance(self._final_event, Failure):
            self.admission.fail_request(self._final_event)
        self.admission.is_ended = True  # After Usage, the node has reported the completion.

    @contextmanager
    def _forward_interruption(self, end_wait: Callable[[Failure], None]) -> Iterator[None]:
        if self._interruption:
            end_wait(self._interruption)
        self._end_wait = end_wait
        try:
            yield
        finally:
            self._end_wait = None

    def _dispatch_request(self, failure: Failure | None) -> Failure | None:
        """Try nodes until one accepts. Return None on success, otherwise the last failure.

        `failure` is the result of the previous attempt, if there was one.
        """
        while not failure or (
            failure.code in RETRYABLE_CODES and self._attempt_count < _MAX_ATTEMPTS
        ):
            self._attempt_count += 1
            if self._call:
                self._call.close()
            try:
                watch_client = self._watch_client or self._forward_interruption
                grant = self.admission.acquire_lease(self._lease_request, watch_client)
            except ApiError as error:
                return failure or Failure.from_error(error)
            try:
                connection = rpc_connection.get_node_connection(grant.node_name, grant.node_address)
            except ApiError as error:
                failure = Failure.from_error(error)
                continue
            self.model, self._buffered_events = grant.model, []
            self._call = connection.start_call(
                RunInference(grant.signed_lease, grant.coordinator_id, self._inference_request)
            )
            if self._interruption:
                return self._interruption
            while not (batch := self._receive_batch()):
                pass
            if isinstance(batch[0], Accepted):
                self.accepted, self._buffered_events = batch[0], batch[1:]
                return None
            assert isinstance(batch[0], Failure)
            failure = batch[0]
        return failure

    def _receive_batch(self) -> list[Message]:
        assert self._call
        batch, self._buffered_events = (
            self._buffered_events or self._call.receive_messages(self._keepalive_seconds),
            [],
        )
        if not batch:
            self._call.connection.probe_liveness()
        return batch
