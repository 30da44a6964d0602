"""POST /api/embed, and the older /api/embeddings."""

import time
from typing import Annotated

import falcon
from msgspec import Meta

from tiercel.api.http.request import Request, parse_input
from tiercel.api.ollama.keep_alive import KeepAliveRequest, load_or_unload_model, start_inference
from tiercel.api.ollama.models import find_model
from tiercel.api.translation.fields import MAX_BATCH_SIZE
from tiercel.api.translation.response_formatter import send_json
from tiercel.rpc.generation import Embedding, PoolingOutput


class OllamaEmbedRequest(KeepAliveRequest, kw_only=True):
    input: str | Annotated[list[str], Meta(max_length=MAX_BATCH_SIZE)] | None = None
    truncate: bool | None = None
    dimensions: Annotated[int, Meta(ge=0, le=2**31 - 1)] | None = None  # 0 keeps all


class OllamaLegacyEmbedRequest(KeepAliveRequest, kw_only=True):
    prompt: str | None = None


class OllamaEmbedResource:
    @parse_input(OllamaEmbedRequest)
    def on_post(
        self, request: Request, response: falcon.Response, body: OllamaEmbedRequest
    ) -> None:
        """Embed texts as unit vectors, in Ollama's format."""
        start_time = time.monotonic_ns()
        texts = [body.input] if body.input and isinstance(body.input, str) else body.input or []
        embedding = Embedding(
            list(texts), body.dimensions or None, body.truncate is not False, normalize=True
        )
        vectors, token_count = _compute_vectors(request, body, embedding)
        counts = {
            "total_duration": time.monotonic_ns() - start_time,
            "prompt_eval_count": token_count,
        }
        send_json(response, {"model": body.model, "embeddings": vectors, **counts})

    @parse_input(OllamaLegacyEmbedRequest)
    def on_post_legacy(
        self, request: Request, response: falcon.Response, body: OllamaLegacyEmbedRequest
    ) -> None:
        """Embed one text, in Ollama's older format."""
        embedding = Embedding([body.prompt] if body.prompt else [], None, truncate=False)
        vectors, _ = _compute_vectors(request, body, embedding)
        send_json(response, {"embedding": vectors[0] if vectors else []})


def _compute_vectors(
    request: Request, body: KeepAliveRequest, embedding: Embedding
) -> tuple[list[tuple[float, ...]], int]:
    """Return the vectors and the token count. Without inputs, only load or unload the model."""
    selector, _ = find_model(request, body)
    if not embedding.inputs:
        load_or_unload_model(request, body, selector)
        return [], 0
    stream = start_inference(request, body, selector, embedding)
    vectors = sorted(stream.collect_events(PoolingOutput), key=lambda vector: vector.index)
    return [vector.to_floats() for vector in vectors], stream.usage.prompt_tokens
