"""POST /v1/rerank, compatible with Cohere's and Jina's clients."""

import math
from typing import Annotated

import falcon
import msgspec
from msgspec import Meta

from tiercel.api.http.request import Request, parse_input
from tiercel.api.inference_stream import InferenceStream
from tiercel.api.translation.fields import MAX_BATCH_SIZE, Json, TokenCount
from tiercel.api.translation.pooling_request import PoolingRequest
from tiercel.api.translation.response_formatter import ResponseMetadata, send_json
from tiercel.rpc.common import Usage
from tiercel.rpc.generation import PoolingOutput, Rerank

_TokenLimit = Annotated[int, Meta(ge=0, le=2**31 - 1)]  # 0 is no limit


class Document(msgspec.Struct):
    text: str


class RerankRequest(PoolingRequest, kw_only=True):
    query: str
    documents: Annotated[list[str | Document], Meta(min_length=1, max_length=MAX_BATCH_SIZE)]
    top_n: TokenCount | None = None
    return_documents: bool | None = None
    instruction: str | None = None
    max_tokens_per_query: _TokenLimit | None = None
    max_tokens_per_doc: _TokenLimit | None = None

    def to_rerank(self) -> Rerank:
        self.check_supported()
        return Rerank(
            self.query,
            self._list_texts(),
            self.can_truncate or bool(self.max_tokens_per_doc),  # It may exceed the model's limit.
            self.instruction,
            self.max_input_tokens,
            self.max_tokens_per_query or None,
            self.max_tokens_per_doc or None,
        )

    def format_response(
        self, metadata: ResponseMetadata, vectors: list[PoolingOutput], usage: Usage
    ) -> Json:
        texts = self._list_texts()
        logits = {vector.index: vector.to_floats()[0] for vector in vectors}

        def format_result(index: int) -> Json:
            logit = logits[index]
            score = logit if self.use_activation is False else 1 / (1 + math.exp(min(-logit, 700)))
            document = (
                {} if self.return_documents is False else {"document": {"text": texts[index]}}
            )
            return {"index": index, "relevance_score": score, "logit": logit, **document}

        ranked_indices = sorted(range(len(texts)), key=logits.__getitem__, reverse=True)
        return {
            "id": f"rerank-{metadata.id}",
            "model": metadata.model.name,
            "results": list(map(format_result, ranked_indices[: self.top_n])),
            "usage": dict.fromkeys(("prompt_tokens", "total_tokens"), usage.prompt_tokens),
        }

    def _list_texts(self) -> list[str]:
        return [item if isinstance(item, str) else item.text for item in self.documents]


class RerankResource:
    @parse_input(RerankRequest)
    def on_post(self, request: Request, response: falcon.Response, body: RerankRequest) -> None:
        """Order documents by their relevance to a query."""
        stream = InferenceStream(request, body, body.to_rerank())
        vectors = stream.collect_events(PoolingOutput)
        send_json(response, body.format_response(stream, vectors, stream.usage))
