"""Creates and kills Ray actors to match the deployments, and renews their certificates.

Actors are named and detached, so the controllers of all servers share them and they survive a
controller's exit.
"""

import asyncio
import hashlib
import logging
import time
from typing import Any

from tiercel.errors import get_first_line
from tiercel.model_spec import MODEL_SETTINGS
from tiercel.ray_controller.outdated_actor_reaper import OutdatedActorReaper
from tiercel.rpc import tls
from tiercel.rpc.nodes import Placement, get_restart_timeout
from tiercel.settings import DEFAULT_POOL, Settings
from tiercel.store.certificate_authority import CertificateAuthority
from tiercel.store.database import Database
from tiercel.store.deployments import Deployment, read_deployments
from tiercel.store.servers import read_live_servers

POLL_INTERVAL_SECONDS = 0.5
_DRAIN_DELAY_SECONDS = 2
_FORWARDED_SETTINGS = (*MODEL_SETTINGS, "stall_seconds", "device", "gpu_kv_bits")
_log = logging.getLogger(__name__)


class ActorReconciler:
    def __init__(self, settings: Settings, ray: Any) -> None:
        self._settings, self._ray, self._database = settings, ray, Database(settings)
        self._authority = CertificateAuthority(self._database, "link")
        # The namespace isolates Tiercel installations that share a Ray cluster.
        ca_digest = hashlib.sha256(self._authority.certificate_pem).hexdigest()
        self._reaper = OutdatedActorReaper(ray, f"tiercel-{ca_digest[:12]}")
        self.namespace = self._reaper.current_namespace
        self._actor_tasks: dict[str, asyncio.Task[None]] = {}
        self._desired: dict[str, Deployment] = {}
        self.placements: dict[str, Placement] = {}

    def close(self) -> None:
        self._database.close()

    def reconcile_actors(self) -> None:
        # List actors first, so that one that another controller creates meanwhile is not killed.
        actors = self._ray.util.list_named_actors(all_namespaces=True)
        existing = [actor["name"] for actor in actors if actor["namespace"] == self.namespace]
        with self._database.begin_read() as connection:
            deployments, live_servers = read_deployments(connection), read_live_servers(connection)
        self._reaper.reap_actors(actors, live_servers)
        self._desired = {
            f"{deployment.id}.{index}": deployment
            for deployment in deployments
            for index in range(deployment.replicas)
        }
        for label in {*self._desired, *existing}:
            if label not in self._actor_tasks or self._actor_tasks[label].done():
                self._actor_tasks[label] = asyncio.create_task(self._manage_actor(label))

    async def _manage_actor(self, label: str) -> None:
        try:
            actor = self._get_or_create_actor(label)
            renewal_task = asyncio.create_task(self._renew_certificates(label, actor))
            try:
                while label in self._desired or not await self._is_drained(label, actor):
                    if (await asyncio.wait([renewal_task], timeout=POLL_INTERVAL_SECONDS))[0]:
                        renewal_task.result()
            finally:
                renewal_task.cancel()
            self._ray.kill(actor)
        except (self._ray.exceptions.RayError, ValueError) as error:
            _log.warning("Replica %s is not up: %s", label, get_first_line(error))
            if label not in self._desired:  # Another controller has already killed it.
                self.placements.pop(label, None)

    async def _renew_certificates(self, label: str, actor: Any) -> None:
        """Keep the actor's certificate valid. Wait without a timeout until Ray schedules it."""
        certified_key, renewal_time, days = b"", 0.0, self._settings.certificate_days
        while True:
            timeout = get_restart_timeout(self._settings.stall_seconds) if certified_key else None
            try:
                # The actor generates a new key at each restart.
                key = await asyncio.wait_for(actor.get_public_key.remote(), timeout)
            except TimeoutError:
                _log.warning("Replica %s is unresponsive; restarting it", label)
                self._ray.kill(actor, no_restart=False)
                certified_key = b""
                continue
            if key != certified_key or time.time() > renewal_time:
                certificate = self._authority.issue_certificate(
                    key, "node", days, [tls.NODE_HOSTNAME]
                )
                self.placements[label] = await actor.listen.remote(
                    certificate, self._authority.certificate_pem
                )
                certified_key, renewal_time = key, time.time() + days * 86400 / 3
            await asyncio.sleep(POLL_INTERVAL_SECONDS)

    async def _is_drained(self, label: str, actor: Any) -> bool:
        await asyncio.sleep(_DRAIN_DELAY_SECONDS)  # Let every coordinator stop routing to it.
        if (
            label in self.placements
            and await actor.get_idle_seconds.remote() < POLL_INTERVAL_SECONDS
        ):
            return False
        if label in self._desired:
            return False
        self.placements.pop(label, None)
        await asyncio.sleep(2 * POLL_INTERVAL_SECONDS)  # Let the coordinators disconnect.
        return True

    def _get_or_create_actor(self, label: str) -> Any:
        from tiercel.ray_controller.actor import NodeActor

        if not (deployment := self._desired.get(label)):
            return self._ray.get_actor(label)
        pool = {} if deployment.pool == DEFAULT_POOL else {f"pool:{deployment.pool}": 1}
        cores, gpus = self._get_replica_resources(pool)
        overrides = {name: getattr(self._settings, name) for name in _FORWARDED_SETTINGS}
        # An actor loads one model, so it must reserve no memory for its machine's startup models.
        overrides |= {"threads": cores, "models": "", "model_tables": {}}
        overrides |= dict.fromkeys(("adapter", "merge_adapter", "draft"), "")
        options = {"name": label, "lifetime": "detached", "get_if_exists": True, "max_restarts": -1}
        actor_class = self._ray.remote(NodeActor).options(
            **options, num_cpus=cores, num_gpus=gpus, resources=pool
        )
        return actor_class.remote(label, deployment.assignment, overrides)

    def _get_replica_resources(self, pool: dict[str, int]) -> tuple[int, int]:
        """Return the core count and GPU count of one replica.

        A replica gets one GPU and its share of cores if the pool has GPUs. Otherwise it gets the
        core count of the pool's smallest machine.
        """
        alive = [machine["Resources"] for machine in self._ray.nodes() if machine["Alive"]]
        machines = [
            machine
            for machine in alive
            if machine.get("CPU", 0) >= 1 and pool.keys() <= machine.keys()
        ]
        device = self._settings.device
        gpu_machines = [
            machine for machine in machines if machine.get("GPU", 0) >= 1 and device != "cpu"
        ]
        cores_per_gpu = [machine["CPU"] // machine["GPU"] for machine in gpu_machines]
        core_counts = cores_per_gpu or [machine["CPU"] for machine in machines]
        min_cores = max(1, int(min(core_counts, default=1)))
        return self._settings.threads or min_cores, int(bool(gpu_machines) or device == "cuda")
