"""The Dockerfile's variables and health check, against a server outside a container."""

import re
import subprocess
from pathlib import Path

import pytest

from tests.support.server import assert_error, start_server

DOCKERFILE = (Path(__file__).parents[2] / "Dockerfile").read_text().replace("\\\n", "")


@pytest.mark.parametrize(("variables", "scheme"), [({}, "https"), ({"TIERCEL_TLS": "0"}, "http")])
def test_health_check_follows_server_with_image_variables(tmp_path, variables, scheme):
    runtime_stage = DOCKERFILE.partition(" AS runtime")[2].partition("\nFROM ")[0]
    image_variables = re.findall(r"\b(TIERCEL_\w+)=(\S+)", runtime_stage)
    env = {name: value.replace("/var", str(tmp_path)) for name, value in image_variables}
    health_command = re.search(r"^HEALTHCHECK .*? CMD (.*)", runtime_stage, re.MULTILINE)[1]

    def check_health():
        health_env = server.env | {"TIERCEL_PORT": str(server.port)}
        return subprocess.run(["sh", "-c", health_command], env=health_env).returncode

    with start_server(env=env | variables) as server:
        assert server.url.startswith(f"{scheme}:")
        assert check_health() == 0
        assert_error(server.http.get("/v1/models"), 401)
    assert check_health() == 1
