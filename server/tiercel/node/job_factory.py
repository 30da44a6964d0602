"""Creates the job for each type of request."""

from collections.abc import Callable

from tiercel.node.generation_job import GenerationJob
from tiercel.node.job import Job
from tiercel.node.pooling_job import PoolingJob
from tiercel.node.replica_handle import ReplicaHandle
from tiercel.node.tokenizer_job import TokenizerJob
from tiercel.rpc.common import Message
from tiercel.rpc.generation import Embedding, Generation, InferenceRequest, Rerank


def create_job(
    replica: ReplicaHandle, request: InferenceRequest, emit: Callable[[Message], None]
) -> Job:
    if isinstance(request, Generation):
        return GenerationJob(replica, request, emit)
    if isinstance(request, Embedding | Rerank):
        return PoolingJob(replica, request, emit)
    return TokenizerJob(replica, request, emit)
