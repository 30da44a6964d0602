"""State that the coordinator's components share, including its cache of the configuration."""

from contextlib import suppress

import sqlalchemy as sa

from tiercel.coordinator.authenticator import Authenticator
from tiercel.coordinator.circuit_breaker import CircuitBreaker, DatabaseUnavailableError
from tiercel.coordinator.default_version_switch import DefaultVersionSwitch
from tiercel.coordinator.model_registry import ModelRegistry
from tiercel.coordinator.node_manager import NodeManager
from tiercel.coordinator.on_demand_catalog import build_catalog
from tiercel.coordinator.on_demand_loader import OnDemandLoader
from tiercel.settings import Settings, get_run_path, read_server_key
from tiercel.store import deployments
from tiercel.store.database import Database
from tiercel.store.keys import ApiKey, read_keys
from tiercel.store.pulled_models import PulledModelStore

# Matches no token, but makes the Authenticator require a key.
_PLACEHOLDER_KEY = ApiKey(id=-1, name="", revoked=0)


class CoordinatorState:
    authenticator: Authenticator
    registry: ModelRegistry

    def __init__(
        self, settings: Settings, database: Database, node_manager: NodeManager, coordinator_id: str
    ) -> None:
        self.settings, self.database, self.node_manager = settings, database, node_manager
        self.coordinator_id = coordinator_id  # changes when the coordinator restarts
        self.server_id = get_run_path("").name  # changes when the supervisor restarts
        self.startup_deployments: list[deployments.Deployment] = []
        self.circuit_breaker = CircuitBreaker(database)
        self.on_demand = OnDemandLoader(settings, node_manager)
        self._pulled_models = PulledModelStore(settings) if settings.on_demand else None
        self._default_switch = DefaultVersionSwitch(node_manager)
        self._cache_key: object = None
        self._has_seen_keys = get_run_path("keys-required").exists()

    def refresh_config(self, connection: sa.Connection) -> None:
        """Reload keys, deployments and aliases. This costs one query if none has changed."""
        replica_count = self.node_manager.startup_replica_count
        pulled_version = self._pulled_models and self._pulled_models.get_version()
        cache_key = self.database.read_config_version(connection), replica_count, pulled_version
        if cache_key == self._cache_key and not self._default_switch.is_delayed:
            return
        withdrawn_models = deployments.read_withdrawals(connection, self.server_id)
        self.startup_deployments = [
            deployment
            for deployment in deployments.build_startup_deployments(self.settings, replica_count)
            if deployment.model not in withdrawn_models
        ]
        desired_deployments, aliases = self._default_switch.apply_config(
            self.startup_deployments + deployments.read_deployments(connection),
            deployments.read_aliases(connection),
        )
        self.authenticator = self._create_authenticator(read_keys(connection))
        self.node_manager.set_deployments(desired_deployments)
        if self._pulled_models:
            records = self._pulled_models.read_models()
            self.on_demand.set_catalog(build_catalog(self.settings, records, desired_deployments))
        for deployment in self.on_demand.deployments:  # Any other version is still rolling out.
            aliases[deployment.model, deployments.DEFAULT_ALIAS] = deployment.version
        self.registry = ModelRegistry([*desired_deployments, *self.on_demand.deployments], aliases)
        self._cache_key = cache_key

    def try_refresh_config(self) -> None:
        """Refresh in a new read transaction. Keep the cache if the database is unavailable."""
        with (
            suppress(DatabaseUnavailableError),
            self.circuit_breaker.guard_access(),
            self.database.begin_read() as connection,
        ):
            self.refresh_config(connection)

    def _create_authenticator(self, keys: list[ApiKey]) -> Authenticator:
        """Keep requiring a key until the server stops, even if the database loses all keys."""
        if keys:
            self._has_seen_keys = True
            with suppress(OSError):  # A restarted coordinator reads this marker file.
                get_run_path("keys-required").touch()
        return Authenticator(keys or [_PLACEHOLDER_KEY] * self._has_seen_keys, read_server_key())
