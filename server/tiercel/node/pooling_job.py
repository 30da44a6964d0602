"""Runs an embedding or rerank request, which has one pooled vector for each input."""

from collections.abc import Awaitable, Callable
from functools import partial

from tiercel import _engine
from tiercel.errors import ApiError
from tiercel.node.engine_job import (
    EngineJob,
    create_non_finite_output_error,
    create_unsupported_model_error,
)
from tiercel.node.pooling_input import PoolingInputEncoder
from tiercel.node.replica_handle import ReplicaHandle
from tiercel.rpc.common import Message
from tiercel.rpc.generation import Accepted, Embedding, PoolingOutput, Rerank

_FLOAT_BYTES = 4


class PoolingJob(EngineJob):
    max_inline_bytes = 2**10  # Waking a thread takes longer than tokenizing this much.

    def __init__(
        self, replica: ReplicaHandle, request: Embedding | Rerank, emit: Callable[[Message], None]
    ) -> None:
        inputs = request.inputs if isinstance(request, Embedding) else request.documents
        super().__init__(replica, emit, len(inputs))
        self._request, self._pooler = request, self.model.pooler
        self._dimensions = self._pooler.dimensions
        self._normalize = request.normalize if isinstance(request, Embedding) else None
        self._outputs: list[PoolingOutput] = []

    async def submit_request(self) -> None:
        request = self._request
        if isinstance(request, Embedding):
            self._check_embedding_request(request)
            self._dimensions = request.dimensions or self._dimensions
        elif not self._pooler.is_reranker:
            raise create_unsupported_model_error("is not a reranker")
        encoder = PoolingInputEncoder(self.model, request)
        inputs = await self.run_tokenizer(request, lambda _: encoder.encode_inputs())
        for index, (tokens, second_segment_start) in enumerate(inputs):
            sequence_id = self.replica.submit_pooling(
                self.guard_listener(partial(self._process_output, index)),
                tokens,
                second_segment_start=second_segment_start,
                # Nothing is sent before the last vector, and a wakeup takes a core from the engine.
                defer_output=index + 1 < len(inputs),
            )
            self.sequence_ids.append(sequence_id)
            self.usage.prompt_tokens += len(tokens)

    async def emit_results(self, completion: Awaitable[None]) -> None:
        """Emit everything at the end, in one frame. Waking the api earlier would waste a core."""
        await completion
        for message in (Accepted(self.usage.prompt_tokens), *self._outputs):
            self.emit(message)

    def _check_embedding_request(self, request: Embedding) -> None:
        if self._pooler.is_reranker:
            raise create_unsupported_model_error("is a reranker, and does not produce embeddings")
        if (request.dimensions or 0) > self._pooler.dimensions:
            raise ApiError.invalid(
                f"'dimensions' ({request.dimensions}) exceeds the model's embedding size "
                f"({self._pooler.dimensions}).",
                "dimensions",
            )

    def _process_output(self, index: int, output: "_engine._EngineOutput") -> None:
        _, _, _, finish_reason, cached_count, _, _, pooled = output
        if finish_reason is _engine.FinishReason.FAILED or pooled is None:
            raise create_non_finite_output_error()
        vector = self._pooler.apply_dense_layers(pooled)[: _FLOAT_BYTES * self._dimensions]
        is_normalized = self._pooler.normalize or self._dimensions < self._pooler.dimensions
        if is_normalized if self._normalize is None else self._normalize:
            vector = _engine.normalize_vector(vector)
        self.usage.cached_tokens += cached_count
        self._outputs.append(PoolingOutput(index, vector))
        self.finish_sequence()
