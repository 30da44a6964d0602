"""RPC messages from API workers to the coordinator.

BeginRequest checks a request's key and limits and creates its audit record. AcquireLease grants a
lease on a replica, whose node reports the completion. EndRequest ends any other request.
"""

from typing import Annotated, Literal

import msgspec

from tiercel.rpc.batches import BatchCall
from tiercel.rpc.common import Message
from tiercel.rpc.files import FileCall
from tiercel.rpc.nodes import LoadStage, ModelDetails
from tiercel.rpc.responses import ResponseCall
from tiercel.settings import Task

_Name = Annotated[str, msgspec.Meta(max_length=4096)]


class LoadStatus(msgspec.Struct, frozen=True, omit_defaults=True):
    state: Literal["unloaded", "loading", "loaded", "failed"]
    stage: LoadStage | None = None  # if loading
    progress: float | None = None  # the completed fraction of `stage`, if it is measurable
    error: str | None = None  # if failed
    memory_bytes: int = 0  # if loaded
    on_gpu: bool = False
    expires_at: float | None = None  # the Unix time of the unload, if no request arrives before it


class ModelInfo(msgspec.Struct, frozen=True):
    name: str  # the served name, which includes the adapter's
    version: str
    adapter: str | None
    created: int
    max_model_len: int
    precision: str
    fingerprint: str  # replicas with equal fingerprints generate equal tokens
    task: Task
    accepts_images: bool
    details: ModelDetails
    status: LoadStatus


class ModelSelector(msgspec.Struct, kw_only=True):
    """The fields of a request body that select the model."""

    model: _Name
    version: _Name | Annotated[int, msgspec.Meta(ge=0, le=2**31)] | None = None
    routing_key: _Name | None = None

    def get_user(self) -> str | None:
        """Return the end user that the body names, in an API that has such a field."""
        return None

    def to_selector(self) -> "ModelSelector":
        """Return only the selector fields of a subclass that holds a whole request body."""
        return ModelSelector(
            **{name: getattr(self, name) for name in ModelSelector.__struct_fields__}
        )


class Credential(msgspec.Struct, array_like=True, gc=False):
    token: str | None
    is_loopback: bool  # both ends of the connection are on loopback
    cross_origin_reason: str  # why the request may come from a web page; "" if it cannot
    batch_key_id: int | None = None  # for a request of a batch, the key that created the batch


class BeginRequest(Message):
    """Reply: BeginRequestReply."""

    request_id: str
    credential: Credential
    client_address: str
    request_line: str  # the method and the path
    route_template: str
    needs_node: bool  # AcquireLease will follow, so saving the audit record can wait for it


class BeginRequestReply(Message):
    headers: dict[str, str]  # the x-ratelimit-* response headers


class AcquireLease(Message):
    """Reply: LeaseGrant, which ModelLoading may precede.

    A repeated call is a retry: it selects another node, with the same model version if possible.
    """

    request_id: str
    selector: ModelSelector
    estimated_tokens: int  # reserved from the key's limit until the actual count is known
    prefix_hashes: list[int]  # hashes of the prompt's prefixes, shortest first
    user: str | None = None  # for the audit record


class ModelLoading(Message):
    """An interim reply to AcquireLease. The final one follows when the load ends, however late."""


class LeaseGrant(Message):
    signed_lease: bytes  # opaque to the API worker; see `tiercel.rpc.lease`
    coordinator_id: str
    node_name: str
    node_address: str
    model: ModelInfo


class EndRequest(Message):
    request_id: str
    status: int  # an HTTP status; 499 if the client disconnected
    code: str | None = None
    error: str | None = None


AdmissionCall = BeginRequest | AcquireLease | EndRequest


class ListModels(Message):
    selector: ModelSelector | None = None  # list only this model; fail if it is not served


class ModelList(Message):
    models: list[ModelInfo]


class SetIdleTimeout(Message):
    """Applies to an on-demand model until it unloads. Reply: Ack."""

    selector: ModelSelector
    seconds: float  # 0 unloads the model as soon as it is idle, and infinity never does


class ReadMetrics(Message):
    """Reply: MetricsText."""


class MetricsText(Message):
    text: bytes


class ReadActivity(Message):
    """Reply: Activity."""


class ActivityInterval(msgspec.Struct, omit_defaults=True, gc=False):
    """Statistics of one time interval. The console reads these fields as JSON.

    `running`, `waiting` and `kv_used` are maxima, and the other fields are sums.
    """

    requests: int = 0
    prompt_tokens: float = 0
    output_tokens: float = 0
    first_tokens: int = 0
    first_token_seconds: float = 0
    gaps: float = 0  # the number of inter-token latency samples
    gap_seconds: float = 0  # their total
    running: int = 0
    waiting: int = 0
    kv_used: float = 0  # the highest fraction among the replicas


class Activity(Message):
    scope: Literal["server", "key"]
    interval_seconds: int
    intervals: list[ActivityInterval]  # oldest first; the last is incomplete
    output_tokens_per_second: float  # of the requests that are running now
    models: list[ModelInfo] | None = None  # None if the key may not use models


ClientCall = (
    ListModels | SetIdleTimeout | ReadMetrics | ReadActivity | FileCall | ResponseCall | BatchCall
)


class AuthenticatedCall(Message):
    credential: Credential
    call: ClientCall


class CheckReadiness(Message):
    """Reply: Ack."""


class CheckLiveness(Message):
    """Reply: Ack. Nodes also accept this message."""
