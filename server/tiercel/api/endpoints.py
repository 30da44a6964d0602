"""The inference endpoints: translates their requests and formats their responses, without HTTP."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, NoReturn, cast

from tiercel.api.extras.rerank import RerankRequest, RerankResource
from tiercel.api.files.source import AttachmentSource
from tiercel.api.http.request import parse_json
from tiercel.api.openai.chat import ChatCompletionsResource, ChatFormatter, ChatRequest
from tiercel.api.openai.completions import (
    CompletionFormatter,
    CompletionRequest,
    CompletionsResource,
)
from tiercel.api.openai.embeddings import EmbeddingRequest, EmbeddingsResource
from tiercel.api.openai.responses import ResponsesFormatter, ResponsesRequest, ResponsesResource
from tiercel.api.translation.fields import Json, reject_if_set
from tiercel.api.translation.generation_request import GenerationRequest
from tiercel.api.translation.response_formatter import (
    ResponseFormatter,
    ResponseMetadata,
    accumulate_choices,
)
from tiercel.errors import ApiError, quote_text
from tiercel.rpc.common import Message, Usage
from tiercel.rpc.control import ModelSelector
from tiercel.rpc.generation import Embedding, Generation, PoolingOutput, Rerank

RequestBody = ChatRequest | CompletionRequest | ResponsesRequest | EmbeddingRequest | RerankRequest


class Endpoint(NamedTuple):
    body_type: type[RequestBody]
    resource: (
        ChatCompletionsResource
        | CompletionsResource
        | ResponsesResource
        | EmbeddingsResource
        | RerankResource
    )


# The endpoints that a batch or an offline job can call, by path.
ENDPOINTS = {
    "/v1/chat/completions": Endpoint(ChatRequest, ChatCompletionsResource()),
    "/v1/completions": Endpoint(CompletionRequest, CompletionsResource()),
    "/v1/responses": Endpoint(ResponsesRequest, ResponsesResource()),
    "/v1/embeddings": Endpoint(EmbeddingRequest, EmbeddingsResource()),
    "/v1/rerank": Endpoint(RerankRequest, RerankResource()),
}


@dataclass
class Translation:
    selector: ModelSelector
    inference_request: Generation | Embedding | Rerank
    # Takes the events between Accepted and Usage, and may raise ApiError.
    format_response: Callable[[ResponseMetadata, list[Message], Usage], Json]

    @property
    def sequence_count(self) -> int:
        request = self.inference_request
        if isinstance(request, Generation):
            return request.choice_count
        return len(request.inputs if isinstance(request, Embedding) else request.documents)


def translate_request(path: str, data: bytes, source: AttachmentSource) -> Translation:
    """Validate the JSON `data` as the endpoint `path` does, or raise ApiError."""
    if path not in ENDPOINTS:
        message = f"The endpoint {quote_text(path)} is not one of {', '.join(ENDPOINTS)}."
        raise ApiError(404, message, "invalid_url", "url")
    body: RequestBody = parse_json(data, ENDPOINTS[path].body_type)
    if isinstance(body, GenerationRequest):
        reject_if_set(body, "stream", reason="is not supported in an offline job")
    match body:
        case ChatRequest():
            generation = body.translate_request(source)
            formatter = partial(ChatFormatter, body=body, generation=generation)
            return _wrap_generation(body, generation, formatter)
        case CompletionRequest():
            generation = body.translate_request()
            return _wrap_generation(
                body, generation, partial(CompletionFormatter, body=body, generation=generation)
            )
        case ResponsesRequest():
            reason = "is not supported in an offline job, which has no stored responses"
            reject_if_set(body, "store", "previous_response_id", reason=reason)
            generation = body.to_generation(body.read_input(source, _reject_item_reference))
            return _wrap_generation(body, generation, partial(ResponsesFormatter, body=body))
    return Translation(
        body.to_selector(),
        body.to_embedding() if isinstance(body, EmbeddingRequest) else body.to_rerank(),
        lambda metadata, events, usage: body.format_response(
            metadata, cast(list[PoolingOutput], events), usage
        ),
    )


def _wrap_generation(
    body: ModelSelector,
    generation: Generation,
    create_formatter: Callable[[ResponseMetadata], ResponseFormatter],
) -> Translation:
    def format_response(metadata: ResponseMetadata, events: list[Message], usage: Usage) -> Json:
        choices = accumulate_choices(events, generation.choice_count)
        return create_formatter(metadata).format_response(choices, usage)

    return Translation(body.to_selector(), generation, format_response)


def _reject_item_reference(*_: object) -> NoReturn:
    raise ApiError.invalid("An offline job cannot refer to the items of stored responses.", "input")
