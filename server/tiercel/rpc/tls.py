"""Mutual TLS between machines. A certificate's common name is the role of its process."""

import ssl
from pathlib import Path
from typing import Any

from tiercel.settings import get_run_path

NODE_HOSTNAME = "node.tiercel.internal"  # Only node certificates include this name.


def create_tls_context(
    identity_path: Path, ca_path: Path, *, server_side: bool, ssl_module: Any = ssl
) -> Any:
    """Return an SSLContext that requires a peer certificate signed by the CA at `ca_path`.

    `identity_path` holds a certificate and its private key. `ssl_module` is `ssl` or `gevent.ssl`.
    """
    context = ssl_module.SSLContext(
        ssl.PROTOCOL_TLS_SERVER if server_side else ssl.PROTOCOL_TLS_CLIENT
    )
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(ca_path)
    context.load_cert_chain(identity_path)
    return context


def create_client_context(role: str, ssl_module: Any = ssl) -> Any:
    """Return an SSLContext with which `role` ("api" or "coordinator") connects to nodes."""
    identity_path, ca_path = get_run_path(f"{role}.pem"), get_run_path("ca.pem")
    return create_tls_context(identity_path, ca_path, server_side=False, ssl_module=ssl_module)


def get_peer_role(certificate: dict[str, Any]) -> str:
    return str(dict(field for fields in certificate["subject"] for field in fields)["commonName"])


def parse_tcp_address(address: str) -> tuple[str, int] | None:
    """Return the host and port of `address`, or None if it is a Unix socket path."""
    host, _, port = address.rpartition(":")
    return None if address.startswith("/") else (host, int(port))
