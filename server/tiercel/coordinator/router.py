"""Load-balancing policies that choose one of a request's candidate replicas."""

import itertools
import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import Protocol, TypeVar

from tiercel.settings import RoutingPolicy

_MAX_LOAD_RATIO = 1.25  # Prefix affinity may raise a replica's load to this multiple of the mean.
_MAX_TRACKED_PREFIXES = 200_000
_MAX_REPLICAS_PER_PREFIX = 8


class RoutableReplica(Protocol):
    @property
    def load(self) -> int: ...
    @property
    def kv_used(self) -> float: ...


Replica = TypeVar("Replica", bound=RoutableReplica)


class Router:
    def __init__(self, policy: RoutingPolicy) -> None:
        self._policy = policy
        self._round_robin_counters: dict[str, itertools.count[int]] = {}  # by model name
        # The replicas that recently served each prefix; least recently used prefix first.
        self._replicas_by_prefix: OrderedDict[int, list[RoutableReplica]] = OrderedDict()

    def choose_replica(
        self, replicas: Sequence[Replica], model_name: str, tenant: int, prefix_hashes: list[int]
    ) -> Replica:
        if len(replicas) == 1:
            return replicas[0]
        # Rotating the list distributes ties evenly.
        counter = self._round_robin_counters.setdefault(model_name, itertools.count())
        round_robin_index = next(counter) % len(replicas)
        replicas = [*replicas[round_robin_index:], *replicas[:round_robin_index]]
        match self._policy:
            case "round-robin":
                return replicas[0]
            case "least-loaded":
                return min(replicas, key=lambda replica: replica.load)
            case "kv":  # Reports are delayed, so load decides within each 10% band of KV usage.
                return min(replicas, key=lambda replica: (int(10 * replica.kv_used), replica.load))
            case "prefix":
                prefix_keys = [hash((model_name, tenant, prefix)) for prefix in prefix_hashes]
                return self._choose_by_prefix(replicas, prefix_keys)

    def _choose_by_prefix(self, replicas: Sequence[Replica], prefix_keys: list[int]) -> Replica:
        loads = {replica: replica.load for replica in replicas}
        max_load = math.ceil(_MAX_LOAD_RATIO * (sum(loads.values()) + 1) / len(loads))
        chosen = min(loads, key=loads.__getitem__)
        for prefix_key in reversed(prefix_keys):
            if recent := self._replicas_by_prefix.get(prefix_key):
                eligible = [
                    replica
                    for replica in replicas
                    if replica in recent and loads[replica] < max_load
                ]
                if eligible:
                    chosen = min(eligible, key=loads.__getitem__)
                    break
        for prefix_key in prefix_keys:
            recent = self._replicas_by_prefix.pop(prefix_key, [])
            others = [replica for replica in recent if replica is not chosen]
            self._replicas_by_prefix[prefix_key] = [chosen, *others[: _MAX_REPLICAS_PER_PREFIX - 1]]
        while len(self._replicas_by_prefix) > _MAX_TRACKED_PREFIXES:
            self._replicas_by_prefix.popitem(last=False)
        return chosen
