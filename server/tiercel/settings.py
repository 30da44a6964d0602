"""Server settings.

Each is a flag of `tiercel serve`, the variable TIERCEL_<NAME> and a key of the configuration file,
in that order of precedence.
"""

import ipaddress
import os
import re
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from tiercel.errors import StartError, quote_text
from tiercel.model_spec import ModelSpec, add_adapters, add_drafts
from tiercel.pulled_names import PulledSource, find_pulled_source

MIB = 2**20

STARTUP_VERSION = "startup"  # the version of a model given to `tiercel serve`
ON_DEMAND_VERSION = "on-demand"
DEFAULT_POOL = "default"
RoutingPolicy = Literal["prefix", "least-loaded", "kv", "round-robin"]
Precision = Literal["auto", "q8", "q4", "bf16"]
Task = Literal["chat", "completion", "embedding", "rerank"]  # a model's primary use
API_KEY_VARIABLE = "TIERCEL_API_KEY"  # A client sends it, and a server requires it.
# The supervisor's private directory of sockets and certificates. Every role inherits the variable.
RUN_DIRECTORY_VARIABLE = "TIERCEL_RUN_DIRECTORY"
SNAPSHOT_FILE = "settings.msgpack"  # in the run directory: the settings at startup
ImageHost = tuple[str, int | None]  # A port of None is the default port of the URL's scheme.
Network = ipaddress.IPv4Network | ipaddress.IPv6Network
_MAX_INTEGER = 2**31 - 1  # Settings are sent in MessagePack and passed to the engine.
# Read by clients, the supervisor and the build, or set by Kubernetes for a Service named tiercel.
_OTHER_VARIABLES = re.compile(r"TIERCEL_(API_KEY|URL|RUN_DIRECTORY|CUDA|SERVICE_\w+|PORT_\d+_\w+)")
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400, "y": 365 * 86400}
_HOST_PATTERN = re.compile(r"(?P<host>[a-z0-9_.-]+|\[[0-9a-f:]+\])(:(?P<port>\d{1,5}))?")
_ORIGIN_PATTERN = re.compile(rf"(?P<scheme>[a-z][a-z0-9+.-]*)://{_HOST_PATTERN.pattern}/?")


def get_served_name(model: str, adapter: str) -> str:
    return f"{model}-{adapter}" if adapter else model


def parse_duration(text: str) -> float | None:
    """Return the seconds of a duration such as 30d, or None if `text` is not one."""
    match = re.fullmatch(r"(\d{1,6}(?:\.\d+)?)([smhdwy])", text.strip().lower())
    return float(match[1]) * _UNIT_SECONDS[match[2]] if match else None


@lru_cache(maxsize=64)  # Called several times per request.
def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host.lower().rstrip(".").rpartition(".")[2] == "localhost"


class InvalidSettingError(StartError):
    def __init__(self, field: str, reason: str) -> None:
        super().__init__(f"{get_flag_name(field)} ({get_variable_name(field)}) {reason}")
        self.field, self.reason = field, reason


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    models: str = ""  # MODEL[,MODEL]
    model_tables: dict[str, ModelSpec] = {}  # from the configuration file; it has no variable
    config: Annotated[str, Meta(description="TOML file with settings and models.")] = ""
    host: Annotated[str, Meta(description="Address to listen on.")] = "127.0.0.1"
    port: Annotated[
        Annotated[int, Meta(ge=0, le=65535)] | None,
        Meta(description="Port to listen on. Default: 8000, or 8443 with TLS."),
    ] = None
    tls: Annotated[
        bool | None,
        Meta(description="Serve HTTPS. Default: on unless --host is a loopback address."),
    ] = None
    tls_cert: Annotated[str, Meta(description="PEM file with a custom certificate chain.")] = ""
    tls_key: Annotated[
        str, Meta(description="PEM file with the private key, if it is not in --tls-cert.")
    ] = ""
    tls_names: Annotated[
        str,
        Meta(description="Extra host names, separated by commas, for the generated certificate."),
    ] = ""
    certificate_days: Annotated[
        float, Meta(gt=0, le=397, description="Validity period of generated certificates.")
    ] = 90
    cors_origins: Annotated[
        str, Meta(description="Web origins, separated by commas, whose pages may call the API.")
    ] = ""
    trusted_proxies: Annotated[
        str, Meta(description="Addresses or networks whose X-Forwarded-For header is trusted.")
    ] = ""
    adapter: Annotated[
        str, Meta(description="NAME=PATH: a LoRA adapter to serve alongside its base model.")
    ] = ""
    merge_adapter: Annotated[
        str, Meta(description="NAME=PATH: a LoRA adapter to merge into its base model.")
    ] = ""
    on_demand: Annotated[
        bool, Meta(description="Serve every pulled model, and load each on its first request.")
    ] = False
    idle_timeout: Annotated[
        float | str,
        Meta(description="Idle time, such as 90s, before an on-demand model unloads; 0 is never."),
    ] = "5m"
    pool: Annotated[str, Meta(description="Pool of the models on this command line.")] = (
        DEFAULT_POOL
    )
    routing: Annotated[
        RoutingPolicy, Meta(description="Policy that selects a replica for each request.")
    ] = "prefix"
    ray_address: Annotated[
        str, Meta(description="Address of the Ray cluster that runs deployed models.")
    ] = ""
    audit_content: Annotated[
        bool, Meta(description="Store prompts and replies in the audit log.")
    ] = False
    audit_days: Annotated[
        float, Meta(ge=0, le=36500, description="Retention of audit records; 0 keeps them forever.")
    ] = 0
    workers: Annotated[int, Meta(ge=1, le=256, description="HTTP worker processes.")] = 1
    device: Annotated[
        Literal["auto", "cpu", "cuda"], Meta(description="Device that runs the models.")
    ] = "auto"
    precision: Annotated[Precision, Meta(description="Weight format.")] = "auto"
    threads: Annotated[
        int, Meta(ge=0, le=4096, description="Engine threads; 0 starts one per usable core.")
    ] = 0
    isa: Annotated[
        str, Meta(description="CPU instruction set. Default: the fastest supported one.")
    ] = ""
    context: Annotated[
        int,
        Meta(
            ge=0,
            le=_MAX_INTEGER,
            description="Maximum tokens per sequence; 0 uses the most that fit.",
        ),
    ] = 0
    kv_mib: Annotated[
        int,
        Meta(
            ge=0,
            le=_MAX_INTEGER,
            description="KV cache of each model, in MiB; 0 sizes it from free memory.",
        ),
    ] = 0
    gpu_kv_bits: Annotated[
        Literal[8, 16], Meta(description="Bits per value in a GPU's KV cache.")
    ] = 16
    state_mib: Annotated[
        int,
        Meta(
            ge=0,
            le=_MAX_INTEGER,
            description="Recurrent state of each hybrid model, in MiB; 0 is automatic.",
        ),
    ] = 0
    step_tokens: Annotated[
        int, Meta(ge=0, le=65536, description="Maximum batched tokens per step; 0 is automatic.")
    ] = 0
    max_running: Annotated[
        int,
        Meta(ge=0, le=65536, description="Maximum running sequences per model; 0 is automatic."),
    ] = 0
    speculation: Annotated[bool, Meta(description="Use speculative decoding.")] = True
    draft: Annotated[
        str, Meta(description="A smaller model that drafts tokens, or NAME=DRAFT for model NAME.")
    ] = ""
    mtp: Annotated[
        bool, Meta(description="Draft with a model's multi-token prediction head, if it has one.")
    ] = True
    draft_tokens: Annotated[
        int,
        Meta(
            ge=0,
            le=7,
            description="Tokens per step from a draft model or MTP head; 0 is automatic.",
        ),
    ] = 0
    max_queue: Annotated[
        int,
        Meta(
            ge=0,
            le=_MAX_INTEGER,
            description="Maximum queued sequences per model; more get HTTP 503.",
        ),
    ] = 2048
    max_body_mib: Annotated[
        int, Meta(ge=1, le=128, description="Maximum request body in MiB; more gets HTTP 413.")
    ] = 32
    max_file_mib: Annotated[
        int, Meta(ge=1, le=512, description="Maximum size of an uploaded file in MiB.")
    ] = 64
    max_batch_mib: Annotated[
        int, Meta(ge=1, le=4096, description="Maximum size of a batch's input file in MiB.")
    ] = 200
    file_quota_mib: Annotated[
        int,
        Meta(
            ge=0,
            le=_MAX_INTEGER,
            description="Quota per key for files and their extracted text, in MiB.",
        ),
    ] = 2048
    vision: Annotated[
        bool, Meta(description="Load a model's vision encoder, so that it accepts images.")
    ] = True
    image_hosts: Annotated[
        str, Meta(description="Hosts, separated by commas, from which image URLs are fetched.")
    ] = ""
    image_cache_mib: Annotated[
        int,
        Meta(
            ge=0,
            le=_MAX_INTEGER,
            description="Cache of encoded images for each vision model, in MiB.",
        ),
    ] = 512
    store_responses: Annotated[
        bool, Meta(description="Store Responses API results unless a request sets store: false.")
    ] = True
    response_hours: Annotated[
        float, Meta(gt=0, le=10**6, description="Retention of stored responses.")
    ] = 24
    response_quota_mib: Annotated[
        int,
        Meta(
            ge=1,
            le=_MAX_INTEGER,
            description="Quota per key for stored responses; the oldest are evicted.",
        ),
    ] = 256
    keepalive_seconds: Annotated[
        float,
        Meta(gt=0, le=3600, description="Idle time before a stream gets a keep-alive comment."),
    ] = 10
    stall_seconds: Annotated[
        float, Meta(gt=0, description="Duration of an engine step at which /livez fails.")
    ] = 120
    drain_seconds: Annotated[
        int,
        Meta(ge=0, le=_MAX_INTEGER, description="Grace period for running requests at shutdown."),
    ] = 30
    cache: Annotated[str, Meta(description="Directory for packed weights.")] = ""
    home: Annotated[str, Meta(description="Directory for keys, the audit log and other state.")] = (
        ""
    )
    database_url: str = ""  # It has no flag, because `ps` would show its password to every user.

    @classmethod
    def from_environment(cls) -> Self:
        """Read the variables, which include the flags, and the file that TIERCEL_CONFIG names."""
        fields = {get_variable_name(field): field for field in SETTING_FIELDS}
        _reject_unknown_variables(list(fields))
        values: dict[str, Any] = {
            field: value
            for variable, field in fields.items()
            if (value := os.environ.get(variable, "").strip())
        }
        if "config" not in values:
            return cls.from_values(values)
        if RUN_DIRECTORY_VARIABLE in os.environ:
            # The file may have been edited since startup, but a process that restarts, such as a
            # worker after SIGHUP, must agree with the others.
            return msgspec.msgpack.decode(get_run_path(SNAPSHOT_FILE).read_bytes(), type=cls)

        from tiercel.config_file import ConfigFile

        types = {f.name: f.type for f in msgspec.structs.fields(cls) if f.name in SETTING_FIELDS}
        file = ConfigFile(values.pop("config"), types)
        try:
            return cls.from_values(file.read_values() | values | {"config": str(file.path)})
        except InvalidSettingError as error:
            if error.field in values:
                raise
            raise StartError(f"{file.path}: {error.field} {error.reason}") from None

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> Self:
        """Convert and validate `values`, which may be text. Raise StartError if one is invalid."""
        try:
            settings = msgspec.convert(values, cls, strict=False)
        except msgspec.ValidationError as error:
            reason, _, field = str(error).removesuffix("`").partition(" - at `$.")
            raise InvalidSettingError(
                field, f"cannot be {quote_text(values[field])}: {reason}"
            ) from None
        settings.parse_cors_origins()
        settings.parse_image_hosts()
        settings.parse_idle_timeout()
        if settings.on_demand and settings.ray_address:
            raise StartError(
                "--on-demand loads models on this machine, and cannot be used with --ray-address; "
                "use `tiercel deploy` on a cluster"
            )
        parse_trusted_proxies(settings.trusted_proxies)
        return settings

    @property
    def uses_tls(self) -> bool:
        return bool(self.tls_cert or not is_loopback(self.host)) if self.tls is None else self.tls

    @property
    def listening_port(self) -> int:
        return (8443 if self.uses_tls else 8000) if self.port is None else self.port

    def should_use_mtp(self, draft: str | None) -> bool:
        """`draft` is the model's draft model, if it has one, which replaces its MTP head."""
        return self.speculation and self.mtp and not draft

    def parse_cors_origins(self) -> frozenset[str]:
        return frozenset(map(_normalize_origin, _split_list(self.cors_origins)))

    def parse_idle_timeout(self) -> float:
        """Return `idle_timeout` in seconds. A number without a unit is in seconds."""
        text = str(self.idle_timeout)
        if (seconds := parse_duration(text if text[-1:].isalpha() else f"{text}s")) is None:
            raise InvalidSettingError(
                "idle_timeout",
                f"cannot be {quote_text(text)}: "
                "use a duration such as 90s, 5m or 2h, or 0 to keep idle models loaded",
            )
        return seconds

    def parse_image_hosts(self) -> frozenset[ImageHost]:
        return frozenset(map(_parse_image_host, _split_list(self.image_hosts)))

    def apply_device_defaults(self, gpu: bool, encoder: bool = False) -> Self:
        """Return a copy in which `step_tokens` and `max_running`, if 0, suit the device."""
        # A step of 32 tokens for each thread gives every thread several tasks of a narrow matrix.
        cpu_tokens = min(max(256, 32 * self.threads), 1024) * (2 if encoder else 1)
        return replace(
            self,
            step_tokens=self.step_tokens or (2048 if gpu else cpu_tokens),
            max_running=self.max_running or (256 if gpu else 128),
        )

    def apply_overrides(self, overrides: Mapping[str, int | bool]) -> Self:
        """Return a copy with one model's own settings."""
        return replace(self, **overrides)

    def get_model_spec(self, name: str) -> ModelSpec:
        """Return the model `name`, with its table if the configuration file has one."""
        return ModelSpec(name, name).apply_table(self.model_tables)

    def parse_model_spec(self, text: str) -> ModelSpec:
        """Parse one MODEL or NAME=MODEL, and add its draft model and its table."""
        spec = ModelSpec.parse(text)
        add_drafts([spec], _split_list(self.draft))
        return self.resolve_model_spec(spec)

    def resolve_model_spec(self, spec: ModelSpec) -> ModelSpec:
        """Return a copy with its table applied, and with sources instead of pulled names."""
        spec, pulled = self.resolve_model_origin(spec)
        if pulled:
            spec = replace(spec, source=pulled.source)
            if not spec.precision and self.precision == "auto" != pulled.requested_precision:
                spec.precision = pulled.requested_precision
        return spec

    def resolve_model_origin(
        self, spec: ModelSpec, *, keeps_hub_id: bool = False
    ) -> tuple[ModelSpec, PulledSource | None]:
        """Apply the table and the pulled names, but pin no commit. Also return the pull, if any.

        With `keeps_hub_id`, a source with a slash is never the name of a pulled model.
        """
        spec, home = spec.apply_table(self.model_tables), self.get_home_directory()
        is_kept = keeps_hub_id and "/" in spec.source
        if pulled := None if is_kept else find_pulled_source(home, spec.source):
            spec = replace(spec, source=pulled.origin).apply_table(self.model_tables)
        if spec.draft and (draft := find_pulled_source(home, spec.draft)):
            spec = replace(spec, draft=draft.source)
        return spec, pulled

    def parse_model_specs(self) -> list[ModelSpec]:
        """Return the startup models: those on the command line, or else those in the file."""
        specs = list(map(ModelSpec.parse, _split_list(self.models))) or [
            ModelSpec(name, name)
            for name, table in self.model_tables.items()
            if table.preload or not self.on_demand
        ]
        add_adapters(specs, _split_list(self.adapter), _split_list(self.merge_adapter))
        add_drafts(specs, _split_list(self.draft))
        specs = list(map(self.resolve_model_spec, specs))
        names = [
            get_served_name(spec.name, adapter)
            for spec in specs
            for adapter in ["", *spec.adapters]
        ]
        for name in names:
            if names.count(name) > 1:
                raise StartError(f"two models are named {quote_text(name)}; use NAME=MODEL")
        return specs

    def get_home_directory(self) -> Path:
        from platformdirs import user_data_path

        return Path(self.home).expanduser() if self.home else user_data_path("tiercel")

    def get_cache_directory(self) -> Path:
        from platformdirs import user_cache_path

        return Path(self.cache).expanduser() if self.cache else user_cache_path("tiercel")


# The fields that have a variable.
SETTING_FIELDS = tuple(field for field in Settings.__struct_fields__ if field != "model_tables")


def read_server_key() -> str:
    """Return TIERCEL_API_KEY. It is not in Settings, whose fields are flags and go to Ray nodes."""
    key = os.environ.get(API_KEY_VARIABLE, "").strip()
    if not re.fullmatch(r"[!-~]*", key):
        raise StartError(f"{API_KEY_VARIABLE} must be printable ASCII without spaces")
    return key


@lru_cache(maxsize=1)  # Called for every request.
def parse_trusted_proxies(text: str) -> tuple[Network, ...]:
    try:
        return tuple(map(ipaddress.ip_network, _split_list(text)))
    except ValueError as error:
        raise InvalidSettingError("trusted_proxies", f"is not valid: {error}") from None


def _reject_unknown_variables(known: list[str]) -> None:
    for name in os.environ:
        if name.startswith("TIERCEL_") and not (name in known or _OTHER_VARIABLES.fullmatch(name)):
            from difflib import get_close_matches

            candidates = [*known, API_KEY_VARIABLE, "TIERCEL_URL"]
            [nearest] = get_close_matches(name.upper(), candidates, n=1, cutoff=0)
            raise StartError(f"{quote_text(name)} is not a setting; did you mean {nearest}?")


def get_variable_name(field: str) -> str:
    return f"TIERCEL_{field.upper()}"


def get_flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")


def get_run_path(name: str) -> Path:
    if RUN_DIRECTORY_VARIABLE not in os.environ:
        raise StartError("start gunicorn with `-c python:tiercel.gunicorn_conf`")
    return Path(os.environ[RUN_DIRECTORY_VARIABLE], name)


def get_socket_path(role: str) -> str:
    return str(get_run_path(f"{role}.sock"))


def _normalize_origin(text: str) -> str:
    """Return the origin `text` as a browser serializes it in the Origin header."""
    match = _ORIGIN_PATTERN.fullmatch(text.lower())
    if not match or int(match["port"] or 0) > 65535:
        raise InvalidSettingError(
            "cors_origins",
            f"cannot contain {quote_text(text)}: "
            "list each origin as SCHEME://HOST[:PORT], with no path or wildcard",
        )
    scheme, host, port = match.group("scheme", "host", "port")
    is_default_port = not port or (scheme, int(port)) in (("http", 80), ("https", 443))
    return f"{scheme}://{host}" + ("" if is_default_port else f":{int(port)}")


def _parse_image_host(text: str) -> ImageHost:
    match = _HOST_PATTERN.fullmatch(text.lower())
    if not match or int(match["port"] or 0) > 65535:
        raise InvalidSettingError(
            "image_hosts",
            f"cannot contain {quote_text(text)}: "
            "list each host as HOST[:PORT], with no scheme, path or wildcard",
        )
    return match["host"].strip("[]"), int(match["port"]) if match["port"] else None


def _split_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]
