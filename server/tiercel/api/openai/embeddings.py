"""POST /v1/embeddings."""

from typing import Annotated, Literal

import falcon
import msgspec

from tiercel.api.http.request import Request, parse_input
from tiercel.api.inference_stream import InferenceStream
from tiercel.api.translation.fields import Json, TextOrTokens, TokenCount, to_batch
from tiercel.api.translation.pooling_request import PoolingRequest
from tiercel.api.translation.response_formatter import ResponseMetadata, send_json
from tiercel.rpc.common import Usage
from tiercel.rpc.generation import Embedding, PoolingOutput


class EmbeddingRequest(PoolingRequest, kw_only=True):
    input: TextOrTokens
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: TokenCount | None = None
    prompt_name: Annotated[str, msgspec.Meta(max_length=256)] | None = None
    normalize: bool | None = None  # the older name of `use_activation`
    embd_normalize: Literal[-1, 2] | None = None  # llama-server's: none, or Euclidean
    # vLLM's options for base64. Other values are rejected.
    embed_dtype: Literal["float32"] | None = None
    endianness: Literal["native", "little"] | None = None

    def to_embedding(self) -> Embedding:
        self.check_supported()
        normalize = self.normalize if self.use_activation is None else self.use_activation
        if self.embd_normalize:
            normalize = self.embd_normalize == 2
        inputs = to_batch(self.input, "input")
        return Embedding(
            inputs,
            self.dimensions,
            self.can_truncate,
            prompt_name=self.prompt_name,
            max_input_tokens=self.max_input_tokens,
            normalize=normalize,
        )

    def format_response(
        self, metadata: ResponseMetadata, vectors: list[PoolingOutput], usage: Usage
    ) -> Json:
        is_base64 = self.encoding_format == "base64"  # msgspec encodes bytes as base64.
        data = [
            {
                "object": "embedding",
                "index": vector.index,
                "embedding": vector.values if is_base64 else vector.to_floats(),
            }
            for vector in sorted(vectors, key=lambda vector: vector.index)
        ]
        counts = dict.fromkeys(("prompt_tokens", "total_tokens"), usage.prompt_tokens)
        return {"object": "list", "data": data, "model": metadata.model.name, "usage": counts}


class EmbeddingsResource:
    @parse_input(EmbeddingRequest)
    def on_post(self, request: Request, response: falcon.Response, body: EmbeddingRequest) -> None:
        """Embed texts."""
        stream = InferenceStream(request, body, body.to_embedding())
        vectors = stream.collect_events(PoolingOutput)
        send_json(response, body.format_response(stream, vectors, stream.usage))
