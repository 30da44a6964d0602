"""The queue for tokenizing, grammar compilation and file extraction, and its cancellation."""

import asyncio
import signal
import subprocess
import threading
from collections import Counter
from concurrent.futures import CancelledError
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tiercel.node.fair_executor import FairExecutor
from tiercel.node.structured.compile_check import check_grammar_in_subprocess
from tiercel.node.structured.vocabulary import serialize_grammar
from tiercel.process.fair_queue import FairQueue

SHARED_SLOTS, MAX_SLOTS = 2, 4
OPERATIONS = st.tuples(st.sampled_from(["add", "add", "remove"]), st.integers(0, 5))


@given(st.lists(OPERATIONS, min_size=30, max_size=80))
def test_slots_are_bounded_and_never_idle_while_usable(operations):
    queue, entries, started = FairQueue(SHARED_SLOTS, MAX_SLOTS), {}, []
    for index, (operation, operand) in enumerate(operations):
        if operation == "add":
            entries[index] = queue.add_entry(operand, partial(started.append, index))
        elif entries:
            queue.remove_entry(entries.pop(list(entries)[operand % len(entries)]))
        running = Counter(entry.tenant for key, entry in entries.items() if key in started)
        assert running.total() <= MAX_SLOTS
        assert max(running.values(), default=0) <= SHARED_SLOTS
        for key, entry in entries.items():
            if key not in started:
                assert running.total() >= (SHARED_SLOTS if running[entry.tenant] else MAX_SLOTS)
                later_entries = (
                    other
                    for other_key, other in entries.items()
                    if other_key > key and other_key in started
                )
                assert all(other.tenant != entry.tenant for other in later_entries)
    assert len(set(started)) == len(started)


def test_tenants_alternate_on_one_slot():
    queue, started = FairQueue(1, 1), []
    entries = {
        name: queue.add_entry(name[0], partial(started.append, name))
        for name in ["a1", "a2", "a3", "a4", "b1", "b2", "c1"]
    }
    queue.remove_entry(entries["a3"])
    for name in started:  # The list grows as slots are freed.
        queue.remove_entry(entries[name])
    assert started == ["a1", "b1", "c1", "a2", "b2", "a4"]


def test_cancellation_drops_queued_call_and_signals_running_call():
    calls, running, may_return = [], threading.Event(), threading.Event()

    def block_until_cancelled(cancelled):
        running.set()
        calls.append(("cancelled", cancelled.wait(60)))
        may_return.wait(60)
        calls.append("returned")

    async def run_scenario():
        executor = FairExecutor("test", shared_slots=1, max_slots=2)
        functions = [
            block_until_cancelled,
            lambda _: calls.append("dropped"),
            lambda _: calls.append("queued"),
        ]
        tasks = [asyncio.create_task(executor.run_function(1, function)) for function in functions]
        await asyncio.to_thread(running.wait)
        for task in tasks[:2]:
            task.cancel()
        assert await executor.run_function(2, lambda _: "other tenant") == "other tenant"
        may_return.set()
        await tasks[2]

    asyncio.run(run_scenario())
    assert calls == [("cancelled", True), "returned", "queued"]


def test_cancellation_kills_grammar_check_subprocess(monkeypatch):
    processes, cancelled, start_process = [], threading.Event(), subprocess.Popen

    def record_process(*arguments, **options):
        processes.append(start_process(*arguments, **options))
        cancelled.set()
        return processes[-1]

    monkeypatch.setattr(subprocess, "Popen", record_process)
    source = serialize_grammar([{"json_schema": {"enum": list(map(str, range(1000)))}}])
    with pytest.raises(CancelledError):
        check_grammar_in_subprocess(source, cancelled)
    assert processes[0].returncode == -signal.SIGKILL
