"""Resolves a request's model, version and routing_key to the deployments that its key may use."""

from typing import NamedTuple

from tiercel.errors import ApiError, quote_text
from tiercel.rpc.control import ModelSelector
from tiercel.settings import get_served_name
from tiercel.store.deployments import DEFAULT_ALIAS, Aliases, Deployment, get_default_version
from tiercel.store.keys import ApiKey


class ResolvedModel(NamedTuple):
    name: str
    adapter: str  # "" for the base model
    deployments: list[Deployment]  # all of one version, in the pools that the key may use


class ModelRegistry:
    def __init__(self, deployments: list[Deployment], aliases: Aliases) -> None:
        self.deployments, self._aliases = deployments, aliases
        self._deployments_by_model: dict[str, list[Deployment]] = {}
        self._served_names: dict[str, tuple[str, str]] = {}  # name -> (base model, adapter)
        for deployment in deployments:
            self._deployments_by_model.setdefault(deployment.model, []).append(deployment)
            for name, adapter in deployment.get_served_names().items():
                self._served_names[name] = deployment.model, adapter
        self._served_names |= {model: (model, "") for model in self._deployments_by_model}

    def list_default_models(self, key: ApiKey) -> list[ResolvedModel]:
        """Return every model that `key` may request without specifying a version."""
        models = []
        for model in self._deployments_by_model:
            if deployments := self._find_deployments(model, DEFAULT_ALIAS, key):
                models += [
                    ResolvedModel(name, adapter, deployments)
                    for name, adapter in deployments[0].get_served_names().items()
                    if key.allows_model(name)
                ]
        return models

    def resolve_model(self, selector: ModelSelector, key: ApiKey) -> ResolvedModel:
        """Return the model that `selector` names, or raise ApiError (403 or 404)."""
        if selector.model not in self._served_names:
            served = ", ".join(model.name for model in self.list_default_models(key)) or "none"
            raise _make_not_found_error(
                f"The model {quote_text(selector.model)} is not served here. Served: {served}."
            )
        model, adapter = self._served_names[selector.model]
        if selector.routing_key:
            if adapter not in ("", selector.routing_key):
                raise _make_not_found_error(
                    f"'routing_key' ({quote_text(selector.routing_key)}) conflicts with the "
                    f"adapter in 'model' ({quote_text(selector.model)}).",
                    "routing_key",
                )
            adapter = selector.routing_key
        name = get_served_name(model, adapter)
        pools = {deployment.pool for deployment in self._deployments_by_model[model]}
        if not key.allows_model(name) or key.pool not in (None, *pools):
            message = f"This key may not use the model {quote_text(name)}."
            raise ApiError(403, message, "model_not_allowed", "model")

        version = DEFAULT_ALIAS if selector.version in (None, "") else str(selector.version)
        if not (deployments := self._find_deployments(model, version, key)):
            allowed = self._get_allowed_deployments(model, key)
            versions = ", ".join(dict.fromkeys(deployment.version for deployment in allowed))
            raise _make_not_found_error(
                f"The model {quote_text(model)} has no version {quote_text(version)}. "
                f"It has: {versions}.",
                "version",
            )
        weights = deployments[0].weights
        if adapter and adapter not in weights.adapters:
            raise _make_not_found_error(
                f"Version {deployments[0].version} of {quote_text(model)} "
                f"has no adapter {quote_text(adapter)}.",
                "routing_key" if selector.routing_key else "model",
            )
        if weights.merged and not adapter:
            [merged_adapter] = weights.adapters
            raise _make_not_found_error(
                f"The adapter {quote_text(merged_adapter)} is merged into {quote_text(model)} "
                f"and replaces it. Request {quote_text(get_served_name(model, merged_adapter))}."
            )
        return ResolvedModel(name, adapter, deployments)

    def _get_allowed_deployments(self, model: str, key: ApiKey) -> list[Deployment]:
        deployments = self._deployments_by_model[model]
        return [deployment for deployment in deployments if key.pool in (None, deployment.pool)]

    def _find_deployments(self, model: str, version: str, key: ApiKey) -> list[Deployment]:
        """Return the deployments of `version`, which may be an alias, that `key` may use."""
        allowed = self._get_allowed_deployments(model, key)
        if version == DEFAULT_ALIAS and allowed:
            version = get_default_version(allowed, self._aliases)
        version = self._aliases.get((model, version), version)
        return [deployment for deployment in allowed if deployment.version == version]


def _make_not_found_error(message: str, param: str = "model") -> ApiError:
    return ApiError(404, message, "model_not_found", param)
