"""The models that `--on-demand` offers: those pulled, and those in the configuration file."""

import hashlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from tiercel.model_spec import ModelSpec
from tiercel.rpc.nodes import Assignment, ReplicaReport, WeightsSpec
from tiercel.settings import ON_DEMAND_VERSION, Settings
from tiercel.store.deployments import Deployment
from tiercel.store.pulled_models import PulledModel

_log = logging.getLogger(__name__)


class OnDemandDeployment(Deployment, frozen=True):
    """A deployment that is assigned to a node only while requests use it."""

    @property
    def assignment(self) -> Assignment:
        return Assignment(self.id, self.model, self.weights, on_demand=True)


class CatalogEntry(NamedTuple):
    deployment: OnDemandDeployment
    expected_report: ReplicaReport  # what is known about the model before its first load


def build_catalog(
    settings: Settings, records: list[PulledModel], deployments: list[Deployment]
) -> Iterator[CatalogEntry]:
    """Yield each model whose name none of `deployments` has taken.

    A deployment takes the name once its rollout has finished, so no request fails while it loads.
    """
    records = [record for record in records if record.source]
    records_by_source = {record.origin: record for record in records}
    records_by_source |= {record.name: record for record in records}
    taken_names = {
        name
        for deployment in deployments
        if not deployment.rollout
        for name in (deployment.model, *deployment.get_served_names())
    }
    models = {
        record.name: (
            ModelSpec(record.name, record.origin).apply_table(settings.model_tables),
            record,
        )
        for record in records
    }
    for name in settings.model_tables:
        if name in models or name in taken_names:
            continue
        spec = settings.get_model_spec(name)
        if record := records_by_source.get(spec.source):
            models[name] = spec, record
        elif Path(spec.source).expanduser().exists():
            models[name] = spec, PulledModel(name=name, origin=spec.source, source=spec.source)
        else:
            _log.warning("%s is not served until you run `tiercel pull %s`", name, spec.source)
    for name, (spec, record) in models.items():
        if name not in taken_names:
            draft = records_by_source.get(spec.draft)
            pinned_spec = msgspec.structs.replace(
                spec, source=record.source, draft=draft.source if draft else spec.draft
            )
            yield _create_entry(settings, pinned_spec, record)


def _create_entry(settings: Settings, spec: ModelSpec, record: PulledModel) -> CatalogEntry:
    is_default = record.requested_precision == "auto"
    weights = WeightsSpec.from_model_spec(
        spec, settings.precision if is_default else record.requested_precision
    )
    # A pull that changes the weights changes the id, which replaces a loaded replica.
    digest = hashlib.sha256(msgspec.json.encode([weights, record.details.digest])).hexdigest()
    deployment = OnDemandDeployment(
        id=f"{ON_DEMAND_VERSION}:{spec.name}:{digest[:12]}",
        model=spec.name,
        version=ON_DEMAND_VERSION,
        pool=settings.pool,
        weights=weights,
    )
    model_settings = settings.apply_overrides(weights.settings)
    report = ReplicaReport(
        deployment=deployment.id,
        state="loading",
        created=int(record.pulled_at),
        context=min(filter(None, (model_settings.context, record.max_model_len)), default=0),
        precision=record.precision if weights.precision == "auto" else weights.precision,
        task=record.task,
        accepts_images=record.accepts_images and model_settings.vision,
        details=record.details,
    )
    return CatalogEntry(deployment, report)
