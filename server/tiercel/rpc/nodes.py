"""RPC messages between coordinators and nodes. The coordinator opens the connection."""

import socket
import time
from typing import Literal, Self

import msgspec

from tiercel.model_spec import ModelSpec
from tiercel.rpc.common import Failure, Message, Usage
from tiercel.settings import STARTUP_VERSION, Settings, Task, get_socket_path

# Node failure reasons, shown in API errors and by `tiercel nodes`.
STOPPED_REASON = "stopped unexpectedly"
UNRESPONSIVE_REASON = "does not answer"
NODE_LOST = "node_lost"
RETRYABLE_CODES = (NODE_LOST, "queue_full")  # error codes that are retried on another replica
RPC_TIMEOUT_SECONDS = 10
PROGRESS_INTERVAL_SECONDS = 0.5  # between ReportProgress notifications
# A "queued" load waits for another load or for memory.
LoadStage = Literal["queued", "packing", "reading", "starting"]

# Upper bounds, in seconds, of the inter-token latency histogram's buckets.
INTER_TOKEN_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.25, 0.5, 1, 2.5, 10)


def format_node_error(node_name: str, message: str) -> str:
    return f"Node {node_name}: {message}"


def get_restart_timeout(stall_seconds: float) -> float:
    """Return the seconds a process may be unresponsive, or in one step, before a restart."""
    return stall_seconds + RPC_TIMEOUT_SECONDS


def get_local_node_endpoint(index: int) -> tuple[str, str]:
    """Return the name and the socket path of local node `index`."""
    return socket.gethostname() + (f"-{index}" if index else ""), get_socket_path(f"node-{index}")


class WeightsSpec(msgspec.Struct, frozen=True, omit_defaults=True):
    """Stored as JSON with each deployment: fields may be added, but not renamed or redefined."""

    source: str
    precision: str = "auto"
    adapters: dict[str, str] = {}  # adapter name -> source
    merged: bool = False  # the only adapter is merged into the base model, and replaces it
    draft: str = ""  # the source of a draft model
    settings: dict[str, int | bool] = {}  # the model's own values for MODEL_SETTINGS

    @classmethod
    def from_model_spec(cls, spec: ModelSpec, default_precision: str) -> Self:
        precision = spec.precision or default_precision
        return cls(spec.source, precision, spec.adapters, spec.merged, spec.draft, spec.settings)


class Assignment(msgspec.Struct, frozen=True):
    deployment_id: str
    model: str
    weights: WeightsSpec
    on_demand: bool = False  # Its load starts no download and is not retried. It can be evicted.

    @classmethod
    def from_settings(cls, settings: Settings) -> list[Self]:
        """Return the assignments for the startup models, or raise StartError."""
        return [
            cls(
                f"{STARTUP_VERSION}:{spec.name}",
                spec.name,
                WeightsSpec.from_model_spec(spec, settings.precision),
            )
            for spec in settings.parse_model_specs()
        ]


class AttachCoordinator(Message):
    """The first message on a connection. Reply: NodeReport."""

    coordinator_id: str
    signing_key: bytes  # verifies leases for as long as this connection is open


class AssignDeployments(Message):
    """Replaces the set of deployments that the node serves."""

    assignments: list[Assignment]


class GetReport(Message):
    """Reply: NodeReport."""


class ModelDetails(msgspec.Struct, frozen=True, kw_only=True):
    """Properties of a checkpoint. Stored as JSON, so field names are fixed."""

    family: str = ""  # the model_type of config.json
    parameter_count: int = 0
    size_bytes: int = 0  # of the weight files
    modified_at: float = 0  # the Unix time of the newest weight file
    digest: str = ""  # a hash of the weight files' paths, sizes and modification times
    # These need the tokenizer, so they are false until the model is loaded.
    supports_reasoning: bool = False
    supports_infill: bool = False


class ReplicaReport(msgspec.Struct, kw_only=True):
    """Stored as JSON in the `servers` table and printed by --json, so field names are fixed."""

    deployment: str
    state: Literal["loading", "ready", "failed"]
    error: str = ""
    created: int = 0
    context: int = 0  # max_model_len
    precision: str = ""
    fingerprints: dict[str, str] = {}  # by adapter; "" is the base model
    running: int = 0
    waiting: int = 0
    elsewhere: int = 0  # the number of requests from other coordinators
    full: bool = False  # the queue is at its capacity
    kv_used: float = 0  # the fraction of the KV cache in use
    preemptions: int = 0
    step_seconds: float = 0  # how long the current step has run
    task: Task = "chat"
    accepts_images: bool = False
    details: ModelDetails = ModelDetails()
    memory_bytes: int = 0  # the weights and the caches
    on_gpu: bool = False
    stage: LoadStage | None = None  # if loading
    progress: float | None = None  # the completed fraction of `stage`, if it is measurable
    needs_memory: bool = False  # The load waits until an on-demand model is unassigned.


class NodeReport(Message):
    """Also sent as a notification when a replica changes state or a request fails."""

    pid: int
    device: str
    replicas: list[ReplicaReport]
    last_error: str = ""
    last_error_time: float = 0
    is_exiting: bool = False  # because of `last_error`
    gpu_count: int = 0  # the GPUs visible to the node
    monotonic_time: float = msgspec.field(default_factory=time.monotonic)  # on the node's clock


class ConfirmLease(Message):
    """Notifies the coordinator that the node has started a request. ReportCompletion follows."""

    lease_id: str


class RevokeLease(Message):
    """Notifies the node that an unconfirmed lease is no longer valid.

    The node sends ReturnLease, or aborts the request if it has started in the meantime.
    """

    lease_id: str
    expires_at: float  # the lease's own; the node must remember the revocation until then


class ReturnLease(Message):
    """Notifies the coordinator that a revoked lease is not in use, and never will be."""

    lease_id: str


class TokenTiming(msgspec.Struct, array_like=True, gc=False):
    first_token_seconds: float | None = None  # since the job started
    inter_token_seconds: float = 0
    inter_token_counts: list[int] = msgspec.field(
        default_factory=lambda: [0] * (len(INTER_TOKEN_BUCKETS) + 1)
    )


class ReportProgress(Message):
    """Sent periodically to a coordinator while any of its requests is running on the node."""

    output_tokens: dict[str, int]  # the cumulative count, by lease id


class ReportCompletion(Message):
    request_id: str
    lease_id: str
    usage: Usage
    failure: Failure | None
    timing: TokenTiming
    prompt: str | None = None
    reply: str | None = None


class Placement(msgspec.Struct, frozen=True):
    node_name: str
    address: str
    replica_index: int  # within its deployment


class UpdatePlacements(Message):
    """Sent by the Ray controller to its coordinator. Lists every running node in the cluster."""

    placements: list[Placement]
