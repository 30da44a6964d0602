"""Per-model settings on a running server, from the configuration file and `tiercel deploy`."""

import os
import re
import signal

import pytest

from tests.support.models import copy_with_config
from tests.support.server import (
    BIN_DIRECTORY,
    assert_error,
    launch_command,
    run_cli,
    start_server,
    wait_until,
)

CONFIG = """
context = 512
kv_mib = 16
threads = 1
max_body_mib = 1

[models.plain]
source = "8k"

[models.tuned]
source = "32k"
context = 2048
kv_mib = 4
precision = "bf16"
draft = "8k"
"""


@pytest.fixture(scope="module")
def model_directory(tiny_model, tmp_path_factory):
    """A directory with tiercel.toml and the models "8k" and "32k", named for their contexts."""
    directory = tmp_path_factory.mktemp("models")
    for name, length in (("8k", 8192), ("32k", 32768)):
        copy_with_config(tiny_model, directory / name, {"max_position_embeddings": length})
    (directory / "tiercel.toml").write_text(CONFIG)
    return directory


@pytest.fixture(scope="module")
def configured_server(model_directory):
    flags = ["--config", model_directory / "tiercel.toml", "--context", "1024"]
    with start_server(*flags, env={"TIERCEL_CONTEXT": "768"}) as server:
        yield server


def get_contexts(server):
    return {row["id"]: row["max_model_len"] for row in server.http.get("/v1/models").json()["data"]}


def get_kv_tokens(server, name):
    return int(re.search(rf"Loaded {name}: .*KV cache of (\d+) tokens", server.log)[1])


def test_server_context_is_lowered_for_shorter_model(model_directory):
    models = [f"{name}={model_directory / name}" for name in ("8k", "32k")]
    with start_server(*models, "--context", "16384", "--threads", "1") as server:
        assert get_contexts(server) == {"8k": 8192, "32k": 16384}
        [warning] = re.findall(r"\w+ supports a context of .*? instead of \d+", server.log)
    assert warning.startswith("8k supports a context of at most 8192 tokens")


def test_tables_override_flag_which_overrides_variable_and_file(configured_server):
    server = configured_server
    assert get_contexts(server).items() >= {"plain": 1024, "tuned": 2048}.items()
    assert get_kv_tokens(server, "tuned") < get_kv_tokens(server, "plain") / 2
    assert re.search(r"Loaded tuned: bf16 .* drafts from \S+/8k", server.log)
    assert server.post_request(model="tuned", prompt=[5] * 1500).status_code == 200
    assert_error(server.post_request(model="plain", prompt=[5] * 1500), 400)


def test_deployment_has_its_own_settings(configured_server, model_directory):
    server, command = configured_server, ["deploy", f"d={model_directory}/8k", "--version", "v1"]
    server.run_cli(*command, "--context", 4096, "--kv-mib", 8, "--no-speculation")
    assert get_contexts(server)["d"] == 4096
    assert get_kv_tokens(server, "d") == get_kv_tokens(server, "plain") / 2
    [row] = [row for row in server.run_cli_json("models") if row["model"] == "d"]
    assert row["settings"] == ["context=4096", "kv_mib=8", "speculation=false"]
    assert "has other settings" in server.run_cli(*command, "--context", 64, expect_failure=True)


def test_deployment_uses_table_unless_flag_overrides_it(configured_server, model_directory):
    config = ["--config", model_directory / "tiercel.toml"]
    configured_server.run_cli(*config, "deploy", "copy=tuned", "--context", 256)
    assert get_contexts(configured_server)["copy"] == 256
    assert re.search(r"Loaded copy: bf16 .* drafts from", configured_server.log)


@pytest.mark.parametrize(
    ("context", "message_part"),
    [
        (8193, "context 8193 exceeds the model's 8192 tokens"),
        ("8k", "--context"),
        (2**64, "Expected `int` <="),
    ],
)
def test_invalid_context_fails_only_its_deployment(
    configured_server, model_directory, context, message_part
):
    command = ["deploy", f"bad={model_directory}/8k", "--context", context]
    assert message_part in configured_server.run_cli(*command, expect_failure=True)
    assert configured_server.post_request(model="plain").status_code == 200


def test_doctor_applies_table(model_directory):
    report = run_cli(os.environ, "doctor", "tuned", "--config", model_directory / "tiercel.toml")
    assert "on CPU at bf16" in report
    assert report.endswith("a context of 2048\n")


def test_standalone_gunicorn_keeps_startup_settings_after_file_breaks(model_directory):
    path = model_directory / "edited.toml"
    path.write_text("port = 0\nworkers = 2\n" + CONFIG)
    command = [BIN_DIRECTORY / "gunicorn", "-c", "python:tiercel.gunicorn_conf", "--chdir", "/"]
    env = {"TIERCEL_CONFIG": os.path.relpath(path)}
    with launch_command([*command, "tiercel.wsgi:app"], env) as server:
        server.wait_until_ready()
        wait_until(lambda: len(server.list_processes()) == 6)
        processes, node = server.list_processes(), server.get_role_process("node")
        path.write_text("not TOML")
        server.process.send_signal(signal.SIGHUP)
        node.kill()
        # Only the arbiter, the supervisor and the coordinator remain.
        wait_until(lambda: sum(process.is_running() for process in processes) == 3)
        wait_until(lambda: server.post_request(model="tuned").status_code == 200)
        assert get_contexts(server) == {"plain": 512, "tuned": 2048}
        assert_error(server.post_request(model="plain", prompt="a" * 2**20), 413)
        assert "edited.toml again; restart to apply changes" in server.log
