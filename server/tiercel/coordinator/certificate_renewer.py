"""Issues and renews the certificates that this server's roles read from the run directory."""

import asyncio
import socket
from collections.abc import Callable

from tiercel.settings import Settings, get_run_path
from tiercel.store.database import Database


class CertificateRenewer:
    def __init__(self, settings: Settings, database: Database) -> None:
        self._validity_days = days = settings.certificate_days
        self._fqdn = ""
        self._pem_factories: dict[str, Callable[[], bytes]] = {}  # by file name
        needs_https_certificate = settings.uses_tls and not settings.tls_cert
        if not (needs_https_certificate or settings.ray_address):
            return
        from tiercel.store.certificate_authority import CertificateAuthority

        if needs_https_certificate:
            https_ca = CertificateAuthority(database, "https")
            self._pem_factories["https-ca.pem"] = lambda: https_ca.certificate_pem
            self._pem_factories["https.pem"] = lambda: https_ca.issue_identity(
                "Tiercel", days, _get_subject_alt_names(settings, self._fqdn)
            )
        if settings.ray_address:
            rpc_ca = CertificateAuthority(database, "link")
            self._pem_factories |= {
                "ca.pem": lambda: rpc_ca.certificate_pem,
                "api.pem": lambda: rpc_ca.issue_identity("api", days),
                "coordinator.pem": lambda: rpc_ca.issue_identity("coordinator", days),
            }
        self._write_certificates()

    async def run_forever(self) -> None:
        """Renew each certificate after a third of its validity period."""
        while True:
            # DNS may take seconds, so the first certificate is issued without the FQDN.
            if "https.pem" in self._pem_factories:
                fqdn = await asyncio.to_thread(socket.getfqdn)
                if fqdn != self._fqdn:
                    self._fqdn = fqdn
                    self._write_certificates()
            await asyncio.sleep(self._validity_days * 86400 / 3)
            self._write_certificates()

    def _write_certificates(self) -> None:
        for filename, create_pem in self._pem_factories.items():
            temporary_path = get_run_path(f"{filename}.partial")
            temporary_path.write_bytes(create_pem())
            temporary_path.replace(get_run_path(filename))


def _get_subject_alt_names(settings: Settings, fqdn: str) -> list[str]:
    import psutil

    addresses = [
        entry.address
        for interface in psutil.net_if_addrs().values()
        for entry in interface
        if entry.family in (socket.AF_INET, socket.AF_INET6)
    ]
    configured_names = [name.strip() for name in settings.tls_names.split(",")]
    names = [*configured_names, settings.host, "localhost", socket.gethostname(), fqdn, *addresses]
    return list(dict.fromkeys(filter(None, names)))
