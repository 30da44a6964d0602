from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx

from tests.support.server import assert_error, wait_until

ENDLESS_CHAT_BODY = {
    "model": "scripted",
    "messages": [{"role": "user", "content": "forever"}],
    "stream": True,
}


@contextmanager
def open_endless_stream(keyed_server, key, n=1):
    headers = {"x-api-key": key}
    with keyed_server.http.stream(
        "POST", "/v1/chat/completions", json=ENDLESS_CHAT_BODY | {"n": n}, headers=headers
    ) as response:
        assert response.status_code == 200
        yield response


def test_request_rate_limit_is_shared_across_workers(keyed_server):
    key = keyed_server.create_key("--rpm", "5")

    def send_request(_):  # Each uses a new connection.
        body, headers = {"model": "m", "prompt": "Hi", "max_tokens": 1}, {"x-api-key": key}
        return httpx.post(
            f"{keyed_server.url}/v1/completions", json=body, headers=headers, trust_env=False
        )

    with ThreadPoolExecutor(12) as pool:
        responses = sorted(
            pool.map(send_request, range(12)), key=lambda response: response.status_code
        )
    assert [response.status_code for response in responses] == [200] * 5 + [429] * 7
    assert {
        response.headers["x-ratelimit-remaining-requests"] for response in responses[:5]
    } == set("01234")
    assert_error(responses[-1], 429, code="rate_limit_exceeded")
    assert 1 <= int(responses[-1].headers["retry-after"]) <= 12
    assert responses[-1].headers["x-ratelimit-limit-requests"] == "5"
    assert keyed_server.wait_for_audit_record(responses[-1])["outcome"] == "refused"


def test_token_limit_charges_actual_usage(keyed_server):
    key = keyed_server.create_key("--tpm", "600")
    # The bias forces EOS, so this request reserves over 200 tokens and uses 2.
    assert keyed_server.post_request(key, max_tokens=200, logit_bias={"2": 100}).status_code == 200
    response = keyed_server.post_request(key, max_tokens=900, ignore_eos=True)
    assert int(response.headers["x-ratelimit-remaining-tokens"]) > 590
    rejected = keyed_server.post_request(key)
    assert_error(rejected, 429, message_part="600 tokens per minute")
    assert 25 <= int(rejected.headers["retry-after"]) <= 32


def test_concurrency_limit_is_enforced_and_released(keyed_server):
    key = keyed_server.create_key("--concurrency", "1")
    assert [keyed_server.post_request(key).status_code for _ in range(20)] == [200] * 20
    with open_endless_stream(keyed_server, key):
        assert_error(keyed_server.post_request(key), 429, message_part="concurrent requests")
    wait_until(lambda: keyed_server.post_request(key).status_code == 200)


def test_full_queue_does_not_starve_other_key(keyed_server):
    busy_key = keyed_server.create_key()
    with open_endless_stream(keyed_server, busy_key, n=32) as response:
        assert_error(keyed_server.post_request(busy_key, model="scripted"), 503, code="queue_full")
        assert keyed_server.post_request(keyed_server.key, model="scripted").status_code == 200
        [row] = keyed_server.run_cli_json("audit", "--id", response.headers["x-request-id"])
        assert row["outcome"] == "running"
    assert keyed_server.wait_for_audit_record(response)["outcome"] == "cancelled"
