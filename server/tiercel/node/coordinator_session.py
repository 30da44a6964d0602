"""A node's connection to one coordinator, and the leases that were issued for that connection."""

import time
from collections import OrderedDict
from collections.abc import Callable

from tiercel.rpc import nodes
from tiercel.rpc.lease import LeaseInfo, make_lease_error, verify_lease
from tiercel.rpc.protocol import RpcProtocol


class CoordinatorSession:
    def __init__(self, connection: RpcProtocol, message: nodes.AttachCoordinator) -> None:
        self.connection, self.coordinator_id = connection, message.coordinator_id
        self._signing_key = message.signing_key
        # Both are keyed by lease id.
        self._spent_leases: OrderedDict[str, float] = OrderedDict()  # values are expiry times
        self._abort_callbacks: dict[str, Callable[[], None]] = {}  # of the running requests

    def redeem_lease(self, signed_lease: bytes, abort_request: Callable[[], None]) -> LeaseInfo:
        """Accept a lease once, or raise ApiError. Call `finish_lease` when its request ends.

        `abort_request` is called if the coordinator revokes the lease before then.
        """
        lease = verify_lease(signed_lease, self._signing_key)
        if (overdue_seconds := time.monotonic() - lease.expires_at) >= 0:
            raise make_lease_error(f"expired {overdue_seconds:.1f} s ago")
        if lease.id in self._spent_leases:
            raise make_lease_error("was already used or revoked")
        self._mark_spent(lease.id, lease.expires_at)
        self._abort_callbacks[lease.id] = abort_request
        self.connection.send_notification(nodes.ConfirmLease(lease.id))
        return lease

    def finish_lease(self, lease_id: str) -> None:
        del self._abort_callbacks[lease_id]

    def revoke_lease(self, message: nodes.RevokeLease) -> None:
        if abort_request := self._abort_callbacks.get(message.lease_id):
            abort_request()  # The request's completion report releases the lease.
        else:
            self._mark_spent(message.lease_id, message.expires_at)
            self.connection.send_notification(nodes.ReturnLease(message.lease_id))

    def _mark_spent(self, lease_id: str, expires_at: float) -> None:
        # Entries are added roughly in order of expiry, and an expired lease needs no entry.
        spent_leases, now = self._spent_leases, time.monotonic()
        while spent_leases and next(iter(spent_leases.values())) <= now:
            spent_leases.popitem(last=False)
        spent_leases[lease_id] = expires_at
