"""Startup output: the banner's example request works as pasted, and Hub errors are one line."""

import json
import os
import re
import subprocess

import pytest

from tests.support.mock_http import start_mock_server
from tests.support.models import EMBEDDING_MODEL, RERANKER_MODEL
from tests.support.server import BIN_DIRECTORY, launch_command, run_cli, start_server, wait_until

# The environment of a second terminal, without the server's venv or variables.
MINIMAL_ENV = {"PATH": os.defpath}


def run_banner_commands(server):
    """Run the commands in the startup banner, and return the decoded response."""
    wait_until(lambda: "Try: " in server.log)
    messages = "\n".join(json.loads(line)["message"] for line in server.log.splitlines())
    script = "\n".join(re.findall(r"(?:If you have none|Try): (.*)", messages))
    return json.loads(subprocess.check_output(["sh", "-c", script], env=MINIMAL_ENV))


def test_example_quotes_shell_characters_in_model_name(scripted_model):
    name = 'it\'s "$(exit)" `é`'
    with start_server(f"{name}={scripted_model}") as server:
        assert run_banner_commands(server)["model"] == name
        assert f"The console is at {server.url}/" in server.log
        assert "need a key" not in server.log


@pytest.mark.parametrize(
    ("models", "field"),
    [
        ([EMBEDDING_MODEL], "data"),
        ([RERANKER_MODEL], "results"),
        ([EMBEDDING_MODEL, "distilbert/distilgpt2"], "choices"),
    ],
)
def test_example_matches_task_of_non_chat_model(models, field):
    with start_server(*models) as server:
        assert run_banner_commands(server)[field]
        assert "no chat model" in server.run_cli("chat", server.url, expect_failure=True)


def test_log_stays_json_during_model_download(tmp_path):
    env = {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_ETAG_TIMEOUT": "1500000000"}
    with start_server(RERANKER_MODEL, env=env) as server:
        assert run_banner_commands(server)["results"]
    assert any(tmp_path.rglob("model.safetensors"))


def test_example_uses_key_and_tls_off_loopback(scripted_model):
    with start_server(f"m={scripted_model}", "--host", "0.0.0.0") as server:
        assert run_banner_commands(server)["object"] == "chat.completion"


def test_example_works_with_custom_certificate_and_existing_key(scripted_model, tmp_path):
    chain, key = tmp_path / "my cert.pem", tmp_path / "key.pem"
    openssl_command = (
        "openssl req -x509 -newkey ed25519 -nodes -subj /CN=x -addext subjectAltName=DNS:*.a.test"
    )
    subprocess.run([*openssl_command.split(), "-out", chain, "-keyout", key], check=True)
    env = {"TIERCEL_HOME": str(tmp_path / "my home")}
    run_cli(os.environ | env, "keys", "create", "earlier")
    flags = ["--port", "0", "--tls-cert", chain, "--tls-key", key]
    with launch_command(
        [BIN_DIRECTORY / "tiercel", "serve", f"m={scripted_model}", *flags], env
    ) as server:
        assert run_banner_commands(server)["object"] == "chat.completion"


def test_example_works_on_unix_socket(scripted_model, tmp_path):
    command = [BIN_DIRECTORY / "gunicorn", "-c", "python:tiercel.gunicorn_conf"]
    command += ["-b", f"unix:{tmp_path}/s"]
    with launch_command(
        [*command, "tiercel.wsgi:app"], {"TIERCEL_MODELS": f"m={scripted_model}"}
    ) as server:
        assert run_banner_commands(server)["object"] == "chat.completion"


@pytest.mark.parametrize(
    ("status", "code", "message_part"),
    [
        (401, "GatedRepo", "request access at https://huggingface.co/org/model"),
        (401, "RepoNotFound", "check the spelling"),
        (404, "RevisionNotFound", "no such branch"),
    ],
)
def test_hub_rejection_prints_one_error_line(tmp_path, status, code, message_part):
    with start_mock_server(lambda *_: (status, {"X-Error-Code": code}, b"")) as hub:
        env = os.environ | {"HF_ENDPOINT": hub, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        [line] = run_cli(
            env, "serve", "org/model@v2", "--port", "0", expect_failure=True
        ).splitlines()
    assert message_part in line
