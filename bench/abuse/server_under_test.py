"""A Tiercel server on a free loopback port, and the resources that its processes use."""

import os
import re
import ssl
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from bench.process import start_process

_TIERCEL_COMMAND = [sys.executable, "-m", "tiercel"]
_IN_USE_METRICS = ("tiercel_running", "tiercel_waiting", "tiercel_kv_used_ratio")


class ServerUnderTest:
    def __init__(self, pid: int, env: dict[str, str], log: Path) -> None:
        self._root, self._env, self.log = psutil.Process(pid), env, log
        self.url = _read_server_url(log)
        self.port = int(self.url.rpartition(":")[2])
        self.key = self.run_cli("keys", "create", "load")
        self._metrics_key = self.run_cli("keys", "create", "metrics", "--metrics")
        self.ca_certificate = self.run_cli("ca") if self.url.startswith("https") else None
        self.ssl_context = ssl.create_default_context(cadata=self.ca_certificate)

    def run_cli(self, *arguments: str) -> str:
        """Run a `tiercel` command on this server's home directory, and return its output."""
        command = [*_TIERCEL_COMMAND, *arguments]
        result = subprocess.run(command, env=self._env, capture_output=True, text=True)
        if result.returncode:
            raise SystemExit(result.stderr)
        return result.stdout.strip()

    def create_client(self, key: str | None = None) -> httpx.Client:
        headers = {"x-api-key": key or self.key}
        return httpx.Client(
            base_url=self.url,
            headers=headers,
            verify=self.ssl_context,
            timeout=300,
            trust_env=False,
        )

    def list_roles(self) -> Iterator[tuple[str, psutil.Process]]:
        for child in self._root.children():
            if "tiercel.supervisor" not in child.cmdline():
                yield "api", child
                continue
            for role in child.children():
                yield role.cmdline()[0].split()[0].removeprefix("tiercel."), role

    def get_memory_usage(self) -> Counter[str]:
        """Return each role's resident bytes, excluding mapped files."""
        usage: Counter[str] = Counter()
        for name, process in self.list_roles():
            info = process.memory_info()
            usage[name] += info.rss - info.shared
        return usage

    def get_cpu_seconds(self) -> dict[int, float]:
        """Return the CPU time of each role's process and its terminated children, by pid."""
        return {process.pid: sum(process.cpu_times()[:4]) for _, process in self.list_roles()}

    def count_descriptors(self) -> Counter[str]:
        usage: Counter[str] = Counter()
        for name, process in self.list_roles():
            usage[name] += process.num_fds()
        return usage

    def get_metrics(self) -> dict[str, float]:
        """Return the value of each metric, summed over its labels."""
        with self.create_client(self._metrics_key) as client:
            text = client.get("/metrics").raise_for_status().text
        totals: dict[str, float] = {}
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                totals[sample.name] = totals.get(sample.name, 0) + sample.value
        return totals

    def find_leaks(
        self, initial_descriptors: Counter[str], timeout: float = 60
    ) -> dict[str, float]:
        """Return the resources that are still in use `timeout` seconds after the last client.

        `initial_descriptors` is the result of count_descriptors() before the first client.
        """
        deadline = time.monotonic() + timeout
        while True:
            extra_descriptors = self.count_descriptors() - initial_descriptors
            usage: dict[str, float] = {
                f"{role} descriptors": count for role, count in extra_descriptors.items()
            }
            usage |= {
                name: value for name, value in self.get_metrics().items() if name in _IN_USE_METRICS
            }
            # An audit record's outcome is `running` until its lease is released.
            usage["leases"] = len(
                self.run_cli("audit", "--outcome", "running", "--json").splitlines()
            )
            if not any(usage.values()) or time.monotonic() > deadline:
                return {name: amount for name, amount in usage.items() if amount}


@contextmanager
def start_server(*arguments: str) -> Iterator[ServerUnderTest]:
    with tempfile.TemporaryDirectory() as directory:
        env = os.environ | {"TIERCEL_HOME": f"{directory}/home"}
        env.pop("TIERCEL_DATABASE_URL", None)  # Keep test data out of a real database.
        command = [*_TIERCEL_COMMAND, "serve", "--host", "127.0.0.1", "--port", "0", *arguments]
        with start_process(command, _read_server_url, env) as started:
            yield ServerUnderTest(started.pid, env, started.log_path)


def _read_server_url(log: Path) -> str:
    """Return the URL in the startup banner, or "" if the server is not ready yet."""
    match = re.search(r"Ready at (\S+)/v1", log.read_text(errors="replace"))
    return match[1] if match else ""
