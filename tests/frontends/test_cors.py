"""Cross-origin requests, tested in a browser because the browser enforces most of CORS."""

import pytest

from tests.support.server import assert_error
from tiercel.errors import StartError
from tiercel.settings import Settings

FETCH_SCRIPT = """async ([url, key, model]) => {
  const body = JSON.stringify({model, messages: [{role: "user", content: "greet"}], stream: true});
  const headers = {Authorization: `Bearer ${key}`, "Content-Type": "application/json", "X-Sdk": 1};
  try {
    const response = await fetch(`${url}/v1/chat/completions`, {method: "POST", headers, body});
    return [response.status, response.headers.has("x-request-id"), await response.text()];
  } catch {
    return "blocked";
  }
}"""
WEBSOCKET_SCRIPT = """([url, key]) => new Promise((resolve) => {
  const protocols = ["realtime", `openai-insecure-api-key.${key}`];
  const socket = new WebSocket(`${url.replace("http", "ws")}/v1/realtime?model=m`, protocols);
  socket.onmessage = (event) => resolve(JSON.parse(event.data).type);
  socket.onerror = () => resolve("blocked");
})"""


@pytest.mark.parametrize("server_fixture", ["keyless_server", "keyed_server"])
def test_only_allowed_origin_can_call_api(request, page, origins, server_fixture):
    server = request.getfixturevalue(server_fixture)
    url_and_key = [server.url, getattr(server, "key", "none")]
    page.goto(origins[0])
    status, has_id, stream = page.evaluate(FETCH_SCRIPT, [*url_and_key, "m"])
    assert (status, has_id, stream.endswith("[DONE]\n\n")) == (200, True, True)
    assert page.evaluate(FETCH_SCRIPT, [*url_and_key, "absent"])[:2] == [404, True]
    assert page.evaluate(WEBSOCKET_SCRIPT, url_and_key) == "session.created"

    page.goto(origins[1])
    assert (
        page.evaluate(FETCH_SCRIPT, [*url_and_key, "m"])
        == page.evaluate(WEBSOCKET_SCRIPT, url_and_key)
        == "blocked"
    )

    page.goto(f"{server.url}/healthz")
    assert page.evaluate(WEBSOCKET_SCRIPT, url_and_key) == "session.created"


def test_allowed_origin_still_requires_key_and_loopback_host(
    page, origins, keyed_server, keyless_server
):
    page.goto(origins[0])
    assert page.evaluate(FETCH_SCRIPT, [keyed_server.url, "wrong", "m"])[0] == 401
    response = keyless_server.http.get(
        "/v1/models", headers={"Origin": origins[0], "Host": "a.example"}
    )
    assert_error(response, 403, message_part="loopback")
    assert response.headers["vary"] == "Origin"
    response = keyless_server.http.get("/v1/models", headers={"Origin": origins[1]})
    assert_error(response, 403, message_part="--cors-origins")


def test_cors_is_disabled_by_default(server):
    headers = {"Origin": "http://localhost:3000", "Access-Control-Request-Method": "POST"}
    response = server.http.options("/v1/chat/completions", headers=headers)
    assert_error(response, 403)
    assert not [name for name in response.headers if name.startswith("access-control")]


def test_origins_are_normalized_to_browser_form():
    cors_origins = "HTTPS://App.Example:443/, http://[::1]:3000,tauri://localhost"
    expected = {"https://app.example", "http://[::1]:3000", "tauri://localhost"}
    assert Settings(cors_origins=cors_origins).parse_cors_origins() == expected


@pytest.mark.parametrize(
    "text", ["*", "null", "a.example", "https://*.example", "http://a/app", "http://a:99999"]
)
def test_invalid_origin_is_rejected(monkeypatch, text):
    monkeypatch.setenv("TIERCEL_CORS_ORIGINS", f"https://fine.example,{text}")
    with pytest.raises(StartError, match=r"--cors-origins.*SCHEME://HOST"):
        Settings.from_environment()
