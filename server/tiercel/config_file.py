"""Reads the TOML configuration file: settings at the top level, and a table for each model."""

import codecs
import os
import tomllib
from collections.abc import Collection, Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from tiercel.errors import StartError, format_size, quote_text
from tiercel.model_spec import MODEL_SETTINGS, ModelSpec, add_adapters

_MAX_FILE_BYTES = 2**20
_PATH_KEYS = ("home", "cache", "tls_cert", "tls_key")
_ADAPTER_KEYS = ("adapter", "merge_adapter")
_SOURCE_LIST_KEYS = (*_ADAPTER_KEYS, "draft")  # Each item is SOURCE or NAME=SOURCE.
_LIST_KEYS = (*_SOURCE_LIST_KEYS, "tls_names", "cors_origins", "trusted_proxies", "image_hosts")
_SQLITE_PREFIX = "sqlite:///"
_QUOTING_HINT = 'quote a model name that has a . / : or @, as in [models."Qwen/Qwen3-0.6B"]'


class ConfigFile:
    def __init__(self, path: str, setting_types: Mapping[str, Any]) -> None:
        """`setting_types` has the annotated type of each setting."""
        # Symlinks are kept, because a Kubernetes ConfigMap links to a directory that it replaces.
        self.path = Path(os.path.expanduser(path)).absolute()  # noqa: PTH111  (never raises)
        self._server_types = {key: kind for key, kind in setting_types.items() if key != "config"}
        self._server_types |= dict.fromkeys(_LIST_KEYS, str | list[str])
        self._server_types["models"] = dict[str, Any] | list[str]
        self._model_types = {
            **{key: setting_types[key] for key in (*MODEL_SETTINGS, "precision")},
            **dict.fromkeys(_ADAPTER_KEYS, dict[str, str]),
            "source": str,
            "draft": str,
            "preload": bool,
        }

    def read_values(self) -> dict[str, Any]:
        """Return the fields of Settings that the file sets, or raise StartError."""
        try:
            values = dict(self._convert_table(self._parse_document(), self._server_types, ""))
            values["model_tables"] = self._read_models(values.pop("models", {}))
            for key in values.keys() & _LIST_KEYS:
                values[key] = self._join_list(key, values[key])
        except StartError as error:
            raise StartError(f"{self.path}: {error}") from None
        values |= {key: self._resolve_path(values[key]) for key in _PATH_KEYS if values.get(key)}
        url = values.get("database_url", "")
        if url.startswith(_SQLITE_PREFIX) and (path := url.removeprefix(_SQLITE_PREFIX)):
            values["database_url"] = _SQLITE_PREFIX + self._resolve_path(path)
        return values

    def _parse_document(self) -> dict[str, Any]:
        try:
            with self.path.open("rb") as file:
                data = file.read(_MAX_FILE_BYTES + 1)
        except OSError as error:
            raise StartError(f"cannot read the configuration file: {error.strerror}") from None
        if len(data) > _MAX_FILE_BYTES:
            raise StartError(f"the configuration file exceeds {format_size(_MAX_FILE_BYTES)}")
        # Windows editors add a byte-order mark, and PowerShell 5 redirects output as UTF-16.
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        try:
            return tomllib.loads(data.decode("utf-16" if is_utf16 else "utf-8-sig"))
        except UnicodeDecodeError as error:
            line_number = data.count(b"\n", 0, error.start) + 1
            raise StartError(f"line {line_number} is not UTF-8; save the file as UTF-8") from None
        except (ValueError, RecursionError) as error:
            hint = f"; {_QUOTING_HINT}" if "table declaration" in str(error) else ""
            raise StartError(f"the file is not valid TOML: {error}{hint}") from None

    def _convert_table(
        self, table: Mapping[str, Any], types: Mapping[str, Any], location: str
    ) -> Iterator[tuple[str, Any]]:
        """Yield each key, with - as _, and its value. `location` names the table in errors."""
        for spelling, value in table.items():
            key = spelling.replace("-", "_")
            if key not in types:
                self._reject_key(spelling, value, types, location)
            if key != spelling and key in table:
                raise StartError(f"{key} and {spelling}{location} are the same setting")
            if isinstance(value, str) and "\0" in value:
                raise StartError(f"{spelling}{location} cannot contain a NUL character")
            try:
                yield key, msgspec.convert(value, types[key], strict=False)
            except msgspec.ValidationError as error:  # The value may be a password.
                raise StartError(f"{spelling}{location} is not valid: {error}") from None

    def _reject_key(
        self, spelling: str, value: object, valid_keys: Collection[str], location: str
    ) -> NoReturn:
        key = spelling.replace("-", "_")
        if key == "api_key":
            advice = "set the variable TIERCEL_API_KEY, or run `tiercel keys create`"
        elif key in self._server_types:
            advice = "it applies to the whole server, so move it above the first table"
        elif key in self._model_types:
            advice = "it belongs in a [models.NAME] table"
        else:
            [nearest] = get_close_matches(key.lower(), valid_keys, n=1, cutoff=0)
            advice = f"did you mean {nearest}?"
            if location and isinstance(value, dict) and nearest not in _ADAPTER_KEYS:
                advice = _QUOTING_HINT  # [models.qwen2.5] is a table "5" in a table "qwen2".
        raise StartError(f"unknown key {quote_text(spelling)}{location}; {advice}")

    def _read_models(self, models: dict[str, Any] | list[str]) -> dict[str, ModelSpec]:
        if isinstance(models, list):  # MODEL or NAME=MODEL, as on the command line
            specs = list(map(ModelSpec.parse, models))
            models = {spec.name: {"source": spec.source} for spec in specs}
            if len(models) < len(specs):
                raise StartError("two items of models have the same name; use NAME=MODEL")
        return {name: self._read_model(name, table) for name, table in models.items()}

    def _read_model(self, name: str, table: object) -> ModelSpec:
        header = f"[models.{msgspec.json.encode(name).decode()}]"
        if not name.strip() or not name.isprintable():
            raise StartError(f"{header} needs a name of printable characters")
        if not isinstance(table, dict):
            raise StartError(f'{header} must be a table, such as {{ source = "MODEL" }}')
        values = dict(self._convert_table(table, self._model_types, f" in {header}"))
        spec = ModelSpec(
            name,
            self._resolve_source(values.get("source") or name),
            draft=self._resolve_source(values.get("draft", "")),
            precision=values.get("precision", ""),
            settings={key: values[key] for key in MODEL_SETTINGS if key in values},
            preload=values.get("preload", False),
        )
        adapters, merged_adapters = (
            [f"{label}={self._resolve_source(path)}" for label, path in values.get(key, {}).items()]
            for key in _ADAPTER_KEYS
        )
        try:
            add_adapters([spec], adapters, merged_adapters)
        except StartError as error:
            raise StartError(f"{header}: {error}") from None
        return spec

    def _join_list(self, key: str, value: str | list[str]) -> str:
        """Return the comma-separated form that Settings holds."""
        items = value.split(",") if isinstance(value, str) else value
        if key in _SOURCE_LIST_KEYS:
            parts = (item.strip().rpartition("=") for item in items)
            items = [name + equals + self._resolve_source(source) for name, equals, source in parts]
        for item in items:
            if "," in item:
                raise StartError(f"{quote_text(item)} in {key} cannot contain a comma")
        return ",".join(items)

    def _resolve_source(self, source: str) -> str:
        """Return a path as an absolute path, and a Hub id unchanged."""
        path = self._resolve_path(source)
        is_path = source.startswith((".", "~")) or os.path.lexists(path)
        return path if source and is_path else source

    def _resolve_path(self, path: str) -> str:
        return str(self.path.parent / os.path.expanduser(path))  # noqa: PTH111
