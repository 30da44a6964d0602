"""Faults that a server must recover from, or exit on."""

import asyncio
import os
import shutil
import socket
import threading
from pathlib import Path

import pytest
from cryptography import x509

from tests.support.server import start_server, wait_until
from tiercel.coordinator.certificate_renewer import CertificateRenewer
from tiercel.errors import StartError
from tiercel.models.devices import Device
from tiercel.node.service import NodeService
from tiercel.settings import RUN_DIRECTORY_VARIABLE, Settings
from tiercel.store.database import Database


def test_damaged_weights_are_repacked_and_lost_sockets_end_server(tiny_model, tmp_path):
    with start_server(f"m={tiny_model}", "--cache", tmp_path) as server:
        expected = server.post_request(temperature=0).json()["choices"]
        node = server.get_role_process("node")
        [packed] = tmp_path.glob("*.packed")
        with packed.open("r+b") as file:
            file.write(b"\xff" * (packed.stat().st_size // 2))
        wait_until(lambda: not node.is_running())
        wait_until(lambda: server.post_request(temperature=0).json().get("choices") == expected, 60)
        assert "were modified while in use" in server.log

        sockets = server.get_role_process("coordinator").net_connections("unix")
        [path] = {connection.laddr for connection in sockets} - {""}
        shutil.rmtree(Path(path).parent)
        assert server.process.wait(60) == 1
        assert f"{Path(path).parent} was deleted" in server.log


def test_node_that_cannot_report_exits_with_cause(monkeypatch, caplog):
    async def start_node():
        await NodeService("node", Settings(device="cpu")).wait_until_reporting()

    monkeypatch.setattr(Device, "describe_health", lambda _: os.missing_attribute)
    with pytest.raises(StartError, match=r"cannot report.*missing_attribute"):
        asyncio.run(start_node())
    assert len(caplog.records) == 1


def test_certificate_does_not_wait_for_dns(monkeypatch, tmp_path):
    dns_answered = threading.Event()

    def get_full_name():
        assert dns_answered.is_set()
        return "host.example"

    def read_names():
        leaf = x509.load_pem_x509_certificate((tmp_path / "https.pem").read_bytes())
        names = leaf.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        return names.get_values_for_type(x509.DNSName)

    async def renew_certificate():
        task = asyncio.create_task(renewer.run_forever())
        await asyncio.to_thread(wait_until, lambda: "host.example" in read_names())
        task.cancel()

    monkeypatch.setenv(RUN_DIRECTORY_VARIABLE, str(tmp_path))
    monkeypatch.setattr(socket, "getfqdn", get_full_name)
    settings = Settings(tls=True, home=str(tmp_path))
    database = Database(settings)
    renewer = CertificateRenewer(settings, database)
    assert "localhost" in read_names()
    dns_answered.set()
    asyncio.run(renew_certificate())
    database.close()
