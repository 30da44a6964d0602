"""RPC messages for batches: a client's calls, and those of the API worker that runs a batch.

A worker claims a batch, and appends the results of its requests to two files. A commit publishes
the appended bytes together with the set of answered requests, and fails if the claim was lost. So
a request may run twice, but only one of its results is ever published.
"""

from typing import Literal

import msgspec

from tiercel.rpc.common import Message

BATCH_ID_PREFIX = "batch_"
MAX_LISTED_ERRORS = 100
COMPLETION_WINDOW_SECONDS = 86400

BatchStatus = Literal[
    "validating", "in_progress", "cancelling", "completed", "failed", "expired", "cancelled"
]
ResultFile = Literal["output", "error"]
RESULT_FILES: tuple[ResultFile, ...] = ("output", "error")
StopReason = Literal["cancelled", "expired"]


class BatchError(msgspec.Struct):
    """This is stored as JSON, and has the fields of OpenAI's type."""

    code: str
    message: str
    param: str | None = None
    line: int | None = None


class BatchProgress(msgspec.Struct):
    """This is stored as JSON, so existing fields keep their names and meanings."""

    total_count: int = 0
    completed_count: int = 0
    failed_count: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0
    errors: list[BatchError] = []  # the first MAX_LISTED_ERRORS


class BatchInfo(Message):
    id: str
    endpoint: str
    input_file_id: str
    model: str | None
    metadata: dict[str, str] | None
    status: BatchStatus
    progress: BatchProgress
    result_file_ids: dict[ResultFile, str]  # the files that are not empty, once the batch has ended
    created: float
    expires: float
    started: float | None
    cancel_requested: float | None
    ended: float | None


class CreateBatch(Message):
    """Reply: BatchInfo."""

    input_file_id: str
    endpoint: str
    metadata: dict[str, str] | None
    result_lifetime_seconds: int | None


class GetBatch(Message):
    """Reply: BatchInfo."""

    id: str


class CancelBatch(Message):
    """Reply: BatchInfo."""

    id: str


class ListBatches(Message):
    after: str | None  # the last batch id of the previous page
    limit: int


class BatchList(Message):
    batches: list[BatchInfo]
    has_more: bool


BatchCall = CreateBatch | GetBatch | CancelBatch | ListBatches


class PollBatches(Message):
    """Reply: BatchClaim, or Ack if no batch is assigned."""

    running_tokens: list[str]  # The worker's other claims are released, even one it never received.
    accepts_batch: bool


class BatchClaim(Message):
    token: str  # identifies the claim in later calls; it is lost when the connection closes
    key_id: int
    batch: BatchInfo
    answered: bytes  # a RequestBitmap
    file_sizes: dict[ResultFile, int]


class ReadBatchInput(Message):
    """Reply: BatchInputData. The file is readable even if it has been deleted."""

    token: str
    position: int


class BatchInputData(Message):
    data: bytes  # empty at the end of the file


class StartBatch(Message):
    """Ends validation. Reply: Ack."""

    token: str
    total_count: int
    models: list[str]  # that the first requests name


class WriteBatchResults(Message):
    """Reply: Ack. The data is discarded unless CommitBatchResults follows."""

    token: str
    file: ResultFile
    position: int
    data: bytes


class CommitBatchResults(Message):
    """Reply: BatchDirective."""

    token: str
    progress: BatchProgress
    answered: bytes
    file_sizes: dict[ResultFile, int]


class CheckBatch(Message):
    """Reply: BatchDirective."""

    token: str


class BatchDirective(Message):
    stop_reason: StopReason | None
    max_concurrency: int  # enough requests to fill the replicas of the batch's model


class FinishBatch(Message):
    """Ends the batch with its committed results. Reply: Ack."""

    token: str
    status: Literal["completed", "failed", "expired", "cancelled"]
    error: BatchError | None = None


ClaimedBatchCall = (
    ReadBatchInput | StartBatch | WriteBatchResults | CommitBatchResults | CheckBatch | FinishBatch
)
BatchWorkerCall = PollBatches | ClaimedBatchCall
