"""Measure admission and routing with simulated nodes: `python -m bench.control`."""

import asyncio
import heapq
import os
import secrets
import sys
import tempfile
import time
from collections import OrderedDict
from dataclasses import dataclass, field
from functools import partial
from random import Random
from statistics import median

from bench import prompts
from tiercel.api.request_estimate import estimate_request
from tiercel.coordinator.router import Router
from tiercel.process import logs, role
from tiercel.process.child_process import ChildProcess
from tiercel.rpc import control, nodes
from tiercel.rpc.common import Ack, Message, Usage
from tiercel.rpc.generation import Generation, Prompts
from tiercel.rpc.lease import verify_lease
from tiercel.rpc.protocol import HandlerResult, RpcProtocol
from tiercel.settings import RUN_DIRECTORY_VARIABLE, RoutingPolicy, Settings, get_socket_path
from tiercel.store import audit
from tiercel.store.database import Database
from tiercel.store.keys import create_key

_REQUEST_COUNT, _CONCURRENCY = 20_000, 64


class _FakeNode(RpcProtocol):
    """A node that reports a ready replica and runs no inference."""

    def handle_call(self, call_id: int, message: Message) -> HandlerResult:
        if isinstance(message, nodes.AttachCoordinator):
            self.signing_key = message.signing_key
        replica = nodes.ReplicaReport(deployment="startup:m", state="ready", fingerprints={"": "f"})
        return (
            None
            if isinstance(message, nodes.AssignDeployments)
            else nodes.NodeReport(0, "", [replica])
        )


async def _run_admissions(api_keys: dict[str, str]) -> int:
    """Send the api's and the node's RPCs to a real coordinator. Return the request count."""
    loop, node = asyncio.get_running_loop(), _FakeNode()
    await loop.create_unix_server(lambda: node, get_socket_path("node-0"))
    while True:
        try:
            protocol_factory = partial(RpcProtocol, is_client=True)
            _, api = await loop.create_unix_connection(
                protocol_factory, get_socket_path("coordinator")
            )
            await asyncio.sleep(1)
            await api.call_method(control.CheckReadiness(), Ack)
            break
        except OSError:
            await asyncio.sleep(0.1)

    async def time_request(api_key: str) -> float:
        request_id, start_time = secrets.token_hex(12), time.perf_counter()
        credential = control.Credential(api_key, False, "")
        await api.call_method(
            control.BeginRequest(request_id, credential, "::1", "POST /", "/", True),
            control.BeginRequestReply,
        )
        grant = await api.call_method(
            control.AcquireLease(request_id, control.ModelSelector(model="m"), 300, []),
            control.LeaseGrant,
        )
        lease = verify_lease(grant.signed_lease, node.signing_key)
        node.send_notification(nodes.ConfirmLease(lease.id))
        seconds = time.perf_counter() - start_time
        node.send_message(
            0,
            nodes.ReportCompletion(
                request_id, lease.id, Usage(200, 0, 100), None, nodes.TokenTiming(0.1)
            ),
        )
        return seconds

    async def time_requests(api_key: str, count: int) -> list[float]:
        return [await time_request(api_key) for _ in range(count)]

    for label, api_key in api_keys.items():
        median_seconds = median(await time_requests(api_key, 1000))
        start_time = time.perf_counter()
        await asyncio.gather(
            *(time_requests(api_key, _REQUEST_COUNT // _CONCURRENCY) for _ in range(_CONCURRENCY))
        )
        rate = _REQUEST_COUNT // _CONCURRENCY * _CONCURRENCY / (time.perf_counter() - start_time)
        print(f"Key {label}: {1000 * median_seconds:.2f} ms at the median, {rate:.0f} requests/s")
    await asyncio.sleep(0.5)
    return len(api_keys) * (1000 + _REQUEST_COUNT // _CONCURRENCY * _CONCURRENCY)


def measure_admission() -> None:
    with tempfile.TemporaryDirectory() as directory:
        os.environ.update(
            {"TIERCEL_HOME": directory, "TIERCEL_MODELS": "m", RUN_DIRECTORY_VARIABLE: directory}
        )
        database = Database(Settings.from_environment())
        limits = dict.fromkeys(("requests_per_minute", "tokens_per_minute", "concurrency"), 10**12)
        limits_by_label = {"without limits": {}, "with every limit": limits}
        api_keys = {
            name: create_key(database, name + directory, **key_limits)
            for name, key_limits in limits_by_label.items()
        }

        def run_coordinator() -> None:
            os.dup2(os.open(f"{directory}/log", os.O_WRONLY | os.O_CREAT), 2)
            logs.configure_logging()
            role.run_role("coordinator")

        database.close()  # A database connection must not be inherited across a fork.
        coordinator = ChildProcess("tiercel.coordinator", run_coordinator)
        try:
            request_count = asyncio.run(_run_admissions(api_keys))
        finally:
            coordinator.stop()
        database = Database(Settings.from_environment())
        usage_rows = audit.aggregate_usage(database, audit.AuditFilter(outcome="ok"))
        if sum(row["requests"] for row in usage_rows if directory in row["key"]) != request_count:
            sys.exit("Some requests have no audit record")


@dataclass(eq=False)
class _SimulatedReplica:
    """A replica whose prefix cache holds the 300 most recently used blocks of 256 characters."""

    load: int = 0
    kv_used: float = 0
    blocks: OrderedDict[int, None] = field(default_factory=OrderedDict)

    def process_prompt(self, text: str) -> int:
        """Add `text` to the cache, and return the number of its characters that were cache hits."""
        block_hashes = [hash(text[:end]) for end in range(256, len(text) + 1, 256)]
        hit_count = next(
            (i for i, block in enumerate(block_hashes) if block not in self.blocks),
            len(block_hashes),
        )
        for block in reversed(block_hashes):
            self.blocks[block] = self.blocks.pop(block, None)
        while len(self.blocks) > 300:
            self.blocks.popitem(last=False)
        return 256 * hit_count


def measure_routing(policy: RoutingPolicy) -> None:
    """Simulate 1,200 chats, of which 600 are active at a time, on 100 replicas.

    A chat has 1 to 8 turns, and one of 200 system prompts drawn from a Zipf distribution.
    """
    random, router, replicas = Random(0), Router(policy), [_SimulatedReplica() for _ in range(100)]
    system_prompts = [prompts.generate_text(300, random) for _ in range(200)]
    user_messages = [prompts.generate_text(100, random) for _ in range(1000)]

    def create_chat() -> tuple[str, int]:
        [system_prompt] = random.choices(system_prompts, [1 / rank for rank in range(1, 201)])
        return system_prompt, random.randint(1, 8)

    chats = [create_chat() for _ in range(1200)]
    idle_users = list(range(600, len(chats)))
    completion_heap: list[tuple[float, int]] = [(0, user) for user in range(600)]
    replica_by_user: dict[int, _SimulatedReplica] = {}
    cached_chars = total_chars = max_load = 0
    for _ in range(_REQUEST_COUNT):
        now, user = heapq.heappop(completion_heap)
        if user in replica_by_user:
            replica_by_user.pop(user).load -= 1
        index = random.randrange(len(idle_users))
        user, idle_users[index] = idle_users[index], user
        text, remaining_turns = chats[user] if chats[user][1] else create_chat()
        text += random.choice(user_messages)
        chats[user] = text, remaining_turns - 1
        prefixes = estimate_request(Generation(source=Prompts([text])))[1]
        replica = replica_by_user[user] = router.choose_replica(replicas, "m", 0, prefixes)
        replica.load += 1
        cached_chars, total_chars = (
            cached_chars + replica.process_prompt(text),
            total_chars + len(text),
        )
        max_load = max(max_load, replica.load)
        heapq.heappush(completion_heap, (now + random.expovariate(1), user))
    print(
        f"{policy}: {cached_chars / total_chars:.0%} of prompt text cached; "
        f"at most {max_load} requests on a replica"
    )


if __name__ == "__main__":
    measure_admission()
    for policy in ("prefix", "least-loaded", "round-robin"):
        measure_routing(policy)
