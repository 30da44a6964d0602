import socket
import ssl
import subprocess

import httpx
import openai
import pytest

from tests.support.server import assert_error, start_server, wait_until


def get_served_certificate(server):
    with (
        socket.create_connection(("127.0.0.1", server.port)) as tcp_socket,
        server.ssl_context.wrap_socket(tcp_socket, server_hostname="localhost") as tls_socket,
    ):
        return tls_socket.getpeercert()


def test_sdk_trusts_built_in_ca_and_certificate_renews(scripted_model, tmp_path, monkeypatch):
    flags = ["--host", "0.0.0.0", "--tls-names", "llm.example", "--certificate-days", "0.0001"]
    with start_server(f"m={scripted_model}", *flags) as server:
        assert server.url.startswith("https")
        assert_error(server.post_request(), 401)
        with pytest.raises(httpx.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
            httpx.get(f"{server.url}/healthz", trust_env=False)
        first_certificate = get_served_certificate(server)
        assert ("DNS", "llm.example") in first_certificate["subjectAltName"]

        (tmp_path / "ca.pem").write_text(server.run_cli("ca"))
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=server.create_key())
        assert client.responses.create(model="m", input="greet").output_text.startswith("Hello")
        for realtime in (client.realtime, client.beta.realtime):
            with realtime.connect(model="m") as connection:
                connection.session.update(session={"instructions": "x" * 200_000})
                assert connection.recv().type == "session.created"
                assert len(connection.recv().session.instructions) == 200_000

        # Every poll verifies the certificate, so this also fails if an expired one is served.
        wait_until(
            lambda: (
                get_served_certificate(server)["serialNumber"] != first_certificate["serialNumber"]
            )
        )


def test_configured_certificate_is_reloaded(tiny_model, tmp_path):
    def issue_certificate():
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=a"
        command += (
            " -addext subjectAltName=IP:127.0.0.1 -addext keyUsage=digitalSignature,keyCertSign"
        )
        command += " -keyout key.pem -out cert.pem"
        subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
        return (tmp_path / "cert.pem").read_text()

    flags = ["--tls-cert", tmp_path / "cert.pem", "--tls-key", tmp_path / "key.pem"]
    with start_server(f"m={tiny_model}", *flags, env={"TEST_CA": issue_certificate()}) as server:
        assert server.post_request().status_code == 200
        assert issue_certificate() == ssl.get_server_certificate(("127.0.0.1", server.port))
