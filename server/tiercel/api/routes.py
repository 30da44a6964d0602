"""The route table."""

import re
from typing import Any

import falcon

from tiercel.api.anthropic.messages import MessagesResource
from tiercel.api.auth_middleware import ACTIVITY_PATH
from tiercel.api.batches.resource import BatchesResource
from tiercel.api.console.activity import ActivityResource
from tiercel.api.console.static_files import STATIC_RESOURCES
from tiercel.api.endpoints import ENDPOINTS
from tiercel.api.extras.metrics import MetricsResource
from tiercel.api.extras.openapi import OpenApiResource, Route
from tiercel.api.extras.probes import ProbeResource
from tiercel.api.extras.rerank import RerankResource
from tiercel.api.extras.tokenization import DetokenizeResource, TokenizeResource
from tiercel.api.http.request import Request
from tiercel.api.ollama.embeddings import OllamaEmbedResource
from tiercel.api.ollama.generation import OllamaChatResource, OllamaGenerateResource
from tiercel.api.ollama.models import OllamaModelsResource, reject_model_management
from tiercel.api.openai.files import FilesResource
from tiercel.api.openai.models import ModelsResource
from tiercel.api.openai.realtime.session import RealtimeResource
from tiercel.api.openai.responses import ResponsesResource
from tiercel.api.openai.stored_responses import StoredResponsesResource
from tiercel.errors import ApiError
from tiercel.rpc.control import CheckLiveness, CheckReadiness

ROUTES = [
    *(Route(path, endpoint.resource) for path, endpoint in ENDPOINTS.items()),
    Route("/v1/responses/input_tokens", ResponsesResource(), "count"),
    Route("/v1/responses/{response_id}", StoredResponsesResource()),
    Route("/v1/responses/{response_id}/input_items", StoredResponsesResource(), "items"),
    Route("/v1/messages", MessagesResource()),
    Route("/v1/messages/count_tokens", MessagesResource(), "count"),
    Route("/v1/realtime", RealtimeResource()),
    Route("/v2/rerank", RerankResource()),  # Cohere's path
    Route("/rerank", RerankResource()),
    Route("/v1/files", FilesResource()),
    Route("/v1/files/{file_id}", FilesResource(), "item"),
    Route("/v1/files/{file_id}/content", FilesResource(), "content"),
    Route("/v1/files/{file_id}/text", FilesResource(), "text"),
    Route("/v1/batches", BatchesResource()),
    Route("/v1/batches/{batch_id}", BatchesResource(), "item"),
    Route("/v1/batches/{batch_id}/cancel", BatchesResource(), "cancel"),
    Route("/v1/models", ModelsResource()),
    Route("/v1/models/{name:path}", ModelsResource(), "item"),
    Route("/api/chat", OllamaChatResource()),
    Route("/api/generate", OllamaGenerateResource()),
    Route("/api/embed", OllamaEmbedResource()),
    Route("/api/embeddings", OllamaEmbedResource(), "legacy"),
    Route("/api/tags", OllamaModelsResource(), "tags"),
    Route("/api/ps", OllamaModelsResource(), "ps"),
    Route("/api/show", OllamaModelsResource(), "show"),
    Route("/api/version", OllamaModelsResource(), "version"),
    Route("/tokenize", TokenizeResource()),
    Route("/detokenize", DetokenizeResource()),
    Route("/metrics", MetricsResource()),
    Route("/health", ProbeResource(CheckReadiness())),  # as in vLLM and llama-server
    Route("/healthz", ProbeResource()),
    Route("/livez", ProbeResource(CheckLiveness())),
    Route("/readyz", ProbeResource(CheckReadiness())),
]

_UNSUPPORTED_APIS = {
    "assistants|threads|vector_stores": "The Assistants API is",
    "fine_tuning|fine-tunes": "Fine-tuning is",
    "responses|conversations": "Background responses and the Conversations API are",
    "audio|images|videos": "Audio, images and video are",
    "uploads|moderations": "This API is",
}


def add_routes(app: falcon.App[Request, falcon.Response]) -> None:
    for path, resource, suffix in [*ROUTES, Route("/openapi.json", OpenApiResource(ROUTES))]:
        app.add_route(path, resource, suffix=suffix)
    for path, resource in (STATIC_RESOURCES | {ACTIVITY_PATH: ActivityResource()}).items():
        app.add_route(path, resource)
    app.add_sink(reject_model_management, "/api/(?:pull|push|create|copy|delete|blobs)(?:/|$)")
    for path_prefixes, subject in _UNSUPPORTED_APIS.items():

        def reject_request(*_: Any, subject: str = subject, **__: Any) -> None:
            raise ApiError(404, f"{subject} not offered by Tiercel.", "not_offered")

        app.add_sink(reject_request, re.compile(f"/v1/(?:{path_prefixes})(?:/|$)"))
