from dataclasses import dataclass

from tiercel.api.request_estimate import estimate_request
from tiercel.coordinator.router import Router
from tiercel.rpc.generation import Generation, Prompts


@dataclass(eq=False)
class FakeReplica:
    load: int = 0
    kv_used: float = 0


def route_prompt(router, replicas, text="", tenant=0):
    _, prefix_hashes = estimate_request(Generation(source=Prompts([text])))
    return router.choose_replica(replicas, "m", tenant, prefix_hashes)


def test_load_kv_and_round_robin_policies():
    replicas = [FakeReplica(3, 0.1), FakeReplica(1, 0.9), FakeReplica(2, 0.5)]
    assert route_prompt(Router("least-loaded"), replicas) is replicas[1]
    assert route_prompt(Router("kv"), replicas) is replicas[0]
    router = Router("round-robin")
    assert [route_prompt(router, replicas) for _ in range(6)] == replicas * 2


def test_prefix_policy_keeps_conversation_on_one_replica():
    router, replicas = Router("prefix"), [FakeReplica() for _ in range(10)]
    first_choices = [route_prompt(router, replicas, letter * 1000) for letter in "abc"]
    assert len(set(first_choices)) == 3
    assert [
        route_prompt(router, replicas, letter * 1000 + "more" * 500) for letter in "abc"
    ] == first_choices
    assert route_prompt(router, replicas, "a" * 1000, tenant=1) is not first_choices[0]


def test_affinity_is_bounded_by_load():
    router, replicas = Router("prefix"), [FakeReplica() for _ in range(10)]
    for _ in range(200):
        route_prompt(router, replicas, "a" * 1000).load += 1
    assert max(replica.load for replica in replicas) <= 1.25 * 20
