"""When the actors of other Tiercel versions are killed. test_cluster.py covers a real Ray."""

from types import SimpleNamespace

import msgspec
import pytest

from tiercel import __version__
from tiercel.ray_controller import outdated_actor_reaper
from tiercel.store.servers import ServerStatus

NAMESPACES = ["tiercel-a", "tiercel-a-9.0.0", f"tiercel-a-{__version__}", "tiercel-b"]
# The status that release 0.2.1 stores.
OLD_STATUS = {"id": "s", "coordinator": "c", "host": "old", "pid": 1, "startup": [], "nodes": []}


@pytest.fixture
def reap_at(monkeypatch):
    """Return a function that runs the reaper at a time, and returns the namespaces it killed in."""
    killed = []
    ray = SimpleNamespace(get_actor=lambda _, namespace: namespace, kill=killed.append)
    reaper = outdated_actor_reaper.OutdatedActorReaper(ray, "tiercel-a")

    def run_reaper(now, *statuses):
        monkeypatch.setattr(outdated_actor_reaper, "time", SimpleNamespace(monotonic=lambda: now))
        killed.clear()
        actors = [{"name": "1.0", "namespace": namespace} for namespace in NAMESPACES]
        reaper.reap_actors(actors, msgspec.convert(statuses, list[ServerStatus]))
        return killed

    return run_reaper


def test_only_other_versions_of_this_installation_are_killed(reap_at):
    assert reap_at(0) == []
    assert reap_at(60) == ["tiercel-a", "tiercel-a-9.0.0"]


def test_actors_are_kept_while_server_of_their_version_runs(reap_at, caplog):
    statuses = OLD_STATUS, OLD_STATUS | {"id": "t", "version": "9.0.0"}
    assert reap_at(0) == []  # Both servers are briefly not listed.
    assert reap_at(1, *statuses) == []
    assert reap_at(60, *statuses) == []
    assert caplog.text.count("The server on old runs Tiercel 0.2.1 or earlier") == 1
    assert reap_at(61, statuses[1]) == []
    assert reap_at(120, statuses[1]) == ["tiercel-a"]
