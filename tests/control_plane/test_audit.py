import csv
import io
import json
import socket

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.models import SMALL_MODEL
from tests.support.server import assert_error, start_server, wait_until


def test_audit_record_and_log_line_describe_request(keyed_server):
    key = keyed_server.run_cli("keys", "create", "audited").strip()
    response = keyed_server.post_request(key, routing_key="b", prompt="A private thought")
    reply, record = response.json(), keyed_server.wait_for_audit_record(response)
    expected = {
        "key": "audited",
        "model": "m-b",
        "version": "startup",
        "adapter": "b",
        "node": socket.gethostname(),
        "prompt_tokens": reply["usage"]["prompt_tokens"],
        "output_tokens": 2,
        "outcome": "ok",
    }
    assert record.items() >= (expected | {"fingerprint": reply["system_fingerprint"]}).items()
    [line] = [
        entry
        for entry in map(json.loads, keyed_server.log.splitlines())
        if record["request_id"] in entry.values()
    ]
    assert line.items() >= expected.items()
    assert "private" not in json.dumps(record) + keyed_server.log

    keyed_server.post_request(key, model="=cmd()\x1b[2J")
    keyed_server.wait_for_audit_record(keyed_server.post_request(key, temperature=9))
    records = keyed_server.run_cli_json("audit", "--key", "audited")
    assert [(record["outcome"], record["status"]) for record in records] == [
        ("ok", 200),
        ("refused", 404),
        ("refused", 400),
    ]
    assert keyed_server.run_cli_json("audit", "--key", "audited", "--limit", "1") == records[-1:]
    exported = list(
        csv.DictReader(io.StringIO(keyed_server.run_cli("audit", "--key", "audited", "--csv")))
    )
    assert exported[1]["requested"].startswith("'=")
    assert record["request_id"] in keyed_server.run_cli("audit")
    [usage] = keyed_server.run_cli_json("usage", "--key", "audited")
    assert (usage["requests"], usage["refused"], usage["output_tokens"]) == (3, 2, 2)
    # Use another client address: other tests may have exhausted the record limit of 127.0.0.1.
    with httpx.Client(transport=httpx.HTTPTransport(local_address="127.0.0.2")) as client:
        rejected = client.post(f"{keyed_server.url}/v1/completions", headers={"x-api-key": "wrong"})
    assert keyed_server.wait_for_audit_record(rejected)["status"] == 401


def read_metric_samples(keyed_server, key):
    text = keyed_server.http.get("/metrics", headers={"x-api-key": key}).text
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def test_metrics_count_requests_and_tokens(keyed_server):
    key = keyed_server.create_key("--metrics")
    assert_error(keyed_server.http.get("/metrics", headers={"x-api-key": keyed_server.key}), 403)
    assert_error(keyed_server.post_request(key), 403)

    def read_totals():
        samples = read_metric_samples(keyed_server, key)
        sums = {
            sample.name: sample.value for sample in samples if sample.labels == {"model": "m-c"}
        }
        return sums | {
            "401": sum(sample.value for sample in samples if sample.labels.get("status") == "401")
        }

    before = read_totals()
    for _ in range(6):
        keyed_server.post_request(
            keyed_server.key, model="m-c", prompt=[7] * 10, max_tokens=4, ignore_eos=True
        )
        keyed_server.http.get("/a path", headers={"Connection": "close"})
    increases = {
        name.removeprefix("tiercel_"): total - before.get(name, 0)
        for name, total in read_totals().items()
    }
    expected = {
        "401": 6,
        "prompt_tokens_total": 60,
        "output_tokens_total": 24,
        "prefix_hits_total": 5,
        "prefix_tokens_saved_total": 45,
        "time_to_first_token_seconds_count": 6,
        "inter_token_latency_seconds_count": 18,
    }
    assert increases.items() >= expected.items()
    names = {
        sample.name.removeprefix("tiercel_") for sample in read_metric_samples(keyed_server, key)
    }
    assert names >= {"running", "waiting", "kv_used_ratio", "preemptions_total"}


def test_audit_content_is_stored_and_can_be_pruned(scripted_model):
    with start_server(f"m={scripted_model}", "--audit-content") as server:
        messages = [{"role": "user", "content": "think"}]
        record = server.wait_for_audit_record(
            server.post_request(
                path="/v1/responses",
                input=messages,
                prompt=None,
                max_output_tokens=9,
                temperature=0,
            )
        )
        assert record["prompt"]["source"]["turns"] == messages
        assert record["reply"] == [
            {"index": 0, "reasoning": "Let me ponder.", "text": "It is four!!"}
        ]
        assert "Deleted 0" in server.run_cli("audit", "prune", "--before", "1h")
        assert "Deleted 1" in server.run_cli("audit", "prune", "--before", "0s")
        assert server.run_cli_json("audit") == []


@pytest.mark.parametrize("killed_roles", ["coordinator", "all"])
def test_audit_record_survives_sigkill(tmp_path, killed_roles):
    body = {"model": "m", "prompt": "Hi", "max_tokens": 300, "ignore_eos": True, "stream": True}
    env = {"TIERCEL_HOME": str(tmp_path)}
    with (
        start_server(f"m={SMALL_MODEL}", env=env) as server,
        server.http.stream("POST", "/v1/completions", json=body) as response,
    ):
        for process in (
            server.list_processes()
            if killed_roles == "all"
            else [server.get_role_process(killed_roles)]
        ):
            process.kill()
        if killed_roles == "coordinator":
            # The stream continues, and the next coordinator records its end.
            assert response.read().endswith(b"[DONE]\n\n")
            wait_until(lambda: server.wait_for_audit_record(response)["output_tokens"] == 300)
            return
    with start_server(env=env) as server:
        record = server.wait_for_audit_record(response)
        assert (record["outcome"], record["model"]) == ("lost", "m")
