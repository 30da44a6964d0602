"""Starts and restarts the coordinator, the nodes and the Ray controller while gunicorn runs.

Roles are forked, so modules that all of them need are imported once, here. Any other import would
delay every startup and add to the memory of every role.
"""

import logging
import os
import select
import shutil
import signal
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec

from tiercel.process import logs, role
from tiercel.process.child_process import ChildProcess
from tiercel.process.garbage_collection import enable_gc_after_imports
from tiercel.rpc import protocol  # noqa: F401
from tiercel.rpc.nodes import get_restart_timeout
from tiercel.settings import RUN_DIRECTORY_VARIABLE, SNAPSHOT_FILE, Settings, get_run_path

_log = logging.getLogger("tiercel.supervisor")
_PROCESS_TITLE = "tiercel.supervisor"
_MAX_RESTART_DELAY_SECONDS = 10.0  # caps the exponential backoff of a crash loop
_STOP_TIMEOUT_SECONDS = 5
_RUN_FILE_SUFFIXES = (".sock", ".pem", ".msgpack")


def start_supervisor(settings: Settings, *, new_interpreter: bool) -> ChildProcess:
    """Fork the supervisor.

    Set `new_interpreter` if this process may have run third-party code or been monkey-patched.
    """

    def run_supervisor() -> None:
        os.setsid()  # A new session does not receive the terminal's Ctrl-C.
        if new_interpreter:  # -P keeps modules in the working directory from shadowing ours.
            os.execv(sys.executable, [sys.executable, "-P", "-m", __name__])
        _main()

    os.environ[RUN_DIRECTORY_VARIABLE] = tempfile.mkdtemp(prefix="tiercel-")
    if settings.config:
        get_run_path(SNAPSHOT_FILE).write_bytes(msgspec.msgpack.encode(settings))
    return ChildProcess(_PROCESS_TITLE, run_supervisor)


class _RoleProcess:
    def __init__(self, name: str, *arguments: int, optional: bool = False) -> None:
        """Start the role. Unless `optional`, an exit before it is ready stops the server."""
        self.name, self.arguments = name, arguments
        self.has_been_ready, self.restart_delay = optional, 0.0
        self.start()

    def start(self) -> None:
        title = " ".join([f"tiercel.{self.name}", *map(str, self.arguments)])
        self.child = ChildProcess(title, partial(role.run_role, self.name, *self.arguments))
        self.start_time = time.monotonic()
        self.restart_at: float | None = None
        self.unresponsive_seconds = 0

    def check_liveness(self, timeout: float) -> None:
        """Ping the role, and kill it after `timeout` seconds without an answer.

        Call once per second. Counting calls instead of time ignores a suspension of the machine.
        """
        if not self.has_been_ready or self.restart_at is not None:
            return
        if self.unresponsive_seconds == 0:
            with suppress(ConnectionError):
                self.child.channel.send(b"?")
        elif self.unresponsive_seconds >= timeout:
            _log.warning("The %s has not answered for %d s", self.name, self.unresponsive_seconds)
            os.kill(self.child.pid, signal.SIGKILL)
        self.unresponsive_seconds += 1

    def read_message(self) -> int:
        """Handle a message or the role's exit. Return the requested node count, or -1 if none."""
        with suppress(ConnectionError):
            if message := self.child.channel.recv(1):
                self.has_been_ready |= message == b"\0"
                self.unresponsive_seconds = 0
                return message[0] - 1
        status = self.child.wait()
        outcome = (
            f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        )
        if not self.has_been_ready:
            # Status 1 means that the role has already printed its error.
            sys.exit(f"tiercel: the {self.name} {outcome} while starting" if status != 1 else 1)
        _log.warning("The %s %s; restarting it", self.name, outcome)
        now = time.monotonic()
        was_stable = now - self.start_time > _MAX_RESTART_DELAY_SECONDS
        self.restart_delay = (
            0 if was_stable else min(_MAX_RESTART_DELAY_SECONDS, 2 * self.restart_delay + 0.1)
        )
        self.restart_at = now + self.restart_delay
        return -1

    def stop(self) -> None:
        if self.restart_at is None:
            self.child.stop(_STOP_TIMEOUT_SECONDS)


class _RunDirectoryMonitor:
    """Detects deleted sockets, certificates and settings, which every new process needs."""

    def __init__(self) -> None:
        self._expected, self._missing = {get_run_path("")}, set[Path]()

    def check_files(self) -> None:
        """Exit if a file is missing in two consecutive calls. A restart rebinds its socket."""
        with suppress(OSError):
            paths = get_run_path("").iterdir()
            self._expected |= {path for path in paths if path.suffix in _RUN_FILE_SUFFIXES}
        missing = {path for path in self._expected if not path.exists()}
        if deleted_paths := missing & self._missing:
            sys.exit(
                f"tiercel: {min(deleted_paths)} was deleted while in use; start the server again"
            )
        self._missing = missing


def _log_banner(listener_json: bytes) -> None:
    from tiercel.process import startup_banner

    for line in startup_banner.format_banner(listener_json):
        _log.info("%s", line)


def _supervise_roles(
    services: list[_RoleProcess], nodes: list[_RoleProcess], restart_timeout: float
) -> None:
    """Run until gunicorn disconnects.

    Restart any of `services` that is unresponsive for `restart_timeout` seconds. The coordinator
    checks the liveness of `nodes`.
    """
    listener_json, next_check_time = b"", 0.0
    run_directory = _RunDirectoryMonitor()
    while True:
        roles = services + nodes
        if time.monotonic() >= next_check_time:
            next_check_time = time.monotonic() + 1
            run_directory.check_files()
            for process in services:
                process.check_liveness(restart_timeout)
        if listener_json and all(process.has_been_ready for process in roles):
            _log_banner(listener_json)
            listener_json = b""
        for process in roles:
            if process.restart_at is not None and process.restart_at <= time.monotonic():
                process.start()
        running = {
            process.child.channel.fileno(): process
            for process in roles
            if process.restart_at is None
        }
        wake_time = min(
            [next_check_time, *(process.restart_at for process in roles if process.restart_at)]
        )
        readable, _, _ = select.select([0, *running], [], [], max(0, wake_time - time.monotonic()))
        if 0 in readable and not (listener_json := os.read(0, 2**16)):
            return
        count = max(
            (running[descriptor].read_message() for descriptor in running.keys() & readable),
            default=-1,
        )
        if count >= 0:
            while len(nodes) > count:
                nodes.pop().stop()
            nodes += [_RoleProcess("node", i, optional=True) for i in range(len(nodes), count)]


def _main() -> None:
    # A service manager signals every process at once, but the roles must keep running while
    # gunicorn drains. They inherit these signal dispositions.
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, signal.SIG_IGN)
    # Reserve the cores for the engine. These libraries read their thread counts at import time.
    os.environ.update(OPENBLAS_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
    logs.configure_logging()
    nodes, services = [_RoleProcess("node", 0)], [_RoleProcess("coordinator")]
    settings = Settings.from_environment()
    if settings.ray_address:
        services.append(_RoleProcess("ray_controller"))
    enable_gc_after_imports()  # `tiercel serve` disables it during startup.
    try:
        _supervise_roles(services, nodes, get_restart_timeout(settings.stall_seconds))
    finally:
        for process in services + nodes:
            process.stop()
        shutil.rmtree(get_run_path(""), ignore_errors=True)


if __name__ == "__main__":
    _main()
