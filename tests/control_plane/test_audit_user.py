"""The end user in the audit log and in `tiercel usage`."""

import csv
import io

import pytest

MESSAGES = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    ("path", "fields", "expected"),
    [
        ("completions", {"prompt": "Hi", "user": "u1", "safety_identifier": "other"}, "u1"),
        ("chat/completions", {"messages": MESSAGES, "safety_identifier": "u2"}, "u2"),
        ("responses", {"input": "Hi", "max_output_tokens": 16, "user": 3}, "3"),
        ("embeddings", {"input": "Hi", "user": "é" * 10**5}, "é" * 512),
        ("messages", {"messages": MESSAGES, "metadata": {"user_id": "u5"}}, "u5"),
        ("completions", {"prompt": "Hi", "user": {"id": 1}}, None),
    ],
    ids=["user", "safety_identifier", "integer", "long", "anthropic", "object"],
)
def test_each_api_records_its_user(keyed_server, path, fields, expected):
    body = {"model": "m", "max_tokens": 2} | fields
    headers = {"x-api-key": keyed_server.key}
    response = keyed_server.http.post(f"/v1/{path}", json=body, headers=headers)
    assert response.status_code == 200, response.text
    assert keyed_server.wait_for_audit_record(response)["user"] == expected


def test_user_stays_text_in_tables_and_csv_and_is_not_logged(keyed_server):
    server, formula = keyed_server, '=1+1,"é"\x1b[2J\n'
    key = server.run_cli("keys", "create", "@shared").strip()
    for user in (formula, formula, "bob\0"):
        response = server.post_request(key, user=user)
    assert server.wait_for_audit_record(response)["user"] == "bob\ufffd"
    table = server.run_cli("audit", "--user", formula).splitlines()
    assert [line.endswith(repr(formula)) for line in table] == [False, True, True]
    output = server.run_cli("usage", "--key", "@shared", "--by-user", "--csv")
    assert [
        (row["key"], row["user"], row["requests"], row["output_tokens"])
        for row in csv.DictReader(io.StringIO(output))
    ] == [
        ("'@shared", '\'=1+1,"é"\\u001b[2J\\u000a', "2", "4"),
        ("'@shared", "bob\ufffd", "1", "2"),
    ]
    assert "=1+1" not in server.log
