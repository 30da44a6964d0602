"""Two servers that share a PostgreSQL database, with their nodes on a real Ray cluster."""

import os
import secrets
import socket
import ssl
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.support.models import SMALL_MODEL
from tests.support.postgresql import find_free_port, start_postgresql
from tests.support.replicas import assert_killed_replica_fails_only_its_streams, get_served_version
from tests.support.server import BIN_DIRECTORY, assert_error, start_server, wait_until
from tests.support.traffic import generate_traffic


@contextmanager
def start_ray():
    """Start a Ray head node, and yield the environment variables that a client needs."""
    port = find_free_port()
    env = {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(16),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps Ray on loopback
        "TIERCEL_RAY_ADDRESS": f"127.0.0.1:{port}",
    }
    with tempfile.TemporaryDirectory() as directory, Path(directory, "log").open("w+") as log:
        # Without this file in HOME, the head node queries cloud metadata services for its provider.
        Path(directory, "ray_bootstrap_config.yaml").write_text("{}")
        command = f"start --head --block --node-ip-address 127.0.0.1 --port {port} --num-cpus 3"
        command += (
            f" --include-dashboard false --object-store-memory 80000000 --temp-dir {directory}"
        )
        head = psutil.Popen(
            [BIN_DIRECTORY / "ray", *command.split(), "--resources", '{"pool:blue": 3}'],
            env=os.environ | env | {"PYTHONUNBUFFERED": "1", "HOME": directory},
            stdout=log,
            stderr=subprocess.STDOUT,
        )
        try:
            wait_until(lambda: "Ray runtime started" in Path(log.name).read_text(), 120)
            yield env
        finally:
            print(Path(log.name).read_text()[-2000:])
            for process in [head, *head.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            head.wait()


@pytest.fixture(scope="module")
def cluster():
    with start_postgresql() as postgresql, start_ray() as env:
        env |= {"TIERCEL_DATABASE_URL": postgresql.create_database(), "TIERCEL_THREADS": "1"}
        env |= {"TIERCEL_STALL_SECONDS": "5"}
        with start_server(env=env) as first, start_server(env=env) as second:
            first.run_cli("deploy", f"m={SMALL_MODEL}", "--replicas", "2", "--pool", "blue")
            yield first, second, postgresql


def test_deployment_settings_reach_actor(cluster, tiny_model, tmp_path):
    server, path = cluster[0], tmp_path / "tiercel.toml"
    path.write_text(f'[models.short]\nsource = "{tiny_model}"\ncontext = 256')
    server.run_cli("--config", path, "deploy", "short", "--kv-mib", 1)
    assert server.http.get("/v1/models/short").json()["max_model_len"] == 256
    server.run_cli("undeploy", "short")
    wait_until(lambda: len(server.run_cli_json("nodes")) == 2)


def test_ray_restarts_killed_replica(cluster):
    assert_killed_replica_fails_only_its_streams(cluster[1])


def test_suspended_replica_is_restarted(cluster):
    def get_node_pids():
        return {row["pid"] for row in cluster[0].run_cli_json("nodes") if row["state"] == "up"}

    suspended = psutil.Process(min(wait_until(lambda: len(pids := get_node_pids()) == 2 and pids)))
    suspended.suspend()
    wait_until(lambda: len(get_node_pids() - {suspended.pid}) == 2, 120)
    wait_until(lambda: not suspended.is_running())
    wait_until(lambda: all(server.post_request().status_code == 200 for server in cluster[:2]))


def test_killed_ray_controller_fails_no_request(cluster):
    server = cluster[0]
    controller = server.get_role_process("ray_controller")
    with generate_traffic(lambda: server.post_request(max_tokens=2).status_code, 2) as results:
        controller.kill()
        wait_until(lambda: set(server.find_role_processes("ray_controller")) - {controller})
        result_count = len(results)
        wait_until(lambda: len(results) > result_count + 300, 120)
    assert set(results) == {200}


# Starts detached actors in another installation's namespace and in the one that release 0.2.1 uses
# for this installation, then waits until only the first is left.
CHECK_OUTDATED_ACTOR_SCRIPT = """
import os, time, ray

@ray.remote(num_cpus=0, lifetime="detached", max_restarts=-1, name="1.0")
class Actor:
    pass

def list_namespaces():
    return {actor["namespace"] for actor in ray.util.list_named_actors(all_namespaces=True)}

ray.init(os.environ["TIERCEL_RAY_ADDRESS"], log_to_driver=False)
[current] = list_namespaces()
outdated, unrelated = current.rpartition("-")[0], "tiercel-000000000000"
for namespace in unrelated, outdated:
    Actor.options(namespace=namespace).remote()
assert outdated in list_namespaces()
while outdated in list_namespaces():
    time.sleep(0.2)
assert list_namespaces() == {current, unrelated}
"""


def test_actor_of_earlier_version_is_killed(cluster):
    server = cluster[0]
    command = [sys.executable, "-c", CHECK_OUTDATED_ACTOR_SCRIPT]
    result = subprocess.run(command, env=server.env, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr[-2000:]
    assert server.post_request().status_code == 200


def test_node_rejects_client_without_certificate(cluster):
    host, port = cluster[0].run_cli_json("nodes")[0]["address"].split(":")
    assert host == "127.0.0.1"
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    with (
        context.wrap_socket(socket.create_connection((host, int(port)), 10)) as connection,
        suppress(ssl.SSLError, ConnectionError),  # The node may close or reset.
    ):
        assert connection.recv(1) == b""


def test_rollout_fails_no_request_on_either_server(cluster, tiny_model):
    first, second, _ = cluster
    with generate_traffic(
        lambda: (
            get_served_version(first.post_request()),
            get_served_version(second.post_request()),
        ),
        2,
    ) as results:
        second.run_cli("deploy", f"m={tiny_model}", "--pool", "blue")
        wait_until(lambda: len(first.run_cli_json("nodes")) == 1)
    assert not [result for result in results if isinstance(result, Exception)]
    assert {version for pair in results for version in pair} == {"1", "2"}


def test_requests_are_rejected_while_database_is_down(cluster):
    first, _, postgresql = cluster
    body = {"model": "m", "prompt": "Hi", "max_tokens": 1000, "ignore_eos": True, "stream": True}
    node = psutil.Process(first.run_cli_json("nodes")[0]["pid"])
    with first.http.stream("POST", "/v1/completions", json=body) as response:
        node.suspend()  # so that the stream ends while the database is down
        postgresql.stop()
        node.resume()
        assert response.read().endswith(b"[DONE]\n\n")
    assert_error(first.post_request(), 503, message_part="audit")
    postgresql.start()
    wait_until(lambda: first.post_request().status_code == 200)
    wait_until(lambda: first.wait_for_audit_record(response)["output_tokens"] == 1000)


def test_keys_and_limits_are_shared(cluster):
    first, second, _ = cluster
    key = first.create_key("--rpm", "3", "--pool", "blue")
    statuses = [server.post_request(key).status_code for server in (first, second) * 2]
    assert statuses == [200, 200, 200, 429]
    assert_error(second.post_request(), 401)
