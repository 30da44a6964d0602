"""The commands that act on the database or the cache, without a server."""

import json
import os
import subprocess

import pytest

from tests.support.server import BIN_DIRECTORY, run_cli
from tiercel import __version__


@pytest.fixture
def env(tmp_path):
    return os.environ | {"TIERCEL_HOME": str(tmp_path), "TIERCEL_CACHE": str(tmp_path)}


@pytest.mark.parametrize("filter_flag", [("--key", "app"), ("--key", ""), ("--outcome", "refused")])
def test_audit_prune_rejects_filters(env, filter_flag):
    assert "nothing was deleted" in run_cli(
        env, "audit", *filter_flag, "prune", "--before", "0s", expect_failure=True
    )


def test_only_existing_alias_can_be_removed(env):
    run_cli(env, "deploy", "m=org/model")
    assert "add VERSION" in run_cli(env, "alias", "m", "canary", expect_failure=True)
    run_cli(env, "alias", "m", "canary", "1")
    run_cli(env, "alias", "m", "canary")
    assert json.loads(run_cli(env, "models", "--json"))["aliases"] == ["default"]


def test_cache_defaults_to_list(env):
    assert run_cli(env, "cache", "--json") == run_cli(env, "cache", "list", "--json")


def test_closed_stdout_exits_without_traceback(env):
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    with os.fdopen(write_fd, "w") as stdout:
        command = [BIN_DIRECTORY / "tiercel", "ca"]
        result = subprocess.run(command, env=env, stdout=stdout, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (1, b"")


def test_version_flag_prints_version(env):
    assert run_cli(env, "--version") == f"tiercel {__version__}\n"


def test_usage_csv_without_requests_has_header(env):
    header = "key,prefix,model,requests,refused,prompt_tokens,cached_tokens,output_tokens\n"
    assert run_cli(env, "usage", "--by-model", "--csv") == header


@pytest.mark.parametrize(
    ("flags", "message_part"),
    [
        ((), "nothing to change"),
        (("--rpm", 1, "--no-rpm"), "not allowed with"),
        (("--pool", ""), "--pool cannot be empty"),
        (("--expires", "2020-01-01"), "in the past"),
        (("--rpm", 1), "no such key"),
    ],
)
def test_invalid_key_update_is_rejected(env, flags, message_part):
    assert message_part in run_cli(env, "keys", "update", "app", *flags, expect_failure=True)
