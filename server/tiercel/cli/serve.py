"""`tiercel serve`: gunicorn with Tiercel's configuration, and a flag for each setting."""

import gc
import os
import socket
import sys
from argparse import ArgumentParser, Namespace
from typing import Any

from tiercel.cli.setting_flags import add_setting_flags, export_settings
from tiercel.errors import StartError
from tiercel.settings import Settings, get_variable_name


def configure_serve(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] [MODEL ...]"
    parser.add_argument(
        get_variable_name("models"),
        nargs="*",
        metavar="MODEL",
        help="A Hub id, a directory or a GGUF file, or NAME=MODEL.",
    )
    add_setting_flags(parser)
    parser.set_defaults(handler=_run_server)


def _run_server(args: Namespace) -> None:
    gc.disable()  # Until gunicorn is ready: imports allocate many objects but little garbage.
    export_settings(args)
    settings = Settings.from_environment()

    from tiercel.api.server_certificate import check_custom_certificate
    from tiercel.process.supervisor import start_supervisor

    settings.parse_model_specs()
    check_custom_certificate(settings)
    listener_fd = _create_listener(settings).detach()
    # The roles load in parallel with gunicorn.
    supervisor = start_supervisor(settings, new_interpreter=False)

    from gunicorn.app.wsgiapp import WSGIApplication

    sys.argv[1:] = ["-c", "python:tiercel.gunicorn_conf", "-b", f"fd://{listener_fd}"]
    sys.argv.append("tiercel.wsgi:app")
    application: Any = WSGIApplication()
    application.supervisor = supervisor
    application.run()


def _create_listener(settings: Settings) -> socket.socket:
    """Bind before loading a model. gunicorn would retry a busy port for five seconds."""
    host, port = settings.host, settings.listening_port
    try:
        candidates = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(candidates)  # Prefer IPv4.
        return socket.create_server(address, family=family)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise StartError(
            f"cannot listen on {host}:{port}: {reason}; choose another --host or --port"
        ) from None
