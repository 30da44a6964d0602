"""Desired serving state: deployments, versions and aliases.

Functions that write must run inside `Database.begin_config_change()`.
"""

import time
from collections.abc import Iterable

import msgspec
import sqlalchemy as sa

from tiercel.errors import StartError, quote_text
from tiercel.rpc.nodes import Assignment, WeightsSpec
from tiercel.settings import STARTUP_VERSION, Settings, get_served_name
from tiercel.store.schema import aliases, deployments, withdrawals

DEFAULT_ALIAS = "default"
Aliases = dict[tuple[str, str], str]  # versions by model and alias


class Deployment(msgspec.Struct, frozen=True, kw_only=True):
    id: str = ""
    model: str
    version: str
    pool: str
    replicas: int = 1
    weights: WeightsSpec
    rollout: str | None = None  # the action once it is ready: beside | default | replace

    @property
    def assignment(self) -> Assignment:
        return Assignment(self.id, self.model, self.weights)

    def get_served_names(self) -> dict[str, str]:
        """Return the adapter name for each served name; "" is the base model."""
        adapters = [*([] if self.weights.merged else [""]), *self.weights.adapters]
        return {get_served_name(self.model, adapter): adapter for adapter in adapters}


def build_startup_deployments(settings: Settings, replicas: int) -> list[Deployment]:
    return [
        Deployment(
            id=assignment.deployment_id,
            model=assignment.model,
            version=STARTUP_VERSION,
            pool=settings.pool,
            replicas=replicas,
            weights=assignment.weights,
        )
        for assignment in Assignment.from_settings(settings)
    ]


def read_deployments(connection: sa.Connection) -> list[Deployment]:
    rows = connection.execute(sa.select(deployments).order_by(deployments.c.id)).mappings()
    records = ({str(column): value for column, value in row.items()} for row in rows)
    return [msgspec.convert(row | {"id": str(row["id"])}, Deployment) for row in records]


def read_aliases(connection: sa.Connection) -> Aliases:
    return {(row.model, row.alias): row.version for row in connection.execute(sa.select(aliases))}


def read_withdrawals(connection: sa.Connection, server_id: str) -> set[str]:
    return set(connection.scalars(sa.select(withdrawals.c.model).filter_by(server=server_id)))


def get_default_version(versions: list[Deployment], version_by_alias: Aliases) -> str:
    """Return the default among the `versions` of one model.

    Without a "default" alias it is the oldest version. A startup version counts as the oldest.
    """
    aliased = version_by_alias.get((versions[0].model, DEFAULT_ALIAS))
    return next((entry for entry in versions if entry.version == aliased), versions[0]).version


def add_deployment(
    connection: sa.Connection, deployment: Deployment, startup: list[Deployment]
) -> Deployment:
    """Store `deployment`, or only update `replicas` if it exists. Return the stored value.

    An empty version becomes the model's next version number.
    """
    stored = read_deployments(connection)
    _check_name_conflicts(deployment, stored + startup)
    siblings = [other for other in stored if other.model == deployment.model]
    if not deployment.version:
        numbers = (int(sibling.version) for sibling in siblings if sibling.version.isdecimal())
        deployment = msgspec.structs.replace(deployment, version=str(max(numbers, default=0) + 1))
    model, version = deployment.model, deployment.version
    if version in (DEFAULT_ALIAS, STARTUP_VERSION) or (model, version) in read_aliases(connection):
        raise StartError(
            f"{quote_text(version)} is an alias or is reserved; choose another version"
        )
    settings = deployment.weights.settings
    for existing in (sibling for sibling in siblings if sibling.version == version):
        if msgspec.structs.replace(existing.weights, settings=settings) != deployment.weights:
            raise StartError(f"version {version} has other weights; choose another version")
        if existing.pool == deployment.pool:  # Another pool's machines may need other settings.
            if existing.weights.settings != settings:
                raise StartError(
                    f"version {version} has other settings; repeat those that "
                    "`tiercel models` lists, or choose another version"
                )
            _update_deployment(connection, existing, replicas=deployment.replicas)
            return msgspec.structs.replace(existing, replicas=deployment.replicas)
    row = msgspec.to_builtins(deployment) | {"created": time.time()}
    del row["id"]
    row_id = connection.scalar(deployments.insert().values(row).returning(deployments.c.id))
    return msgspec.structs.replace(deployment, id=str(row_id))


def promote_deployment(
    connection: sa.Connection, deployment: Deployment, server_ids: Iterable[str]
) -> None:
    """Complete the rollout of `deployment`, which is ready. `server_ids` are the live servers."""
    siblings = [other for other in read_deployments(connection) if other.model == deployment.model]
    if deployment not in siblings:  # Another coordinator has already promoted it.
        return
    _update_deployment(connection, deployment, rollout=None)
    version_by_alias = {
        alias: version
        for (model, alias), version in read_aliases(connection).items()
        if model == deployment.model
    }
    previous_default = version_by_alias.pop(DEFAULT_ALIAS, None)
    newer_versions = {other.version for other in siblings if int(other.id) > int(deployment.id)}
    if deployment.rollout == "beside" or previous_default in newer_versions:
        return
    set_alias(connection, deployment.model, DEFAULT_ALIAS, deployment.version)
    if deployment.rollout == "replace":
        # Keep versions that another alias names, and deployments in other pools. Also keep the new
        # version, which an operator may have made the default while it was loading.
        pinned_versions = {deployment.version, *version_by_alias.values()}
        if previous_default not in pinned_versions:
            for other in siblings:
                if other.version == previous_default and other.pool == deployment.pool:
                    remove_deployment(connection, other)
        if STARTUP_VERSION not in pinned_versions:
            withdraw_startup_model(connection, deployment.model, server_ids)


def remove_deployment(connection: sa.Connection, deployment: Deployment) -> None:
    connection.execute(deployments.delete().filter_by(id=int(deployment.id)))
    version = {"model": deployment.model, "version": deployment.version}
    if not connection.execute(sa.select(deployments).filter_by(**version)).first():
        connection.execute(aliases.delete().filter_by(**version))


def withdraw_startup_model(
    connection: sa.Connection, model: str, server_ids: Iterable[str]
) -> None:
    """Undeploy the startup version of `model` on each of `server_ids` until it restarts."""
    for server_id in server_ids:
        if model not in read_withdrawals(connection, server_id):
            connection.execute(withdrawals.insert().values(server=server_id, model=model))


def set_alias(connection: sa.Connection, model: str, alias: str, version: str | None) -> None:
    connection.execute(aliases.delete().filter_by(model=model, alias=alias))
    if version is not None:
        connection.execute(aliases.insert().values(model=model, alias=alias, version=version))


def _check_name_conflicts(deployment: Deployment, others: list[Deployment]) -> None:
    names = {deployment.model, *deployment.get_served_names()}
    for other in others:
        conflicts = names & {other.model, *other.get_served_names()}
        if conflicts and other.model != deployment.model:
            name = quote_text(min(conflicts))
            raise StartError(f"the name {name} belongs to model {quote_text(other.model)}")


def _update_deployment(connection: sa.Connection, deployment: Deployment, **values: object) -> None:
    connection.execute(deployments.update().filter_by(id=int(deployment.id)).values(values))
