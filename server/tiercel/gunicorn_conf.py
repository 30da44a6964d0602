"""gunicorn's configuration: `gunicorn -c python:tiercel.gunicorn_conf tiercel.wsgi:app`.

SIGHUP runs this module again, so persistent state is stored on the arbiter.
"""

import fcntl
import logging
import os
import select
import signal
import sys
from contextlib import suppress
from typing import Any

import msgspec

from tiercel.api import library_patches
from tiercel.api.server_certificate import check_custom_certificate
from tiercel.errors import StartError
from tiercel.process import logs, supervisor
from tiercel.process.garbage_collection import enable_gc_after_imports
from tiercel.process.startup_banner import ListenerInfo
from tiercel.settings import Settings, get_variable_name

_log = logging.getLogger("tiercel.gunicorn_conf")


def _read_settings() -> Settings:
    try:
        settings = Settings.from_environment()
        settings.parse_model_specs()
        check_custom_certificate(settings)
    except StartError as error:
        sys.exit(f"tiercel: {error}")
    if settings.config:  # A relative path would not survive gunicorn's --chdir.
        os.environ[get_variable_name("config")] = settings.config
    return settings


_settings = _read_settings()
bind = f"[{_settings.host}]" if ":" in _settings.host else _settings.host
bind += f":{_settings.listening_port}"
workers = _settings.workers
worker_class = "tiercel.api.worker.Worker"
worker_connections = 10_000
# Exceeds clients' idle timeouts, so that reusing a connection does not race with closing it.
keepalive = 65
# The worker uses the last 2 s to send an error to requests that are still running.
graceful_timeout = _settings.drain_seconds + 2
control_socket_disable = True
loglevel = "warning"


def on_starting(arbiter: Any) -> None:
    library_patches.patch_arbiter(arbiter)
    logs.configure_logging()
    for handler in arbiter.log.error_log.handlers:
        handler.setFormatter(logs.LogFormatter())
    # `tiercel serve` has already started the supervisor. Otherwise, read the settings again,
    # because gunicorn has applied its --env since it ran this module.
    arbiter.supervisor = getattr(arbiter.app, "supervisor", None) or supervisor.start_supervisor(
        _read_settings(), new_interpreter=True
    )
    descriptor = arbiter.supervisor.channel.fileno()
    # When the supervisor exits, the kernel sends SIGTERM to the arbiter.
    fcntl.fcntl(descriptor, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGTERM)
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_ASYNC)
    if _has_supervisor_exited(arbiter):  # It has already printed the reason.
        sys.exit(1)


def when_ready(arbiter: Any) -> None:
    """Send the listening addresses to the supervisor, which prints them once the models load."""
    # `tiercel serve` disables it during startup. This hook runs once, before the first fork.
    enable_gc_after_imports()
    certificate = _settings.tls_cert if _settings.uses_tls else arbiter.cfg.certfile or ""
    uses_tls = _settings.uses_tls or bool(certificate)
    listener_info = ListenerInfo(list(map(str, arbiter.LISTENERS)), uses_tls, certificate)
    with suppress(OSError):  # The supervisor has exited, so SIGTERM is pending.
        arbiter.supervisor.channel.sendall(msgspec.json.encode(listener_info))


def on_reload(arbiter: Any) -> None:
    if _settings.config:
        _log.info("SIGHUP does not read %s again; restart to apply changes", _settings.config)


def post_fork(arbiter: Any, worker: Any) -> None:
    arbiter.supervisor.channel.close()
    library_patches.preserve_early_sigterm(arbiter, worker)


def on_exit(arbiter: Any) -> None:
    supervisor_exited = _has_supervisor_exited(arbiter)
    arbiter.supervisor.stop()
    if supervisor_exited:
        sys.exit(1)


def _has_supervisor_exited(arbiter: Any) -> bool:
    return bool(select.select([arbiter.supervisor.channel], [], [], 0)[0])
