"""A queue that shares execution slots fairly between tenants, for non-preemptible work."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass


@dataclass(eq=False)
class QueueEntry:
    tenant: Hashable
    start: Callable[[], object]
    is_running: bool = False


class FairQueue:
    """Starts the oldest entry of the tenant with the fewest running, in round-robin order.

    At most `max_slots` entries run. Slots past `shared_slots` go only to tenants with none running,
    so that a tenant's first entry need not wait for another tenant's slow one.

    It does no I/O and has no lock: one event loop, asyncio's or gevent's, calls it.
    """

    def __init__(self, shared_slots: int, max_slots: int) -> None:
        self._shared_slots, self._max_slots = shared_slots, max_slots
        self._running: Counter[Hashable] = Counter()
        # By tenant, least recently served first. Each value is an ordered set, and is not empty.
        self._waiting: OrderedDict[Hashable, OrderedDict[QueueEntry, None]] = OrderedDict()

    def add_entry(self, tenant: Hashable, start: Callable[[], object]) -> QueueEntry:
        """Call `start`, now or later, when the entry gets a slot. It must not call the queue."""
        entry = QueueEntry(tenant, start)
        self._waiting.setdefault(tenant, OrderedDict())[entry] = None
        self._start_entries()
        return entry

    def remove_entry(self, entry: QueueEntry) -> None:
        """Withdraw a waiting entry, or free a running entry's slot. Call it once for each."""
        if not entry.is_running:
            self._dequeue_entry(entry)
            return
        self._running -= Counter([entry.tenant])
        self._rotate_tenant(entry.tenant)
        self._start_entries()

    def _start_entries(self) -> None:
        while self._waiting and (running_count := self._running.total()) < self._max_slots:
            tenant = min(self._waiting, key=self._running.__getitem__)
            if self._running[tenant] and running_count >= self._shared_slots:
                return
            entry = next(iter(self._waiting[tenant]))
            self._dequeue_entry(entry)
            self._rotate_tenant(tenant)
            self._running[tenant] += 1
            entry.is_running = True
            entry.start()

    def _dequeue_entry(self, entry: QueueEntry) -> None:
        entries = self._waiting[entry.tenant]
        del entries[entry]
        if not entries:
            del self._waiting[entry.tenant]

    def _rotate_tenant(self, tenant: Hashable) -> None:
        if tenant in self._waiting:
            self._waiting.move_to_end(tenant)
