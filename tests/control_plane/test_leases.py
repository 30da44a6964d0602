"""Lease guarantees, with real coordinators and node services. Only the model and job are fakes."""

import asyncio
import time
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from sqlalchemy.exc import OperationalError

from tests.support.coordinator import CoordinatorHarness, wait_until
from tiercel.coordinator import node_client
from tiercel.errors import ApiError
from tiercel.node import coordinator_session, service
from tiercel.rpc import control, generation, nodes
from tiercel.rpc.common import Usage
from tiercel.rpc.protocol import RpcProtocol
from tiercel.settings import RUN_DIRECTORY_VARIABLE, Settings
from tiercel.store import audit
from tiercel.store.keys import create_key

USAGE = Usage(3, 0, 5)


class FakeReplicaManager:
    def __init__(self, *_):
        self.replicas = {}

    def create_report(self, _coordinator_id):
        reports = [
            nodes.ReplicaReport(deployment=deployment_id, state="ready", fingerprints={"": "f"})
            for deployment_id in self.replicas
        ]
        return nodes.NodeReport(0, "", reports)


class FakeJob:
    """Runs until `finished` is set."""

    def __init__(self, handle):
        self.handle, self.usage, self.timing = handle, USAGE, nodes.TokenTiming()
        self.finished = asyncio.Event()

    async def run(self):
        await self.finished.wait()


class LeaseCluster:
    def __init__(self, home):
        self.home, self.harness = home, CoordinatorHarness(home)
        self.jobs, self._node_connections = [], []

    @property
    def coordinator_connections(self):
        """The nodes' ends of their coordinator connections, oldest first."""
        return [protocol for protocol in self._node_connections if protocol._coordinator_session]

    async def roll_out(self):
        node = service.NodeService("node", Settings())

        def accept_connection(deployment_id):
            replica = SimpleNamespace(track_request=lambda _: nullcontext())
            node.replica_manager.replicas.setdefault(deployment_id, replica)
            protocol = service.NodeProtocol(node)
            self._node_connections.append(protocol)
            return protocol

        await self.harness.roll_out(accept_connection)

    def create_job(self, handle, *_):
        self.jobs.append(FakeJob(handle))
        return self.jobs[-1]

    async def start_request(self, grant, address=None):
        """Send `grant` to its node. Return the call's task once a job starts or the call fails."""
        _, connection = await asyncio.get_running_loop().create_unix_connection(
            lambda: RpcProtocol(is_client=True), address or grant.node_address
        )
        message = generation.RunInference(
            grant.signed_lease, grant.coordinator_id, generation.Detokenize([])
        )
        job_count = len(self.jobs)
        call = asyncio.create_task(connection.call_method(message, Usage))
        await wait_until(lambda: call.done() or len(self.jobs) > job_count)
        return call

    async def run_request(self, grant):
        call = await self.start_request(grant)
        self.jobs[-1].finished.set()
        assert await call == USAGE

    async def assert_rejected(self, grant, reason, address=None):
        call = await self.start_request(grant, address)
        assert call.done()
        with pytest.raises(ApiError, match=f"Node node: .*{reason}") as caught:
            await call
        assert caught.value.code in nodes.RETRYABLE_CODES

    async def wait_for_coordinator_messages(self):
        """Return once the nodes have handled all earlier messages, and their answers are back."""
        for node in self.harness.coordinator.node_manager.nodes:
            await node.poll_report()

    def count_leases(self):
        clients = self.harness.coordinator.node_manager.nodes
        return sum(replica.lease_count for node in clients for replica in node.replicas.values())


@pytest.fixture
def run_scenario(tmp_path_factory, monkeypatch):
    directory = str(tmp_path_factory.mktemp("run"))
    monkeypatch.setenv(RUN_DIRECTORY_VARIABLE, directory)
    monkeypatch.setattr(service, "ReplicaManager", FakeReplicaManager)

    async def start_scenario(scenario):
        cluster = LeaseCluster(directory)
        monkeypatch.setattr(service, "create_job", cluster.create_job)
        await cluster.roll_out()
        await scenario(cluster, cluster.harness)

    return lambda scenario: asyncio.run(start_scenario(scenario))


def test_request_runs_without_waiting_for_coordinator(run_scenario):
    async def scenario(cluster, harness):
        grant = harness.admit_request("a", create_key(harness.state.database, "app"))
        transport = cluster.coordinator_connections[0].transport
        transport.pause_reading()  # The node can receive no reply from the coordinator.
        await cluster.run_request(grant)
        assert cluster.jobs[0].handle.tenant == 1
        record = await harness.wait_for_ended_record("a")
        assert (record.outcome, record.output_tokens, cluster.count_leases()) == ("ok", 5, 0)

    run_scenario(scenario)


def test_lease_is_used_once(run_scenario):
    async def scenario(cluster, harness):
        grant = harness.admit_request("a")
        call = await cluster.start_request(grant)
        await cluster.assert_rejected(grant, "already used")
        cluster.jobs[0].finished.set()
        await call
        await cluster.assert_rejected(grant, "already used")
        assert (await harness.wait_for_ended_record("a")).outcome == "ok"

    run_scenario(scenario)


def test_modified_lease_is_rejected(run_scenario):
    async def scenario(cluster, harness):
        grant = harness.admit_request("a")
        original = grant.signed_lease
        [deployment] = harness.state.registry.deployments
        other_deployment = original.replace(deployment.id.encode(), b"x" * len(deployment.id))
        for grant.signed_lease in (other_deployment, original[:-1], original[1:], b""):
            await cluster.assert_rejected(grant, "not signed")
        grant.signed_lease = original
        await cluster.run_request(grant)

    run_scenario(scenario)


def test_lease_is_valid_only_on_its_node_and_survives_rollout(run_scenario):
    async def scenario(cluster, harness):
        grant = harness.admit_request("a")
        await cluster.roll_out()
        await cluster.assert_rejected(grant, "not signed", harness.placements[1].address)
        await cluster.run_request(grant)
        assert (await harness.wait_for_ended_record("a")).version == "1"

    run_scenario(scenario)


def test_expired_lease_is_rejected_and_forgotten(run_scenario, monkeypatch):
    async def scenario(cluster, harness):
        used, unused = harness.admit_request("a"), harness.admit_request("b")
        await cluster.run_request(used)
        later = time.monotonic() + nodes.get_restart_timeout(harness.coordinator.stall_seconds)
        monkeypatch.setattr(coordinator_session, "time", SimpleNamespace(monotonic=lambda: later))
        for grant in (used, unused):
            await cluster.assert_rejected(grant, "expired")
        harness.submit_call(control.EndRequest("b", 503))
        assert (await harness.wait_for_ended_record("b")).outcome == "failed"
        session = cluster.coordinator_connections[0]._coordinator_session
        assert len(session._spent_leases) == 1  # only the revocation of "b"

    run_scenario(scenario)


def test_reconnect_invalidates_unused_lease_but_not_running_request(run_scenario):
    async def scenario(cluster, harness):
        running, unused = harness.admit_request("a"), harness.admit_request("b")
        call = await cluster.start_request(running)
        cluster.coordinator_connections[0].transport.abort()
        [client] = harness.coordinator.node_manager.nodes
        await wait_until(lambda: client.last_error and client.state == "up")
        await cluster.assert_rejected(unused, "not signed")
        cluster.jobs[0].finished.set()
        await call
        record = await harness.wait_for_ended_record("a")
        assert (record.outcome, record.output_tokens) == ("ok", 5)

    run_scenario(scenario)


def test_losing_one_coordinator_invalidates_only_its_leases(run_scenario):
    async def scenario(cluster, first):
        second = CoordinatorHarness(cluster.home)
        second.add_node(first.placements[0])
        await wait_until(lambda: second.coordinator.node_manager.nodes[0].state == "up")
        running, unused = first.admit_request("a"), first.admit_request("b")
        call = await cluster.start_request(running)
        await cluster.run_request(second.admit_request("c"))

        first.coordinator.node_manager.nodes[0].close()
        await cluster.coordinator_connections[0].closed
        await cluster.assert_rejected(unused, "not connected")
        unused.coordinator_id = second.coordinator.id
        await cluster.assert_rejected(unused, "not signed")
        await cluster.run_request(second.admit_request("d"))
        cluster.jobs[0].finished.set()
        await call
        await wait_until(lambda: second.read_record("a").output_tokens == 5)

    run_scenario(scenario)


def test_retry_revokes_previous_lease(run_scenario):
    async def scenario(cluster, harness):
        previous = harness.admit_request("a")
        await cluster.roll_out()
        grant = harness.acquire_lease("a")
        await cluster.wait_for_coordinator_messages()
        await cluster.assert_rejected(previous, "revoked")
        await cluster.run_request(grant)
        assert (await harness.wait_for_ended_record("a")).attempts == 2

    run_scenario(scenario)


def test_lost_worker_releases_unused_lease_and_limits(run_scenario):
    async def scenario(cluster, harness):
        token = create_key(harness.state.database, "app", concurrency=1)
        grant = harness.admit_request("a", token)
        assert harness.begin_request("b", token).status == 429
        harness.coordinator.admission.handle_worker_loss(harness.worker)
        record = await harness.wait_for_ended_record("a")
        assert (record.code, record.output_tokens) == ("worker_lost", None)
        assert cluster.count_leases() == 0
        await cluster.assert_rejected(grant, "revoked")
        await cluster.run_request(harness.admit_request("c", token))

    run_scenario(scenario)


def test_lost_worker_waits_for_usage_of_running_request(run_scenario):
    async def scenario(cluster, harness):
        call = await cluster.start_request(harness.admit_request("a"))
        await cluster.wait_for_coordinator_messages()
        harness.coordinator.admission.handle_worker_loss(harness.worker)
        await cluster.wait_for_coordinator_messages()
        assert (call.done(), cluster.count_leases()) == (False, 1)
        cluster.jobs[0].finished.set()
        assert (await harness.wait_for_ended_record("a")).output_tokens == 5

    run_scenario(scenario)


def test_revocation_aborts_request_that_started_first(run_scenario):
    async def scenario(cluster, harness):
        grant = harness.admit_request("a")
        transport = cluster.coordinator_connections[0].transport
        transport.pause_reading()  # delays RevokeLease
        harness.submit_call(control.EndRequest("a", 499))
        call = await cluster.start_request(grant)
        transport.resume_reading()
        with pytest.raises(ApiError, match="was revoked"):
            await call
        record = await harness.wait_for_ended_record("a")
        assert (record.outcome, record.output_tokens) == ("cancelled", 5)

    run_scenario(scenario)


@pytest.mark.parametrize("stop_method", ["pause_reading", "abort"])
def test_revoked_lease_is_released_if_node_hangs_or_dies(run_scenario, monkeypatch, stop_method):
    async def scenario(cluster, harness):
        harness.admit_request("a")
        getattr(cluster.coordinator_connections[0].transport, stop_method)()
        harness.submit_call(control.EndRequest("a", 499))
        assert (await harness.wait_for_ended_record("a")).outcome == "cancelled"
        assert cluster.count_leases() == 0

    monkeypatch.setattr(node_client, "_POLL_TIMEOUT_SECONDS", 0.7)
    run_scenario(scenario)


def test_failed_transaction_releases_lease(run_scenario, monkeypatch):
    def fail_to_save(*_):
        raise OperationalError("", None, OSError("disk full"))

    async def scenario(cluster, harness):
        harness.begin_request("a")
        with monkeypatch.context() as patch:
            patch.setattr(audit, "save_records", fail_to_save)
            assert harness.acquire_lease("a").status == 503
        assert cluster.count_leases() == 0
        await wait_until(lambda: harness.read_record("a"))
        assert harness.read_record("a").status == 503

    run_scenario(scenario)
