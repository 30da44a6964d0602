"""The HTTPS certificate: from --tls-cert, or issued by the deployment's certificate authority."""

import logging
import ssl
from pathlib import Path
from typing import Any

from tiercel.errors import StartError
from tiercel.settings import Settings, get_run_path

_log = logging.getLogger(__name__)


def check_custom_certificate(settings: Settings) -> None:
    try:
        if settings.tls_cert:
            _create_context(ssl, _get_custom_certificate_files(settings))
    except OSError as error:
        raise StartError(
            f"--tls-cert and --tls-key must be a PEM certificate and its unencrypted key: {error}"
        ) from None


class ServerCertificate:
    """Reloads the certificate when its files change, so a renewal needs no restart."""

    def __init__(self, settings: Settings, ssl_module: Any) -> None:
        """`ssl_module` is `gevent.ssl`."""
        self._files = _get_custom_certificate_files(settings) or [get_run_path("https.pem")]
        self._ssl_module, self._modification_times = ssl_module, [0]
        self._context: Any = None

    def get_context(self) -> Any:
        """Return the SSL context, or None until the coordinator has issued the certificate."""
        try:
            modification_times = [file.stat().st_mtime_ns for file in self._files]
            if modification_times != self._modification_times:
                self._modification_times = modification_times
                self._context = _create_context(self._ssl_module, self._files)
        except OSError as error:
            if self._context:
                _log.warning(
                    "Cannot load the new TLS certificate; keeping the current one: %s", error
                )
        return self._context


def _get_custom_certificate_files(settings: Settings) -> list[Path]:
    return [Path(name).expanduser() for name in (settings.tls_cert, settings.tls_key) if name]


def _create_context(ssl_module: Any, files: list[Path]) -> Any:
    context = ssl_module.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    # Without a password, OpenSSL would prompt on the terminal for an encrypted key.
    context.load_cert_chain(*files, password="")
    return context
