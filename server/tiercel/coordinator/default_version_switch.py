"""Delays a change of a model's default version until this server can route to the new one.

A rollout waits for the servers with a recent heartbeat, as of the status that each last published.
Any other server learns of the new default, and of the old version's removal, too early.
"""

from tiercel.coordinator.node_manager import NodeManager
from tiercel.store.deployments import DEFAULT_ALIAS, Aliases, Deployment, get_default_version


class DefaultVersionSwitch:
    def __init__(self, node_manager: NodeManager) -> None:
        self._node_manager = node_manager
        self._defaults: dict[str, list[Deployment]] = {}  # those in effect, by model
        self.is_delayed = False

    def apply_config(
        self, deployments: list[Deployment], aliases: Aliases
    ) -> tuple[list[Deployment], Aliases]:
        """Return the stored configuration, with the previous default where it must remain."""
        versions_by_model: dict[str, list[Deployment]] = {}
        for deployment in deployments:
            versions_by_model.setdefault(deployment.model, []).append(deployment)
        previous_defaults, self._defaults, self.is_delayed = self._defaults, {}, False
        deployments, aliases = list(deployments), dict(aliases)
        for model, versions in versions_by_model.items():
            version = get_default_version(versions, aliases)
            defaults = [deployment for deployment in versions if deployment.version == version]
            previous = previous_defaults.get(model, [])
            if self._should_delay(previous, defaults):
                stored_ids = {deployment.id for deployment in versions}
                deployments += [old for old in previous if old.id not in stored_ids]
                aliases[model, DEFAULT_ALIAS] = previous[0].version
                defaults, self.is_delayed = previous, True
            self._defaults[model] = defaults
        return deployments, aliases

    def _should_delay(self, previous: list[Deployment], defaults: list[Deployment]) -> bool:
        manager = self._node_manager
        return (
            any(map(manager.get_ready_replicas, previous))
            and previous[0].version != defaults[0].version
            and not any(map(manager.has_finished_load, defaults))
        )
