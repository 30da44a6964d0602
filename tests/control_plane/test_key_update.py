"""`tiercel keys update` on a running server."""

from tests.support.server import assert_error


def test_new_limit_applies_to_next_request_and_can_be_removed(keyed_server):
    server, key = keyed_server, keyed_server.create_key()
    assert server.post_request(key).status_code == 200
    server.run_cli("keys", "update", key, "--rpm", 1)
    assert [server.post_request(key).status_code for _ in range(2)] == [200, 429]
    server.run_cli("keys", "update", key, "--no-rpm")
    response = server.post_request(key)
    assert response.status_code == 200
    assert "x-ratelimit-limit-requests" not in response.headers


def test_new_concurrency_limit_does_not_count_request_twice(keyed_server):
    key = keyed_server.create_key()
    assert keyed_server.post_request(key).status_code == 200
    keyed_server.run_cli("keys", "update", key, "--concurrency", 1)
    assert keyed_server.post_request(key).status_code == 200


def test_lower_limit_blocks_for_at_most_one_minute(keyed_server):
    key = keyed_server.create_key("--rpm", 10)
    assert {keyed_server.post_request(key).status_code for _ in range(10)} == {200}
    keyed_server.run_cli("keys", "update", key, "--rpm", 1)
    response = keyed_server.post_request(key)
    assert_error(response, 429)
    assert int(response.headers["retry-after"]) <= 60


def test_scope_changes_and_other_fields_are_kept(keyed_server):
    server, key = keyed_server, keyed_server.create_key("--model", "m", "--tpm", 10**6)
    [row] = server.run_cli_json("keys", "update", key, "--model", "whole-a", "--expires", "1h")
    assert (row["models"], row["tpm"]) == (["whole-a"], 10**6)
    assert_error(server.post_request(key), 403)
    assert server.post_request(key, model="whole-a").status_code == 200
    [row] = server.run_cli_json("keys", "update", row["name"], "--all-models", "--no-expiry")
    assert (row["models"], row["expires"], row["tpm"]) == ([], None, 10**6)
    assert server.post_request(key).status_code == 200
