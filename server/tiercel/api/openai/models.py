"""GET /v1/models and /v1/models/{id}."""

from datetime import UTC, datetime

import falcon

from tiercel.api.coordinator_client import call_coordinator
from tiercel.api.http.request import Request
from tiercel.api.translation.fields import Json
from tiercel.api.translation.response_formatter import send_json
from tiercel.rpc import control


class ModelsResource:
    def on_get(self, request: Request, response: falcon.Response) -> None:
        """List the served models."""
        models = call_coordinator(request, control.ListModels(), control.ModelList).models
        send_json(
            response,
            {
                "object": "list",
                "data": [format_model(request, model) for model in models],
                "has_more": False,
            },
        )

    def on_get_item(self, request: Request, response: falcon.Response, name: str) -> None:
        """Get a model's metadata."""
        [model] = call_coordinator(
            request, control.ListModels(control.ModelSelector(model=name)), control.ModelList
        ).models
        send_json(response, format_model(request, model))


def format_model(request: Request, model: control.ModelInfo) -> Json:
    status = model.status
    openai_fields = {
        "id": model.name,
        "object": "model",
        "created": model.created,
        "owned_by": "tiercel",
        "version": model.version,
        "adapter": model.adapter,
        "max_model_len": model.max_model_len or None,  # unknown for a path that was not pulled
        "precision": model.precision or None,
        "task": model.task,
        "input_modalities": ["text", "image"] if model.accepts_images else ["text"],
        "state": status.state,
        "load_stage": status.stage,
        "load_progress": status.progress,
        "load_error": status.error,
        "expires_at": status.expires_at and int(status.expires_at),
    }
    if not request.get_header("anthropic-version"):
        return openai_fields
    return openai_fields | {
        "type": "model",
        "display_name": model.name,
        "created_at": datetime.fromtimestamp(model.created, UTC),
        "lifecycle": "active",
        "max_input_tokens": model.max_model_len or None,
    }
