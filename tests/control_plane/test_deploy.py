from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.support.models import SMALL_MODEL
from tests.support.replicas import assert_killed_replica_fails_only_its_streams, get_served_version
from tests.support.server import assert_error, start_server, wait_until
from tests.support.traffic import generate_traffic


def test_rollout_fails_no_request_and_survives_restart(tiny_model, scripted_model, tmp_path):
    env = {"TIERCEL_HOME": str(tmp_path / "home")}
    with start_server(f"m={tiny_model}", env=env) as server:
        with generate_traffic(
            lambda: get_served_version(server.post_request(max_tokens=50, ignore_eos=True))
        ) as results:
            server.run_cli("deploy", f"m={scripted_model}")
            wait_until(lambda: "1" in results)
            server.run_cli("deploy", f"m={tiny_model}")
            wait_until(lambda: "2" in results)
        assert set(results) == {"startup", "1", "2"}
        assert [row["version"] for row in server.run_cli_json("models")] == ["2"]
        node = server.get_role_process("node")
        wait_until(
            lambda: sum(mapping.path.endswith(".packed") for mapping in node.memory_maps()) == 1
        )

        server.run_cli("deploy", f"m={scripted_model}", "--version", "next", "--no-default")
        server.run_cli("alias", "m", "canary", "next")
        assert "other weights" in server.run_cli(
            "deploy", f"m={tiny_model}", "--version", "next", expect_failure=True
        )
        assert "default" in server.run_cli("undeploy", "m", "--version", "2", expect_failure=True)
        assert "config.json" in server.run_cli("deploy", f"m={tmp_path}", expect_failure=True)
    with start_server(env=env) as server:
        versions = [
            get_served_version(server.post_request(version=version))
            for version in (None, 2, "next", "canary")
        ]
        assert versions == ["2", "2", "next", "next"]
        assert_error(
            server.post_request(version="1"), 404, param="version", message_part="It has: 2, next"
        )
        server.run_cli("alias", "m", "default", "next")
        assert get_served_version(server.post_request()) == "next"
        server.run_cli("undeploy", "m")
        assert_error(server.post_request(), 404)


def test_tokenizer_threads_exit_when_model_is_unloaded(tiny_model, scripted_model):
    with start_server(f"m={tiny_model}") as server:
        node = server.get_role_process("node")
        idle_thread_count = node.num_threads()
        with generate_traffic(
            lambda: server.post_request(path="/tokenize", prompt="word " * 20_000), concurrency=8
        ):
            wait_until(lambda: node.num_threads() >= idle_thread_count + 2)
        server.run_cli("deploy", f"m={scripted_model}")
        # Packing the new model starts one tqdm thread.
        wait_until(lambda: node.num_threads() <= idle_thread_count + 1)


def test_killed_replica_fails_only_its_streams():
    with start_server("--threads", "1") as server:
        server.run_cli("deploy", f"m={SMALL_MODEL}", "--replicas", "2")
        assert_killed_replica_fails_only_its_streams(server)
        server.run_cli("deploy", f"m={SMALL_MODEL}", "--version", "1", "--replicas", "1")
        wait_until(lambda: len(server.find_role_processes("node")) == 1)


def test_request_without_output_is_retried_on_another_replica(tiny_model):
    with start_server("--routing", "round-robin", "--keepalive-seconds", "0.1") as server:
        server.run_cli("deploy", f"m={tiny_model}", "--replicas", "2")
        suspended, other = server.run_cli_json("nodes")
        psutil.Process(suspended["pid"]).suspend()
        with ThreadPoolExecutor(2) as pool:
            responses = list(pool.map(lambda _: server.post_request(), range(2)))
        assert [response.headers["x-tiercel-node"] for response in responses] == [other["node"]] * 2
        assert sorted(
            server.wait_for_audit_record(response)["attempts"] for response in responses
        ) == [1, 2]
        assert server.run_cli_json("nodes")[0]["state"] == "silent"

        psutil.Process(other["pid"]).suspend()
        wait_until(lambda: server.run_cli_json("nodes")[1]["state"] == "silent")
        assert_error(
            server.post_request(),
            503,
            code="no_replica",
            message_part=f"{suspended['node']}: does not answer",
        )
        psutil.Process(other["pid"]).resume()
        wait_until(lambda: server.post_request().status_code == 200)
