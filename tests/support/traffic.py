"""Continuous background traffic."""

import threading
from contextlib import contextmanager

from tests.support.server import wait_until


@contextmanager
def generate_traffic(send_request, concurrency=4):
    """Call `send_request` in a loop on each thread. Yield the list of results and exceptions."""
    results, stop_event = [], threading.Event()

    def run_client():
        while not stop_event.is_set():
            try:
                results.append(send_request())
            except Exception as error:
                results.append(error)

    threads = [threading.Thread(target=run_client) for _ in range(concurrency)]
    for thread in threads:
        thread.start()
    try:
        wait_until(lambda: results)
        yield results
    finally:
        stop_event.set()
        for thread in threads:
            thread.join()
