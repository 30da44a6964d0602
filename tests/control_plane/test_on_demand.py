"""`tiercel serve --on-demand`, with real servers and the OpenAI SDK."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from tests.support.models import EMBEDDING_MODEL
from tests.support.pulled_models import block_load, create_environment, list_packed_files
from tests.support.server import (
    assert_error,
    get_startup_error,
    run_cli,
    start_server,
    wait_until,
)
from tests.support.traffic import generate_traffic
from tiercel.models.source import resolve_model_directory

_LONG_STREAM = {"prompt": "Hi", "max_tokens": 1000, "ignore_eos": True, "stream": True, "n": 64}


@pytest.fixture(scope="module")
def env(tmp_path_factory, tiny_model, scripted_model):
    env = create_environment(tmp_path_factory.mktemp("on-demand"))
    models = [f"{name}={tiny_model}" for name in "abc"]
    embedding_model = resolve_model_directory(EMBEDDING_MODEL)
    run_cli(env, "pull", *models, f"chat={scripted_model}", f"embed={embedding_model}")
    return env


def get_models(server):
    return {model.id: model for model in server.client.models.list()}


def list_loaded_models(server):
    return {name for name, model in get_models(server).items() if model.state == "loaded"}


def wait_for_state(server, name, state):
    return wait_until(lambda: (model := get_models(server)[name]).state == state and model)


class TestIdleTimeout:
    """Each test leaves the on-demand models to expire."""

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, env, tiny_model):
        flags = ["--on-demand", "--idle-timeout", "1s", "--stall-seconds", "1"]
        with start_server(f"fixed={tiny_model}", *flags, env=env) as server:
            yield server

    def test_first_request_loads_and_timeout_unloads(self, server, env):
        def is_mapped():
            paths = {region.path for region in server.get_role_process("node").memory_maps()}
            return str(*list_packed_files(env, "embed")) in paths

        def load_model():
            """Return the expiry time, or a false value if the model has already expired."""
            server.client.embeddings.create(model="embed", input="a", encoding_format="float")
            return is_mapped() and get_models(server)["embed"].expires_at

        models = get_models(server)
        assert list(models) == ["fixed", "a", "b", "c", "chat", "embed"]
        assert list_loaded_models(server) == {"fixed"}
        assert (models["embed"].task, models["a"].max_model_len) == ("embedding", 1024)
        start_time = time.time()
        assert start_time < wait_until(load_model) <= time.time() + 1
        wait_until(lambda: not is_mapped())
        assert get_models(server)["embed"].state == "unloaded"
        assert get_models(server)["fixed"].expires_at is None
        assert server.is_ready()

    def test_loaded_model_matches_startup_model(self, server):
        first, second = (
            server.post_request(model=name, temperature=0, max_tokens=8).json()
            for name in ("fixed", "a")
        )
        assert first["choices"] == second["choices"]
        assert first["system_fingerprint"] == second["system_fingerprint"]

    def test_requests_outwait_every_timeout_and_share_one_load(self, server, env):
        def receive_realtime_status():
            options = {"ping_interval": 0.5, "ping_timeout": 5}
            with server.client.realtime.connect(
                model="chat", websocket_connection_options=options
            ) as connection:
                connection.response.create(response={"max_output_tokens": 2})
                connection.session.update(session={"type": "realtime", "instructions": "Hi"})
                types = set()
                while not {"response.done", "session.updated"} <= types:
                    types.add(connection.recv().type)
                return 200

        def post_request(path, **fields):
            return server.http.post(path, json={"model": "chat"} | fields).status_code

        messages = [{"role": "user", "content": "Hi"}]
        with ThreadPoolExecutor() as executor:
            with block_load(env, "chat"):
                futures = [
                    executor.submit(receive_realtime_status),
                    executor.submit(post_request, "/tokenize", prompt="Hi"),
                    executor.submit(post_request, "/v1/messages", messages=messages, max_tokens=2),
                    executor.submit(post_request, "/v1/chat/completions", messages=messages),
                ]
                assert wait_for_state(server, "chat", "loading").load_stage
                time.sleep(12)  # longer than the RPC timeout, a lease and the restart timeout
                assert server.post_request(model="fixed").status_code == 200
                assert not any(future.done() for future in futures)
            assert [future.result() for future in futures] == [200] * 4
        assert server.log.count("Loaded chat:") == 1

    def test_disconnect_ends_the_wait_and_cancels_a_queued_load(self, server, env):
        def list_outcomes():
            records = server.run_cli_json("audit")
            return [record["status"] for record in records if record["requested"] in ("b", "c")]

        with block_load(env, "b"):
            for name in "bc":
                with pytest.raises(httpx.ReadTimeout):
                    server.http.post("/tokenize", json={"model": name, "prompt": "a"}, timeout=1)
            wait_until(lambda: list_outcomes() == [499, 499])
            wait_for_state(server, "c", "unloaded")
        wait_until(lambda: "Unloaded b" in server.log)  # The load that had started went on.
        assert "Loaded c:" not in server.log

    def test_node_restart_fails_the_load_and_recovers(self, server, env):
        with ThreadPoolExecutor() as executor, block_load(env, "c"):
            future = executor.submit(server.post_request, model="c")
            wait_for_state(server, "c", "loading")
            server.get_role_process("node").kill()
            assert_error(future.result(), 503, message_part="stopped unexpectedly")
        assert server.post_request(model="c").status_code == 200

    def test_pull_failure_retry_and_removal_while_running(self, server, tiny_model, tmp_path):
        directory = shutil.copytree(tiny_model, tmp_path / "late")
        server.run_cli("pull", directory)
        assert get_models(server)["late"].state == "unloaded"
        assert_error(server.post_request(model=str(directory)), 404)

        (directory / "tokenizer.json").rename(tmp_path / "tokenizer.json")
        with pytest.raises(openai.InternalServerError, match=r"tokenizer\.json"):
            server.client.with_options(max_retries=2).completions.create(model="late", prompt="a")
        assert server.log.count("cannot serve") == 1
        assert "tokenizer.json" in wait_for_state(server, "late", "failed").load_error

        (tmp_path / "tokenizer.json").rename(directory / "tokenizer.json")
        body = _LONG_STREAM | {"model": "late", "n": 2}
        with server.http.stream("POST", "/v1/completions", json=body) as response:
            assert "Kept" in server.run_cli("rm", "late")
            assert_error(server.post_request(model="late"), 404)
            assert response.read().endswith(b"[DONE]\n\n")
        assert (directory / "model.safetensors").exists()


class TestEviction:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, env, tmp_path_factory):
        """KV pages are committed on first use, so these sizes allocate nothing."""
        config = tmp_path_factory.mktemp("config") / "tiercel.toml"
        config.write_text(
            "on_demand = true\nidle_timeout = 0\nkv_mib = 1024\n"
            "[models.chat]\nkv_mib = 2048\n[models.b]\ncontext = 1010\n"
        )
        # The real amount changes while other tests run.
        config.with_name("sitecustomize.py").write_text(
            "from tiercel.process import resources\n"
            "resources.get_available_memory = lambda: 2800 * 2**20\n"
        )
        import_paths = filter(None, [str(config.parent), env.get("PYTHONPATH")])
        env = env | {"PYTHONPATH": ":".join(import_paths)}
        with start_server("--config", config, env=env) as server:
            yield server

    def test_least_recently_used_model_is_evicted(self, server):
        assert server.is_ready()
        assert not list_loaded_models(server)
        for name in "abac":
            assert server.post_request(model=name).status_code == 200
        assert list_loaded_models(server) == {"a", "c"}
        assert get_models(server)["b"].max_model_len == 1010

    def test_load_waits_for_running_request(self, server):
        with ThreadPoolExecutor() as executor:
            body = _LONG_STREAM | {"model": "a"}
            with server.http.stream("POST", "/v1/completions", json=body):
                future = executor.submit(server.post_request, model="chat")
                # The stream's model is the least recently started, but the idle one is evicted.
                wait_until(lambda: list_loaded_models(server) == {"a"})
                assert get_models(server)["chat"].state == "loading"
                time.sleep(1)
                assert list_loaded_models(server) == {"a"}
                assert not future.done()
            assert future.result().status_code == 200
        assert list_loaded_models(server) == {"chat"}

    def test_continuous_requests_do_not_starve_a_load(self, server):
        def send_request():
            return server.post_request(model="a", max_tokens=50, ignore_eos=True).status_code

        with generate_traffic(send_request) as results:
            assert server.post_request(model="chat").status_code == 200
            result_count = len(results)
            wait_until(lambda: len(results) > result_count + 4)
        assert set(results) == {200}


def test_key_scope_applies_before_a_load(tmp_path, tiny_model):
    env = create_environment(tmp_path)
    config = tmp_path / "tiercel.toml"
    config.write_text(
        f'[models.allowed]\nsource = "{tiny_model}"\ndraft = "org/not-pulled"\n'
        f'[models.secret]\nsource = "{tiny_model}"\n[models."org/not-pulled"]\n'
    )
    with start_server("--on-demand", "--config", config, env=env) as server:
        key, admin_key = server.create_key("--model", "allowed"), server.create_key()
        assert_error(server.post_request(model="secret"), 401)
        assert_error(server.post_request(key, model="secret"), 403)
        assert "secret" not in server.post_request(key, model="org/not-pulled").text
        assert_error(server.post_request(admin_key, model="org/not-pulled"), 404)
        server.client.api_key = key
        assert list(get_models(server)) == ["allowed"]
        assert "Loaded" not in server.log
        response = server.post_request(key, model="allowed")
        assert_error(response, 503, code="model_load_failed", message_part="starts no download")


@pytest.mark.parametrize(
    ("flags", "message_part"),
    [
        (["--ray-address", "127.0.0.1:1"], "cannot be used with --ray-address"),
        (["--idle-timeout", "soon"], "use a duration"),
    ],
)
def test_invalid_setting_is_rejected(flags, message_part):
    assert message_part in get_startup_error("--on-demand", *flags)
