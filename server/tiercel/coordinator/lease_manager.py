"""Routes requests to replicas, and tracks the leases that authorize them to run there."""

import secrets
import time

from tiercel.coordinator.node_client import NodeClient
from tiercel.coordinator.request_state import RequestState
from tiercel.coordinator.router import Router
from tiercel.coordinator.state import CoordinatorState
from tiercel.rpc.control import LeaseGrant
from tiercel.rpc.lease import FIRST_BACKGROUND_TENANT, LeaseInfo, sign_lease
from tiercel.rpc.nodes import RevokeLease


class LeaseManager:
    def __init__(self, state: CoordinatorState) -> None:
        self._state = state
        self._router = Router(state.settings.routing)
        self._requests_by_lease_id: dict[str, RequestState] = {}  # active leases only

    def grant_lease(self, request: RequestState, prefix_hashes: list[int]) -> LeaseGrant:
        """Lease a replica on a node that `request` has not tried, or raise ApiError."""
        state, record, model, key = self._state, request.record, request.model, request.key
        assert model
        assert key
        replicas = state.node_manager.get_candidate_replicas(model, request.attempted_nodes)
        replica = self._router.choose_replica(replicas, model.name, key.id, prefix_hashes)
        node, info = replica.node, state.node_manager.describe_model(model, replica)
        deployment_id = replica.report.deployment

        lease = LeaseInfo(
            id=secrets.token_hex(16),
            request_id=record.request_id,
            deployment_id=deployment_id,
            adapter=model.adapter,
            tenant=key.id + FIRST_BACKGROUND_TENANT * request.is_background,
            audit_content=state.settings.audit_content,
            expires_at=node.lease_expiry_time,
        )
        request.lease, request.leased_replica = lease, replica
        request.attempted_nodes.append(node)
        self._requests_by_lease_id[lease.id] = request
        replica.lease_count += 1

        record.model, record.version, record.adapter = info.name, info.version, info.adapter
        record.fingerprint, record.node = info.fingerprint, node.name
        record.attempts = len(request.attempted_nodes)
        record.pool = next(
            deployment.pool for deployment in model.deployments if deployment.id == deployment_id
        )
        signed_lease = sign_lease(lease, node.signing_key)
        return LeaseGrant(signed_lease, state.coordinator_id, node.name, node.address, info)

    def confirm_lease(self, node: NodeClient, lease_id: str) -> None:
        if request := self.find_request(node, lease_id):
            request.confirmed_at = time.time()

    def revoke_lease(self, request: RequestState) -> None:
        """Tell the node not to run the active lease of `request`, unless it has confirmed it."""
        if request.lease and request.leased_replica and not request.confirmed_at:
            message = RevokeLease(request.lease.id, request.lease.expires_at)
            request.leased_replica.node.send_notification(message)

    def release_lease(self, request: RequestState) -> None:
        """Stop counting the active lease of `request`, so that its replica can finish a drain."""
        if request.lease and request.leased_replica:
            request.leased_replica.lease_count -= 1
            del self._requests_by_lease_id[request.lease.id]
        request.leased_replica = request.confirmed_at = None

    def cancel_lease(self, request: RequestState) -> None:
        """Revoke and release the active lease of `request` without waiting for its node."""
        self.revoke_lease(request)
        self.release_lease(request)

    def find_request(self, node: NodeClient, lease_id: str) -> RequestState | None:
        """Return the request that holds `lease_id`, if that lease is active on `node`."""
        request = self._requests_by_lease_id.get(lease_id)
        return request if request and _is_leased_on(request, node) else None

    def list_requests(self, node: NodeClient) -> list[RequestState]:
        """Return the requests that have an active lease on `node`."""
        requests = self._requests_by_lease_id.values()
        return [request for request in requests if _is_leased_on(request, node)]


def _is_leased_on(request: RequestState, node: NodeClient) -> bool:
    return request.leased_replica is not None and request.leased_replica.node is node
