"""Server processes: startup, peak memory and shutdown."""

import os
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple

import psutil

from bench.errors import BenchError
from tiercel.client.transport import ANONYMOUS, Credentials, open_connection

_START_TIMEOUT_SECONDS = 600  # The first start may download and pack the model.
_MEMORY_POLL_SECONDS = 2  # Reading PSS walks the page tables, which slows the server.


class StartedProcess(NamedTuple):
    pid: int
    log_path: Path
    start_seconds: float  # From launch to readiness.


@dataclass
class RunningServer:
    url: str
    pid: int
    start_seconds: float
    peak_bytes: int = 0  # PSS of the process tree. It is final after the server has stopped.


@contextmanager
def launch_server(
    command: list[str], ready_path: str, credentials: Credentials = ANONYMOUS
) -> Iterator[RunningServer]:
    """Run `command` with a free `--port`, and track its peak memory."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    url = f"{'https' if credentials.ssl_context else 'http'}://127.0.0.1:{port}"
    command = [*command, "--port", str(port)]
    with start_process(command, lambda _: _is_ready(url, ready_path, credentials)) as started:
        server = RunningServer(url, started.pid, started.start_seconds)
        with _track_peak_memory(server):
            yield server


@contextmanager
def start_process(
    command: list[str], is_ready: Callable[[Path], object], env: dict[str, str] | None = None
) -> Iterator[StartedProcess]:
    """Run `command` and wait until `is_ready(log_path)` is true. Kill its process group on exit."""
    with tempfile.NamedTemporaryFile() as log_file:
        log_path, start_time = Path(log_file.name), time.perf_counter()
        # Linux divides CPU time between sessions, so client threads cannot starve a new session.
        process = subprocess.Popen(
            command, env=env, stdout=log_file, stderr=log_file, start_new_session=True
        )
        try:
            while not is_ready(log_path):
                if process.poll() is not None:
                    raise BenchError(f"the server exited with status {process.returncode}")
                if time.perf_counter() - start_time > _START_TIMEOUT_SECONDS:
                    raise BenchError(f"the server is not ready after {_START_TIMEOUT_SECONDS} s")
                time.sleep(0.01)
            yield StartedProcess(process.pid, log_path, time.perf_counter() - start_time)
        except (BenchError, OSError, HTTPException) as error:
            log_tail = log_path.read_text(errors="replace")[-2000:]
            raise BenchError(f"{error}\nEnd of the server log:\n{log_tail}") from error
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
            with suppress(ProcessLookupError):  # A surviving child would slow the next trial.
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _is_ready(url: str, path: str, credentials: Credentials) -> bool:
    with suppress(OSError, HTTPException), closing(open_connection(url, credentials)) as connection:
        connection.request("GET", path)
        return connection.getresponse().status == 200
    return False


@contextmanager
def _track_peak_memory(server: RunningServer) -> Iterator[None]:
    root, stop_event = psutil.Process(server.pid), threading.Event()

    def poll_memory() -> None:
        is_stopped = False
        while not is_stopped:
            is_stopped = stop_event.wait(_MEMORY_POLL_SECONDS)
            with suppress(psutil.NoSuchProcess):
                processes = [root, *root.children(recursive=True)]
                pss_bytes = sum(process.memory_full_info().pss for process in processes)
                server.peak_bytes = max(server.peak_bytes, pss_bytes)

    thread = threading.Thread(target=poll_memory)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
