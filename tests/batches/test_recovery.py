"""Each line of a batch is answered exactly once, whichever processes die."""

import signal
from contextlib import closing, suppress

import psutil
import pytest

from tests.support.batches import (
    assert_answered_once,
    create_batch,
    make_lines,
    wait_for_progress,
)
from tests.support.postgresql import start_postgresql
from tests.support.pulled_models import create_environment
from tests.support.server import run_cli, start_server, wait_until
from tiercel.settings import Settings
from tiercel.store.database import Database
from tiercel.store.schema import keys

LINE_COUNT = 400
# The limit paces the batch, so that it outlasts the faults on any machine.
KEY_FLAGS = ("--tpm", "6000")


@pytest.fixture(params=["sqlite", "postgresql"])
def env(request, tmp_path):
    if request.param == "sqlite":
        yield {"TIERCEL_HOME": str(tmp_path)}
        return
    with start_postgresql() as postgresql:
        yield {"TIERCEL_HOME": str(tmp_path), "TIERCEL_DATABASE_URL": postgresql.create_database()}


def create_client(server, token):
    return server.client.with_options(api_key=token, max_retries=10)


def remove_limits(env):
    settings = Settings(home=env["TIERCEL_HOME"], database_url=env.get("TIERCEL_DATABASE_URL", ""))
    with closing(Database(settings)) as database, database.begin_config_change() as connection:
        connection.execute(keys.update().values(requests_per_minute=None, tokens_per_minute=None))


def wait_for_more_results(client, batch):
    completed_count = client.batches.retrieve(batch.id).request_counts.completed
    wait_for_progress(client, batch, completed_count + 1)


def kill_processes(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def test_batch_survives_the_loss_of_each_process_and_of_its_server(tiny_model, env):
    arguments = (f"m={tiny_model}", "--threads", "1")
    with start_server(*arguments, "--workers", "2", env=env) as first:
        token = first.run_cli("keys", "create", "paced", *KEY_FLAGS).strip()
        client = create_client(first, token)
        batch = create_batch(client, make_lines(LINE_COUNT, max_tokens=20, ignore_eos=True))
        for list_victims in (
            lambda: first.find_role_processes("node"),
            lambda: first.find_role_processes("coordinator"),
            first.list_workers,
        ):
            wait_for_more_results(client, batch)
            kill_processes(wait_until(list_victims))
        wait_for_more_results(client, batch)
        with start_server(*arguments, env=env) as second:
            kill_processes(first.list_processes())
            wait_for_more_results(create_client(second, token), batch)
            kill_processes(second.list_processes())
    with start_server(*arguments, env=env) as third:
        wait_for_more_results(create_client(third, token), batch)
        third.process.send_signal(signal.SIGTERM)
        assert third.process.wait(20) == 0
    remove_limits(env)
    with start_server(*arguments, env=env) as fourth:
        assert_answered_once(create_client(fourth, token), batch, LINE_COUNT)


def test_restored_batch_waits_for_a_server_with_its_model(tiny_model, tmp_path):
    backup, env = tmp_path / "backup.db", {"TIERCEL_HOME": str(tmp_path / "restored")}
    with start_server(f"m={tiny_model}", "--threads", "1") as server:
        token = server.run_cli("keys", "create", "paced", "--rpm", "20").strip()
        batch = create_batch(create_client(server, token), make_lines(100))
        wait_until(lambda: server.run_cli_json("audit", "--model", "m"))
        server.run_cli("backup", backup)
    run_cli(server.env | env, "restore", backup)
    remove_limits(env)
    with start_server(f"other={tiny_model}", "--threads", "1", env=env) as server:
        client = create_client(server, token)
        assert_answered_once(client, create_batch(client, make_lines(1, model="other")), 1)
        waiting = client.batches.retrieve(batch.id)
        assert (waiting.status, waiting.request_counts.failed) == ("in_progress", 0)
    with start_server(f"m={tiny_model}", "--threads", "1", env=env) as server:
        assert_answered_once(create_client(server, token), batch, 100)


def test_lines_wait_for_an_on_demand_model(tiny_model, tmp_path):
    env = create_environment(tmp_path)
    run_cli(env, "pull", f"m={tiny_model}")
    with start_server("--on-demand", "--threads", "1", env=env) as server:
        assert server.client.models.retrieve("m").state == "unloaded"
        assert_answered_once(server.client, create_batch(server.client, make_lines(20)), 20)
