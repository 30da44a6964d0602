"""Startup, shutdown and crashes of real server processes."""

import json
import os
import shutil
import signal
import socket

import anthropic
import httpx
import openai
import psutil
import pytest
from websockets import ConnectionClosed

from tests.support.models import SMALL_MODEL, save_random_llama
from tests.support.server import (
    BIN_DIRECTORY,
    assert_error,
    get_startup_error,
    launch_command,
    start_server,
    wait_until,
)

STREAM_REQUEST = {"model": "m", "prompt": "Hi", "stream": True, "extra_body": {"ignore_eos": True}}


def create_lenient_client(server):
    """Skip response validation: the SDK's types do not allow a chunk's null finish_reason."""
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def have_all_exited(processes):
    def is_alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return not any(map(is_alive, processes))


def test_standalone_gunicorn_loads_model_once_and_survives_sighup(tiny_model):
    command = [BIN_DIRECTORY / "gunicorn", "-c", "python:tiercel.gunicorn_conf", "-w", "2"]
    command += ["-b", "127.0.0.1:0", "tiercel.wsgi:app"]
    with launch_command(command, {"TIERCEL_MODELS": f"m={tiny_model}"}) as server:
        server.wait_until_ready()
        wait_until(lambda: len(server.list_processes()) == 6)
        before, node = server.list_processes(), server.get_role_process("node")
        processes_with_weights = [
            process
            for process in before
            if any(mapping.path.endswith(".packed") for mapping in process.memory_maps())
        ]
        assert processes_with_weights == [node]

        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: sum(process.is_running() for process in before) == 4)
        assert server.client.completions.create(model="m", prompt="Hi").choices
        assert server.get_role_process("node") == node


def test_packed_model_is_served_without_numpy_or_pydantic(tiny_model):
    for _ in ("packing", "packed"):
        with start_server(f"m={tiny_model}") as server:
            assert server.client.completions.create(model="m", prompt="Hi").choices
            mapped = " ".join(
                mapping.path
                for process in server.list_processes()
                for mapping in process.memory_maps()
            )
    assert "tokenizers" in mapped
    assert "numpy" not in mapped
    assert "pydantic" not in mapped


@pytest.mark.parametrize("stop_method", ["ctrl-c", "term", "term to every process"])
def test_shutdown_drains_streams_and_leaves_no_process(stop_method):
    with start_server(f"m={SMALL_MODEL}") as server:
        processes = server.list_processes()
        stream = create_lenient_client(server).completions.create(**STREAM_REQUEST, max_tokens=150)
        next(stream)
        if stop_method == "ctrl-c":
            os.killpg(server.process.pid, signal.SIGINT)
        else:
            for process in processes[:1] if stop_method == "term" else processes:
                process.terminate()
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert server.process.wait(20) == 0
        assert have_all_exited(processes)
        assert "Traceback" not in server.log


def test_stream_fails_after_drain_timeout():
    with start_server(f"m={SMALL_MODEL}", "--drain-seconds", "0") as server:
        stream = create_lenient_client(server).completions.create(**STREAM_REQUEST, max_tokens=8000)
        server.process.terminate()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)


def test_shutdown_fails_streams_of_every_api_and_closes_idle_websocket(scripted_model):
    input_messages = [{"role": "user", "content": "forever"}]
    with (
        start_server(f"m={scripted_model}", "--drain-seconds", "1") as server,
        server.client.realtime.connect(model="m") as idle,
    ):
        responses = server.client.responses.create(model="m", input=input_messages, stream=True)
        messages = server.anthropic.messages.create(
            model="m", messages=input_messages, max_tokens=20_000, stream=True
        )
        idle.recv()
        server.get_role_process("node").suspend()
        server.process.terminate()
        with pytest.raises(ConnectionClosed, match="1001"):
            idle.recv()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(responses)
        with pytest.raises(anthropic.APIError, match="shutting down"):
            list(messages)


@pytest.mark.parametrize("process_name", ["arbiter", "supervisor"])
def test_sigkill_leaves_no_orphan(tiny_model, process_name):
    with start_server(tiny_model) as server:
        processes = server.list_processes()
        (
            processes[0] if process_name == "arbiter" else server.get_role_process(process_name)
        ).kill()
        wait_until(lambda: have_all_exited(processes))


def test_killed_node_is_named_in_error_and_restarted():
    with start_server(f"m={SMALL_MODEL}") as server:
        stream = create_lenient_client(server).completions.create(**STREAM_REQUEST, max_tokens=8000)
        next(stream)
        server.get_role_process("node").kill()
        with pytest.raises(openai.APIError, match=socket.gethostname()):
            list(stream)
        # The worker may see the node's exit first, while the coordinator still reports readiness.
        wait_until(lambda: "stopped unexpectedly" in server.log and server.is_ready())
        assert server.client.completions.create(model="m", prompt="Hi").choices


def test_killed_coordinator_is_restarted(tiny_model):
    with start_server(f"m={tiny_model}") as server:
        coordinator = server.get_role_process("coordinator")
        coordinator.kill()
        wait_until(lambda: have_all_exited([coordinator]) and server.is_ready())
        assert server.client.completions.create(model="m", prompt="Hi").choices


def test_engine_failure_mid_stream_raises_in_sdk(tmp_path):
    def set_nan_embedding(model):
        model.model.embed_tokens.weight[701] = float("nan")

    save_random_llama(tmp_path, tie_word_embeddings=False, edit=set_nan_embedding)
    with start_server(f"m={tmp_path}") as server:
        # The first token is 700. After its penalty, the second is 701, whose embedding is NaN.
        scores = {"model": "m", "prompt": "Hi", "logprobs": 0, "max_tokens": 1}
        first, second = (
            server.client.completions.create(**scores, logit_bias={token: 100})
            .choices[0]
            .logprobs.token_logprobs[0]
            for token in ("700", "701")
        )
        bias = {"700": 50 - first + 0.01, "701": 50 - second}
        options = {"logit_bias": bias, "temperature": 0, "presence_penalty": 2}
        chunks = []
        with pytest.raises(openai.APIError, match="not finite"):
            chunks.extend(
                create_lenient_client(server).completions.create(**STREAM_REQUEST, **options)
            )
        assert len(chunks) == 2
        body = {"model": "m", "prompt": [701]}
        assert_error(server.http.post("/v1/completions", json=body), 500, code="engine_failed")
        assert server.client.completions.create(model="m", prompt="Hi", seed=1).choices


def test_probes_distinguish_loading_stalled_and_ready(tiny_model, tmp_path):
    # Reading tokenizer.json from a FIFO blocks the node in the loading state.
    directory = shutil.copytree(tiny_model, tmp_path / "model")
    (directory / "tokenizer.json").unlink()
    os.mkfifo(directory / "tokenizer.json")
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]

    def get_probe_statuses():
        try:
            return [
                server.http.get(f"/{probe}z").status_code for probe in ("health", "live", "ready")
            ]
        except httpx.ConnectError:
            return None

    models = [f"m={directory}", f"real={SMALL_MODEL}"]
    flags = ["--port", port, "--stall-seconds", "0.02"]
    with launch_command([BIN_DIRECTORY / "tiercel", "serve", *models, *flags]) as server:
        server.connect(f"http://127.0.0.1:{port}")
        assert wait_until(get_probe_statuses) == [200, 200, 503]
        body = {"model": "m", "prompt": "Hi"}
        assert_error(server.http.post("/v1/completions", json=body), 503, code="model_loading")
        (directory / "tokenizer.json").write_bytes((tiny_model / "tokenizer.json").read_bytes())
        wait_until(lambda: get_probe_statuses() == [200, 200, 200])

        with create_lenient_client(server).completions.create(
            model="real", prompt=[9] * 8000, stream=True
        ):
            wait_until(lambda: "a step of real has run" in server.http.get("/livez").text)
        server.get_role_process("node").suspend()
        assert_error(server.http.get("/livez"), 503, message_part="does not answer")
        server.get_role_process("node").resume()
        wait_until(lambda: get_probe_statuses() == [200, 200, 200])


@pytest.mark.parametrize(
    ("config", "message_part"),
    [
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, "MambaForCausalLM"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "spiral"),
        ({"num_hidden_layers": 4000, "intermediate_size": 100_000, "hidden_size": 16384}, "memory"),
        ({"num_hidden_layers": 3}, "no tensor layers.2"),
        ({"hidden_size": "big"}, "hidden_size"),
    ],
)
def test_unsupported_model_prints_one_error_line(tiny_model, tmp_path, config, message_part):
    path = shutil.copytree(tiny_model, tmp_path / "model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    assert message_part in get_startup_error(path.parent)


def test_invalid_startup_arguments_print_one_error_line(tiny_model, tmp_path):
    assert "no such file or directory" in get_startup_error(tmp_path / "absent")
    assert "config.json" in get_startup_error(tmp_path)
    assert "--tls-cert" in get_startup_error(tiny_model, "--tls-cert", tmp_path / "absent")
    assert "the adapter" in get_startup_error(tiny_model, "--adapter", f"a={tmp_path}")
    assert "--threads" in get_startup_error(tiny_model, "--threads", "many")
    assert "portable" in get_startup_error(tiny_model, "--isa", "z80")
    with socket.create_server(("127.0.0.1", 0)) as busy:
        assert "in use" in get_startup_error(tiny_model, "--port", busy.getsockname()[1])
    directory = shutil.copytree(tiny_model, tmp_path / "model")
    os.truncate(directory / "model.safetensors", 100_000)
    assert "damaged or incomplete" in get_startup_error(directory)
