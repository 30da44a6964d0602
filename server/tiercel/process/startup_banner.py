"""The lines that a server logs at startup: its addresses and an example request.

gunicorn supplies the addresses and the coordinator the models. The supervisor logs the banner.
"""

import json
import shlex
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

from tiercel.settings import API_KEY_VARIABLE, Settings, Task, get_run_path, is_loopback

_SERVING_INFO_FILE = "serving.json"
_WILDCARD_TO_LOOPBACK = {"//0.0.0.0:": "//127.0.0.1:", "//[::]:": "//[::1]:"}
_EXAMPLE_PROMPT = "Why is the sky blue?"
_EXAMPLE_REQUESTS: dict[Task, tuple[str, dict[str, object]]] = {  # in order of preference
    "chat": (
        "chat/completions",
        {"messages": [{"role": "user", "content": _EXAMPLE_PROMPT}], "max_tokens": 64},
    ),
    "completion": ("completions", {"prompt": "The sky is blue because"}),
    "embedding": ("embeddings", {"input": _EXAMPLE_PROMPT}),
    "rerank": (
        "rerank",
        {"query": _EXAMPLE_PROMPT, "documents": ["Air scatters light.", "Cats purr."]},
    ),
}


class ListenerInfo(msgspec.Struct):
    addresses: list[str]  # as gunicorn prints them: http://HOST:PORT or unix:PATH
    tls: bool
    custom_certificate_path: str  # empty if the deployment's CA issues the certificate


class ServingInfo(msgspec.Struct):
    models: dict[str, Task] = {}
    has_keys: bool = False

    def publish(self) -> None:
        with suppress(OSError):  # A full disk must not prevent startup.
            get_run_path(_SERVING_INFO_FILE).write_bytes(msgspec.json.encode(self))


def format_banner(listener_json: bytes) -> list[str]:
    """Return the banner's lines. `listener_json` is an encoded ListenerInfo."""
    listener = msgspec.json.decode(listener_json, type=ListenerInfo)
    scheme = "https:" if listener.tls else "http:"
    urls = [address.replace("http:", scheme, 1) for address in listener.addresses]
    ready_line = "Ready at " + ", ".join(f"{url}/v1" for url in urls)
    try:
        serving = msgspec.json.decode(
            get_run_path(_SERVING_INFO_FILE).read_bytes(), type=ServingInfo
        )
    except (OSError, msgspec.DecodeError):
        return [ready_line]
    if not serving.models:
        command = "pull" if Settings.from_environment().on_demand else "deploy"
        return [f"{ready_line}; `tiercel {command} MODEL` adds a model"]
    return [ready_line, *_format_usage_hints(urls[0], scheme, listener, serving)]


def _format_usage_hints(
    url: str, scheme: str, listener: ListenerInfo, serving: ServingInfo
) -> list[str]:
    lines, curl, needs_key = [], ["curl"], serving.has_keys
    if url.startswith("unix:"):
        curl += ["--unix-socket", shlex.quote(url.removeprefix("unix:"))]
        url = f"{scheme}//localhost"
    else:
        needs_key = needs_key or not is_loopback(urlsplit(url).hostname or "")
        for wildcard, loopback in _WILDCARD_TO_LOOPBACK.items():
            url = url.replace(wildcard, loopback)

    if listener.custom_certificate_path:
        file = Path(listener.custom_certificate_path).expanduser().absolute()
        curl += ["--cacert", shlex.quote(str(file))]
        if name := _read_dns_name(file):  # DNS may not resolve it to this listener.
            url_parts = urlsplit(url)
            curl += ["--connect-to", shlex.quote(f"::{url_parts.netloc}")]
            url = f"https://{name}:{url_parts.port or 443}"
    elif listener.tls:
        curl = [_format_command("ca"), "|", *curl, "--cacert", "/dev/stdin"]
    if "--unix-socket" not in curl:
        lines.append(f"The console is at {url}/")
    if needs_key:
        create_key_command = f"export {API_KEY_VARIABLE}=$({_format_command('keys create me')})"
        lines.append(f"Requests need a key. If you have none: {create_key_command}")
        curl += ["-H", f'"Authorization: Bearer ${API_KEY_VARIABLE}"']

    model, task = min(
        serving.models.items(), key=lambda entry: list(_EXAMPLE_REQUESTS).index(entry[1])
    )
    path, fields = _EXAMPLE_REQUESTS[task]
    body = json.dumps({"model": model} | fields)
    curl_arguments = [f"{url}/v1/{path}", "-H", "Content-Type: application/json", "-d", body]
    return [*lines, f"Try: {' '.join(curl)} {shlex.join(curl_arguments)}"]


def _format_command(arguments: str) -> str:
    """Return a `tiercel` command that uses this server's home and needs no PATH or variables."""
    program, settings = Path(sys.executable).with_name("tiercel"), Settings.from_environment()
    command = [str(program) if program.exists() else "tiercel"]
    for flag, path in (("--home", settings.home), ("--config", settings.config)):
        command += [flag, str(Path(path).expanduser().absolute())] if path else []
    return f"{shlex.join(command)} {arguments}"


def _read_dns_name(certificate: Path) -> str | None:
    from cryptography import x509

    with suppress(Exception):  # Parsing raises many types. OpenSSL has already accepted the file.
        leaf = x509.load_pem_x509_certificates(certificate.read_bytes())[0]
        names = leaf.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        for name in names.get_values_for_type(x509.DNSName):
            return name.replace("*", "any")
    return None
