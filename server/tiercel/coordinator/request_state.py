"""The coordinator's state for one request, from BeginRequest until its audit record ends."""

from dataclasses import dataclass, field

from tiercel.coordinator.model_registry import ResolvedModel
from tiercel.coordinator.node_client import NodeClient, ReplicaState
from tiercel.rpc.control import Credential, EndRequest
from tiercel.rpc.lease import LeaseInfo
from tiercel.rpc.protocol import RpcProtocol
from tiercel.store.audit import AuditRecord
from tiercel.store.keys import ApiKey


@dataclass(eq=False, slots=True)
class RequestState:
    record: AuditRecord
    worker: RpcProtocol  # the connection of the API worker that began the request
    credential: Credential
    route_template: str
    key: ApiKey | None = None
    auth_failed: bool = False
    model: ResolvedModel | None = None
    reserved_tokens: int = 0  # the estimate that was charged to the key's token limit
    attempted_nodes: list[NodeClient] = field(default_factory=list)
    lease: LeaseInfo | None = None  # the latest lease, even after its release
    leased_replica: ReplicaState | None = None  # None unless that lease is active
    confirmed_at: float | None = None  # when the node reported that it redeemed that lease
    pending_end: EndRequest | None = None  # applied once the node completes or returns the lease

    @property
    def is_background(self) -> bool:
        """Whether the request belongs to a batch."""
        return self.credential.batch_key_id is not None
