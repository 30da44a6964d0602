"""Runs a real coordinator in the test's event loop, so that tests control the order of events."""

import asyncio
from types import SimpleNamespace

from tiercel.coordinator.service import Coordinator
from tiercel.rpc import control, nodes
from tiercel.settings import Settings, get_socket_path
from tiercel.store import audit, deployments


async def wait_until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.02)


class CoordinatorHarness:
    """Acts as the coordinator's supervisor, Ray controller and API worker."""

    def __init__(self, home):
        supervisor = SimpleNamespace(request_node_count=lambda _: None, report_ready=lambda: None)
        self.coordinator = Coordinator(Settings(home=home, ray_address="none"), supervisor)
        self.state, self.placements = self.coordinator.state, []
        self._replies = []
        self.worker = SimpleNamespace(send_message=lambda _, reply: self._replies.append(reply))
        self._task = asyncio.create_task(self.coordinator.run_forever())

    async def roll_out(self, create_protocol):
        """Deploy a new version on a new node, whose connections `create_protocol` creates.

        `create_protocol` receives the deployment id.
        """
        weights = nodes.WeightsSpec(str(len(self.placements)))
        deployment = deployments.Deployment(
            model="m", version="", pool="default", weights=weights, rollout="replace"
        )
        with self.state.database.begin_config_change() as connection:
            deployment_id = deployments.add_deployment(connection, deployment, []).id
        await self.start_node(deployment_id, create_protocol)

        def is_promoted():
            states = [(entry.id, entry.rollout) for entry in self.state.registry.deployments]
            return states == [(deployment_id, None)]

        await wait_until(is_promoted)

    async def start_node(self, deployment_id, create_protocol):
        address = get_socket_path(deployment_id)
        loop = asyncio.get_running_loop()
        await loop.create_unix_server(lambda: create_protocol(deployment_id), address)
        self.add_node(nodes.Placement(deployment_id, address, 0))

    def add_node(self, placement):
        self.placements.append(placement)
        self.coordinator.node_manager.update_placements(self.placements)
        self.coordinator.node_manager.nodes[-1].is_local = False  # in spite of its Unix socket

    def submit_call(self, message):
        """Return the coordinator's reply to `message`, or None if it sends none."""
        self.coordinator.admission.submit_call(self.worker, 1, message)
        self.coordinator.admission.flush_calls()
        return self._replies.pop() if self._replies else None

    def begin_request(self, request_id, token=None):
        credential = control.Credential(token, True, "")
        return self.submit_call(control.BeginRequest(request_id, credential, "", "", "/", True))

    def acquire_lease(self, request_id):
        selector = control.ModelSelector(model="m")
        return self.submit_call(control.AcquireLease(request_id, selector, 1, []))

    def admit_request(self, request_id, token=None):
        self.begin_request(request_id, token)
        return self.acquire_lease(request_id)

    def read_record(self, request_id):
        with self.state.database.begin_read() as connection:
            return audit.find_record(connection, request_id)

    async def wait_for_ended_record(self, request_id):
        await wait_until(lambda: self.read_record(request_id).ended)
        return self.read_record(request_id)
