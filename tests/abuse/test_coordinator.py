"""What a long-running coordinator retains, and how often it retries a failing database."""

import asyncio
import weakref
from types import SimpleNamespace

import pytest
import sqlalchemy as sa

from tiercel.coordinator import circuit_breaker
from tiercel.coordinator.node_manager import NodeManager
from tiercel.rpc.nodes import Placement
from tiercel.settings import RUN_DIRECTORY_VARIABLE


class FakeAssignment:
    pass


def test_removed_deployment_is_freed(tmp_path, monkeypatch):
    async def deploy_and_remove():
        node_manager, assignment = (
            NodeManager(SimpleNamespace(), False, lambda count: None),
            FakeAssignment(),
        )
        node_manager.set_deployments(
            [SimpleNamespace(id="1", version="1", replicas=1, assignment=assignment)]
        )
        assignment_ref = weakref.ref(assignment)
        del assignment
        assert assignment_ref()
        node_manager.set_deployments([])
        assert not assignment_ref()

    monkeypatch.setenv(RUN_DIRECTORY_VARIABLE, str(tmp_path))
    asyncio.run(deploy_and_remove())


def test_node_omitted_from_placements_is_kept_while_serving():
    async def add_and_omit_placement():
        node_manager = NodeManager(SimpleNamespace(), True, lambda count: None)
        node_manager.update_placements([Placement("a/1.0", "127.0.0.1:1", 0)])
        [node] = node_manager.nodes
        node.close()  # before it connects
        node.state, ready_report = "up", SimpleNamespace(state="ready")
        node.replicas["1"] = SimpleNamespace(node=node, report=ready_report)
        node_manager.set_deployments(
            [SimpleNamespace(id="1", version="1", replicas=1, assignment=None)]
        )
        node_manager.update_placements([])
        assert node_manager.nodes == [node]
        node_manager.set_deployments([])
        node_manager.update_placements([])
        assert node_manager.nodes == []

    asyncio.run(add_and_omit_placement())


def test_database_retry_delay_equals_time_blocked(monkeypatch):
    clock, attempt_times = SimpleNamespace(now=0), []
    breaker = circuit_breaker.CircuitBreaker(SimpleNamespace(name="db", damage=""))
    monkeypatch.setattr(circuit_breaker, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def raise_timeout():
        attempt_times.append(clock.now)
        clock.now += 5
        raise sa.exc.TimeoutError

    while clock.now < 25:
        with pytest.raises(circuit_breaker.DatabaseUnavailableError), breaker.guard_access():
            raise_timeout()
        clock.now += 1
    assert attempt_times == [0, 10, 20]
