"""A server behind nginx."""

import ipaddress
import subprocess

import httpx
import openai
import pytest

from tests.support.server import assert_error, start_server, wait_until
from tiercel.api.http.proxies import get_client_address

NGINX_CONFIG = """
daemon off; master_process off; pid nginx.pid; events {}
http {
  access_log off;
  client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t; uwsgi_temp_path t;
  scgi_temp_path t;
  server {
    listen unix:SOCKET;
    proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;
    location /old/ { proxy_pass UPSTREAM/; proxy_http_version 1.0; }
    location / { proxy_pass UPSTREAM; proxy_http_version 1.1; }
  }
}
"""
CHAT_BODY = {"model": "m", "messages": [{"role": "user", "content": "forever"}], "temperature": 0}


def test_stream_behind_nginx_never_ends_silently(scripted_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("nginx")
    socket_path = directory / "s"
    with start_server(f"m={scripted_model}", "--trusted-proxies", "127.0.0.1") as server:
        config = NGINX_CONFIG.replace("SOCKET", str(socket_path)).replace("UPSTREAM", server.url)
        (directory / "nginx.conf").write_text(config)
        command = ["/usr/sbin/nginx", "-p", directory, "-c", "nginx.conf", "-e", "stderr"]
        nginx = subprocess.Popen(command)
        try:
            wait_until(socket_path.exists)
            transport = httpx.HTTPTransport(uds=str(socket_path))
            proxy = httpx.Client(transport=transport, base_url="http://localhost", timeout=60)
            assert_error(proxy.get("/v1/models"), 403, message_part="X-Forwarded-For")
            assert_error(server.http.get("/v1/models", headers={"Forwarded": "for=a"}), 403)
            key = proxy.headers["x-api-key"] = server.create_key()

            headers = {"x-api-key": key, "X-Forwarded-For": "192.0.2.1, 198.51.100.7"}
            response = server.http.get("/v1/models", headers=headers)
            assert server.wait_for_audit_record(response)["client"] == "198.51.100.7"

            path = "/old/v1/chat/completions"
            assert proxy.post(path, json=CHAT_BODY | {"max_tokens": 2}).status_code == 200
            response = proxy.post(path, json=CHAT_BODY | {"stream": True})
            assert_error(response, 400, message_part="proxy_http_version 1.1")

            client = openai.OpenAI(base_url="http://localhost/v1", api_key=key, http_client=proxy)
            stream = client.chat.completions.create(**CHAT_BODY, stream=True)
            next(stream)
            server.list_workers()[0].kill()
            with pytest.raises((httpx.RemoteProtocolError, openai.APIConnectionError)):
                list(stream)
        finally:
            nginx.kill()
            nginx.wait()


@pytest.mark.parametrize(
    ("peer", "forwarded_for", "expected"),
    [
        ("192.0.2.1", "198.51.100.7", "192.0.2.1"),
        ("10.0.0.1", "192.0.2.1, 198.51.100.7, 10.0.0.2", "198.51.100.7"),
        ("::ffff:10.0.0.1", "2001:db8::1%\x1b", "2001:db8::1"),
        ("10.0.0.1", "192.0.2.1, unknown", "10.0.0.1"),
        ("10.0.0.1", "", "10.0.0.1"),
        ("", "192.0.2.1", "192.0.2.1"),
    ],
)
def test_client_is_nearest_untrusted_address(peer, forwarded_for, expected):
    trusted = (ipaddress.ip_network("10.0.0.0/8"),)
    assert get_client_address(peer, forwarded_for, trusted) == expected
    assert get_client_address(peer, forwarded_for, ()) == peer
