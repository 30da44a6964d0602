"""Ollama's model names, and /api/tags, /api/ps, /api/show and /api/version."""

from datetime import UTC, datetime
from typing import Annotated, NoReturn

import falcon
from msgspec import Meta
from msgspec.structs import replace

from tiercel import __version__
from tiercel.api.coordinator_client import call_coordinator
from tiercel.api.http.request import Request, parse_input
from tiercel.api.translation.fields import Json, raise_missing_parameter
from tiercel.api.translation.response_formatter import send_json
from tiercel.errors import ApiError
from tiercel.rpc.control import ListModels, ModelInfo, ModelList, ModelSelector

# The release of Ollama whose API this follows. Clients compare it with the minimum that they need.
_API_VERSION = "0.40.0"
_DEFAULT_TAG = ":latest"
_NO_EXPIRY = datetime(2300, 1, 1, tzinfo=UTC)  # Ollama also reports a distant time.
_TASK_CAPABILITIES = {
    "chat": ["completion", "tools"],
    "completion": ["completion"],
    "embedding": ["embedding"],
    "rerank": [],
}
_ModelName = Annotated[str, Meta(max_length=4096)]


def find_model(request: Request, body: ModelSelector) -> tuple[ModelSelector, ModelInfo | None]:
    """Return a selector with the served name for `body.model`, and the model if it is listed.

    The tag `:latest` is optional. An unlisted name is left for the coordinator to reject.
    """
    models = {model.name: model for model in _list_models(request)}
    name = body.model.removesuffix(_DEFAULT_TAG)
    model = models.get(body.model) or models.get(name) or models.get(name + _DEFAULT_TAG)
    return replace(body.to_selector(), model=model.name if model else name), model


def reject_model_management(*_: object, **__: object) -> NoReturn:
    message = (
        "A client cannot download, create, copy, push or delete models on this server. "
        "Its operator does that with `tiercel pull MODEL` and `tiercel rm MODEL`."
    )
    raise ApiError(403, message, "not_offered")


class OllamaShowRequest(ModelSelector, kw_only=True):
    model: _ModelName = ""
    name: _ModelName = ""  # the older name of `model`


class OllamaModelsResource:
    def on_get_tags(self, request: Request, response: falcon.Response) -> None:
        """List the models, in Ollama's format."""
        models = [
            _format_identity(model) | _format_properties(model) | {"size": model.details.size_bytes}
            for model in _list_models(request)
        ]
        send_json(response, {"models": models})

    def on_get_ps(self, request: Request, response: falcon.Response) -> None:
        """List the loaded models, in Ollama's format."""
        models = [model for model in _list_models(request) if model.status.state == "loaded"]
        send_json(response, {"models": list(map(_format_loaded_model, models))})

    def on_get_version(self, request: Request, response: falcon.Response) -> None:
        """Get the version of Ollama's API."""
        send_json(response, {"version": _API_VERSION, "tiercel_version": __version__})

    on_head_tags, on_head_version = on_get_tags, on_get_version

    @parse_input(OllamaShowRequest)
    def on_post_show(
        self, request: Request, response: falcon.Response, body: OllamaShowRequest
    ) -> None:
        """Get a model's metadata, in Ollama's format."""
        body.model = body.model or body.name or raise_missing_parameter("model")
        selector, _ = find_model(request, body)
        [model] = _list_models(request, selector)
        family = model.details.family
        model_info = {
            "general.architecture": family,
            "general.basename": model.name,
            "general.parameter_count": model.details.parameter_count,
            f"{family}.context_length": model.max_model_len,
        }
        fields = {"model_info": model_info, "parameters": f"num_ctx {model.max_model_len}"}
        send_json(response, _format_properties(model) | fields)


def _list_models(request: Request, selector: ModelSelector | None = None) -> list[ModelInfo]:
    return call_coordinator(request, ListModels(selector), ModelList).models


def _format_identity(model: ModelInfo) -> Json:
    return {"name": model.name, "model": model.name, "digest": model.details.digest}


def _format_loaded_model(model: ModelInfo) -> Json:
    status, expires_at = model.status, model.status.expires_at
    return _format_identity(model) | {
        "details": _format_details(model),
        "size": status.memory_bytes,
        "size_vram": status.memory_bytes if status.on_gpu else 0,
        "context_length": model.max_model_len,
        "expires_at": datetime.fromtimestamp(expires_at, UTC) if expires_at else _NO_EXPIRY,
    }


def _format_properties(model: ModelInfo) -> Json:
    details = model.details
    features = {
        "vision": model.accepts_images,
        "thinking": details.supports_reasoning,
        "insert": details.supports_infill,
    }
    return {
        "modified_at": datetime.fromtimestamp(details.modified_at, UTC),
        "details": _format_details(model),
        "capabilities": _TASK_CAPABILITIES[model.task]
        + [name for name, is_supported in features.items() if is_supported],
    }


def _format_details(model: ModelInfo) -> Json:
    family, count = model.details.family, model.details.parameter_count
    return {
        "parent_model": "",
        "format": "tiercel",  # the packed weights, whatever the checkpoint's format
        "family": family,
        "families": [family],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.0f}M",
        "quantization_level": model.precision.upper(),
        "context_length": model.max_model_len,
    }
