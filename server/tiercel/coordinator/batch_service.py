"""Handles clients' calls on batches, and assigns batches to API workers."""

import time
from collections import Counter
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import sqlalchemy as sa

from tiercel.coordinator.authenticator import authorize_key
from tiercel.coordinator.circuit_breaker import DatabaseUnavailableError
from tiercel.coordinator.model_registry import ResolvedModel
from tiercel.coordinator.state import CoordinatorState
from tiercel.errors import ApiError
from tiercel.rpc import batches
from tiercel.rpc.common import Ack, Message
from tiercel.rpc.control import ModelSelector
from tiercel.rpc.protocol import RpcProtocol
from tiercel.store import servers
from tiercel.store.batch_claims import (
    ClaimedBatch,
    claim_batch,
    list_unfinished_batches,
    make_claim_lost_error,
)
from tiercel.store.batches import BatchStore
from tiercel.store.database import Row
from tiercel.store.files import FileStore

_MAX_RUNNING_BATCHES = 4  # of one key
_QUEUED_REQUESTS = 64  # for each replica, so that it has work during a request's round trips


class _Claim(NamedTuple):
    batch_id: str
    worker: RpcProtocol


class BatchService:
    def __init__(self, state: CoordinatorState, schedule_file_cleanup: Callable[[], None]) -> None:
        self._state, self._schedule_file_cleanup = state, schedule_file_cleanup
        self._claims: dict[str, _Claim] = {}  # by token

    def handle_client_call(self, key_id: int, call: batches.BatchCall) -> Message:
        state = self._state
        store = BatchStore(state.database, key_id, state.settings.file_quota_mib)
        with self._guard_database():
            match call:
                case batches.CreateBatch():
                    return store.create_batch(call, state.coordinator_id)
                case batches.GetBatch(batch_id):
                    return store.get_batch(batch_id)
                case batches.CancelBatch(batch_id):
                    return store.cancel_batch(batch_id)
                case batches.ListBatches():
                    return store.list_batches(call)

    def handle_worker_call(self, worker: RpcProtocol, call: batches.BatchWorkerCall) -> Message:
        if isinstance(call, batches.PollBatches):
            self.release_claims(worker, call.running_tokens)
            with self._guard_database():
                return (call.accepts_batch and self._claim_batch(worker)) or Ack()
        if not (claim := self._claims.get(call.token)):
            raise make_claim_lost_error()
        is_final = isinstance(call, batches.FinishBatch)
        with (
            self._guard_database(),
            self._state.database.begin_write(durable=is_final) as connection,
        ):
            self._state.refresh_config(connection)
            batch = ClaimedBatch(connection, claim.batch_id, call.token)
            if not self._can_run(batch.row):  # Results may be errors that waiting would avoid.
                raise make_claim_lost_error()
            return self._handle_claimed_call(batch, call)

    def release_claims(self, worker: RpcProtocol, kept_tokens: Container[str] = ()) -> None:
        for token, claim in list(self._claims.items()):
            if claim.worker is worker and token not in kept_tokens:
                self._release_claim(token)

    @contextmanager
    def _guard_database(self) -> Iterator[None]:
        try:
            with self._state.circuit_breaker.guard_access():
                yield
        except DatabaseUnavailableError:
            raise self._state.circuit_breaker.make_error() from None

    def _claim_batch(self, worker: RpcProtocol) -> batches.BatchClaim | None:
        with self._state.database.begin_read() as connection:
            summary = self._find_claimable_batch(connection)
        if not summary:
            return None
        with self._state.database.begin_write(durable=False) as connection:
            claim = claim_batch(connection, summary, self._state.coordinator_id)
        if claim:
            self._claims[claim.token] = _Claim(summary.id, worker)
        return claim

    def _find_claimable_batch(self, connection: sa.Connection) -> Row | None:
        if not (summaries := list_unfinished_batches(connection)):
            return None
        self._state.refresh_config(connection)
        other_ids = {server.coordinator for server in servers.read_live_servers(connection)}
        other_ids.discard(self._state.coordinator_id)
        available, running_counts = [], Counter[int]()
        for summary in summaries:
            if summary.claim in self._claims or summary.coordinator in other_ids:
                running_counts[summary.owner] += summary.claim is not None
            else:
                available.append(summary)
        for summary in available:
            has_slot = running_counts[summary.owner] < _MAX_RUNNING_BATCHES
            if (has_slot or _get_stop_reason(summary)) and self._can_run(summary):
                return summary
        return None

    def _release_claim(self, token: str) -> None:
        """If the database is unavailable, only this coordinator can assign the batch again."""
        claim = self._claims.pop(token)
        with (
            suppress(ApiError),
            self._guard_database(),
            self._state.database.begin_write(durable=False) as connection,
        ):
            ClaimedBatch(connection, claim.batch_id, token).release_claim()

    def _can_run(self, batch: Row) -> bool:
        """Return False if the batch must wait until some server knows its key and its model."""
        if _get_stop_reason(batch):
            return True
        if not self._state.authenticator.find_key(batch.owner):
            return False
        return batch.model is None or self._is_served(batch.model, batch.owner)

    def _is_served(self, model: str, key_id: int) -> bool:
        try:
            self._resolve_model(model, key_id)
        except ApiError as error:
            return error.status != 404  # A model outside the key's scope is the request's error.
        return True

    def _resolve_model(self, model: str, key_id: int) -> ResolvedModel:
        key = self._state.authenticator.require_key(key_id)
        return self._state.registry.resolve_model(ModelSelector(model=model), key)

    def _handle_claimed_call(self, batch: ClaimedBatch, call: batches.ClaimedBatchCall) -> Message:
        state, owner = self._state, batch.row.owner
        match call:
            case batches.ReadBatchInput(_, position):
                return batches.BatchInputData(batch.read_input(position))
            case batches.StartBatch(_, total_count, models):
                served_models = (model for model in models if self._is_served(model, owner))
                batch.start_requests(total_count, next(served_models, None))
            case batches.WriteBatchResults():
                file_store = FileStore(state.database, owner, state.settings.file_quota_mib)
                batch.write_results(call, file_store)
            case batches.CommitBatchResults():
                directive = self._create_directive(batch.row)
                batch.commit_results(call)
                return directive
            case batches.CheckBatch():
                return self._create_directive(batch.row)
            case batches.FinishBatch(_, status, error):
                # A cancellation may have arrived after the worker's last directive.
                is_cancelled = status == "completed" and batch.row.status == "cancelling"
                batch.finish_batch("cancelled" if is_cancelled else status, error)
                self._schedule_file_cleanup()
        return Ack()

    def _create_directive(self, batch: Row) -> batches.BatchDirective:
        """Raise ApiError if the batch's key is no longer active."""
        if stop_reason := _get_stop_reason(batch):
            return batches.BatchDirective(stop_reason, 0)
        authorize_key(self._state.authenticator.require_key(batch.owner), for_metrics=False)
        replica_count = 0
        with suppress(ApiError):
            for deployment in self._resolve_model(batch.model or "", batch.owner).deployments:
                replica_count += len(self._state.node_manager.get_ready_replicas(deployment))
        max_running = self._state.settings.apply_device_defaults(gpu=True).max_running
        return batches.BatchDirective(
            None, max(1, replica_count) * (max_running + _QUEUED_REQUESTS)
        )


def _get_stop_reason(batch: Row) -> batches.StopReason | None:
    if batch.status == "cancelling":
        return "cancelled"
    return "expired" if batch.expires <= time.time() else None
