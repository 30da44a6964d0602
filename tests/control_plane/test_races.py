"""Event orders that occur under load, reproduced with a real coordinator and fake nodes."""

import asyncio
import time

import pytest

from tests.support.coordinator import CoordinatorHarness, wait_until
from tiercel.coordinator import node_client
from tiercel.rpc import control, nodes
from tiercel.rpc.protocol import RpcProtocol
from tiercel.settings import RUN_DIRECTORY_VARIABLE
from tiercel.store import deployments
from tiercel.store.keys import create_key, revoke_key


class FakeNodeProtocol(RpcProtocol):
    def __init__(self, deployment_id):
        super().__init__()
        self.replica_report = nodes.ReplicaReport(
            deployment=deployment_id, state="ready", fingerprints={"": "f"}
        )
        self.poll_callbacks = []

    def handle_call(self, call_id, message):
        if isinstance(message, nodes.GetReport) and self.poll_callbacks:
            asyncio.get_running_loop().call_soon(self.poll_callbacks.pop())
        return nodes.NodeReport(0, "", [self.replica_report])


@pytest.fixture
def run_scenario(tmp_path_factory, monkeypatch):
    """Return a function that runs `scenario(harness, node_connections)`."""
    directory = str(tmp_path_factory.mktemp("run"))
    monkeypatch.setenv(RUN_DIRECTORY_VARIABLE, directory)
    connections = []

    def accept_connection(deployment_id):
        connections.append(FakeNodeProtocol(deployment_id))
        return connections[-1]

    async def start_scenario(scenario):
        harness = CoordinatorHarness(directory)
        await harness.roll_out(accept_connection)
        await scenario(harness, connections)

    return lambda scenario: asyncio.run(start_scenario(scenario))


def test_retry_uses_new_version_after_rollout(run_scenario):
    async def scenario(harness, _):
        assert harness.admit_request("a").model.version == "1"
        await harness.roll_out(FakeNodeProtocol)
        harness.coordinator.node_manager.update_placements(harness.placements[1:])
        assert harness.acquire_lease("a").model.version == "2"

    run_scenario(scenario)


def test_default_stays_until_a_server_that_missed_the_rollout_is_ready(run_scenario):
    async def scenario(harness, _):
        # Another server promotes version 2 without waiting for this one, whose heartbeat is late.
        deployment = deployments.Deployment(
            model="m", version="", pool="default", weights=nodes.WeightsSpec("2"), rollout="replace"
        )
        with harness.state.database.begin_config_change() as connection:
            deployment = deployments.add_deployment(connection, deployment, [])
            deployments.promote_deployment(connection, deployment, [])
        assert harness.admit_request("a").model.version == "1"
        await harness.start_node(deployment.id, FakeNodeProtocol)
        await wait_until(lambda: len(harness.state.registry.deployments) == 1)
        assert harness.admit_request("b").model.version == "2"

    run_scenario(scenario)


def test_unresponsive_node_survives_a_ray_controller_restart(run_scenario, monkeypatch):
    async def scenario(harness, connections):
        [node] = harness.coordinator.node_manager.nodes
        connections[-1].transport.pause_reading()
        await wait_until(lambda: node.state == "silent")
        harness.coordinator.node_manager.update_placements([])  # It has found no actor yet.
        assert "does not answer" in harness.admit_request("a").message
        connections[-1].transport.resume_reading()
        await wait_until(lambda: node.state == "up")
        assert harness.admit_request("b").model.version == "1"

    monkeypatch.setattr(node_client, "_POLL_TIMEOUT_SECONDS", 0.7)
    run_scenario(scenario)


def test_coordinator_stall_does_not_mark_node_unresponsive(run_scenario, monkeypatch):
    async def scenario(harness, connections):
        connections[-1].poll_callbacks.append(lambda: time.sleep(0.8))
        await wait_until(lambda: not connections[-1].poll_callbacks)
        await asyncio.sleep(1)
        assert not harness.coordinator.node_manager.nodes[-1].last_error

    monkeypatch.setattr(node_client, "_POLL_TIMEOUT_SECONDS", 0.7)
    run_scenario(scenario)


def test_activity_accepts_new_key_immediately(run_scenario):
    async def scenario(harness, _):
        credential = control.Credential(create_key(harness.state.database, "app"), False, "")
        activity = harness.coordinator.handle_authenticated_call(credential, control.ReadActivity())
        assert isinstance(activity, control.Activity)

    run_scenario(scenario)


def test_cached_key_is_rechecked_before_lease(run_scenario):
    async def scenario(harness, _):
        token = create_key(harness.state.database, "app")
        assert isinstance(harness.admit_request("a", token), control.LeaseGrant)
        assert harness.read_record("a").key_id == 1
        revoke_key(harness.state.database, "app")
        assert harness.admit_request("b", token).status == 401

    run_scenario(scenario)
