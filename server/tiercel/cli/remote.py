"""Flags, credentials and error handling for the commands that call a server over HTTP."""

import os
import re
import ssl
from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException
from urllib.parse import urlsplit

from tiercel.client.transport import Credentials, ServerError, list_models
from tiercel.errors import StartError, quote_text
from tiercel.settings import API_KEY_VARIABLE

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # except tab and newline


def add_connection_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--model", help="Model name. Default: the server's first chat model.")
    parser.add_argument(
        "--key",
        default=os.environ.get(API_KEY_VARIABLE, ""),
        help=f"API key. Default: {API_KEY_VARIABLE}, which `ps` does not show.",
    )
    parser.add_argument(
        "--ca", default="", metavar="FILE", help="CA certificate to trust, from `tiercel ca`."
    )


def escape_control_characters(text: str) -> str:
    """Escape the characters of a server's `text` that a terminal would interpret."""
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text.replace("\r", ""))


def build_credentials(url: str, api_key: str, ca_path: str) -> Credentials:
    """Validate the arguments and load the trusted CAs, without sending a request."""
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not re.fullmatch(r"[!-~]+", url) or re.search("[@?#]", url):
        raise StartError("URL must have the form http://HOST:PORT or https://HOST:PORT/v1")
    if not re.fullmatch(r"[!-~]*", api_key := api_key.strip()):
        raise StartError("the API key must be printable ASCII without spaces")
    if parts.scheme != "https":
        return Credentials(api_key)
    try:  # Load the CAs once here, or the time to load them would count in each request's latency.
        return Credentials(api_key, ssl.create_default_context(cafile=ca_path or None))
    except OSError as error:
        message = f"--ca {quote_text(ca_path)} is not a PEM certificate: {error.strerror}"
        raise StartError(message) from None


def find_default_model(url: str, credentials: Credentials) -> str:
    for model in list_models(url, credentials):
        if model.get("task", "chat") == "chat":  # Other servers do not report `task`.
            return str(model["id"])
    raise StartError(f"{url} lists no chat model")


@contextmanager
def translate_errors(url: str) -> Iterator[None]:
    """Convert a failed request to `url` into a StartError that suggests a fix."""
    try:
        yield
    except ServerError as error:
        hint = f" Pass --key, or set {API_KEY_VARIABLE}." if error.status == 401 else ""
        raise StartError(" ".join(escape_control_characters(f"{error}{hint}").split())) from None
    except ssl.SSLCertVerificationError as error:
        raise StartError(
            f"{url} is not trusted: {error.verify_message}; "
            "pass --ca with the output of `tiercel ca` on the server"
        ) from None
    except BrokenPipeError:  # Our stdout was closed, which `main` handles.
        raise
    except (HTTPException, ConnectionResetError, ssl.SSLError) as error:
        raise StartError(
            f"the connection to {url} failed ({type(error).__name__}); "
            "check the server's log, and whether it uses http or https"
        ) from None
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise StartError(f"cannot reach {url}: {reason}; is a server running there?") from None
