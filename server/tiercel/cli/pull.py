"""`tiercel pull`."""

import sys
import time
from argparse import ArgumentParser, Namespace
from pathlib import Path

from msgspec.structs import replace

from tiercel.cli.download_progress import show_download_progress
from tiercel.cli.pulled_models import delete_unused_files, lock_store
from tiercel.cli.setting_flags import add_setting_flags, export_settings
from tiercel.errors import StartError, format_size, quote_text
from tiercel.model_spec import ModelSpec
from tiercel.models import hub_cache, source
from tiercel.models.devices import Device
from tiercel.models.files import list_weight_files
from tiercel.models.load_context import LoadContext
from tiercel.models.memory_plan import DeviceMemory
from tiercel.node.loaded_model import LoadedModel
from tiercel.rpc.nodes import WeightsSpec
from tiercel.settings import Settings
from tiercel.store.pulled_models import PulledModel, PulledModelStore

_MAX_NAME_LENGTH = 256
# The model runs no step here, so it need not fit: a server may put it on a GPU.
_UNLIMITED_MEMORY = DeviceMemory(2**50)


def configure_pull(parser: ArgumentParser) -> None:
    parser.add_argument(
        "models",
        nargs="+",
        metavar="MODEL",
        help="A Hub id, REPOSITORY:QUANTIZATION, a directory or a GGUF file, or NAME=MODEL.",
    )
    parser.add_argument(
        "--force", action="store_true", help="Replace another model that has the same name."
    )
    add_setting_flags(parser, ("config", "precision", "threads", "cache"))
    parser.set_defaults(handler=_pull_models)


def _pull_models(args: Namespace) -> None:
    export_settings(args)
    settings = Settings.from_environment()
    specs = [_parse_model(text, settings) for text in args.models]
    sources: dict[str, str] = {}  # by model name
    for spec in specs:
        if sources.setdefault(spec.name, spec.source) != spec.source:
            raise StartError(
                f"{sources[spec.name]} and {spec.source} have the same name, "
                f"{quote_text(spec.name)}; use NAME=MODEL"
            )
    for spec in specs:
        with lock_store(settings) as store:
            if not args.force:
                _check_name_is_available(spec, store)
            model = _Pull(spec, settings, store).run()
        size = format_size(model.details.size_bytes)
        print(f"Pulled {model.name} ({size}). `tiercel serve --on-demand` serves it.")


def _check_name_is_available(spec: ModelSpec, store: PulledModelStore) -> None:
    for record in store.read_models():
        if record.name == spec.name and record.source and record.origin != spec.source:
            raise StartError(
                f"{quote_text(spec.name)} is already the name of {record.origin}; pass --force "
                f"to replace it with {spec.source}, or use another NAME in NAME=MODEL"
            )


def _parse_model(text: str, settings: Settings) -> ModelSpec:
    spec = ModelSpec.parse(text)
    if (path := Path(spec.source).expanduser()).exists() and spec.name == spec.source:
        spec.name = path.absolute().name.removesuffix(".gguf")  # A client names no path.
    spec, _ = settings.resolve_model_origin(spec, keeps_hub_id=True)
    if (path := Path(spec.source).expanduser()).exists():
        spec.source = str(path.absolute())
    if not (0 < len(spec.name) <= _MAX_NAME_LENGTH and spec.name.isprintable()):
        raise StartError(
            f"{quote_text(spec.name)} is not valid as a model name; pull NAME=MODEL, "
            f"with a NAME of up to {_MAX_NAME_LENGTH} printable characters"
        )
    return spec


class _Pull:
    """Downloads, packs and registers one model. An earlier pull of it is served until the end."""

    def __init__(self, spec: ModelSpec, settings: Settings, store: PulledModelStore) -> None:
        self._spec, self._settings, self._store = spec, settings, store
        self._records = store.read_models()
        self._record = next(
            (record for record in self._records if record.name == spec.name),
            PulledModel(name=spec.name, origin=spec.source),
        )

    def run(self) -> PulledModel:
        spec, settings = self._spec, self._settings
        repository = source.get_hub_repository(spec.source)
        try:
            pinned_source = self._download_model() if repository else spec.source
            directory = source.resolve_model_directory(pinned_source)
        except StartError as error:
            raise StartError(f"cannot pull {spec.source}: {error}") from None
        print(f"Packing {spec.name}", file=sys.stderr)
        weights = WeightsSpec.from_model_spec(
            replace(spec, source=pinned_source), settings.precision
        )
        model = LoadedModel(weights, Device(replace(settings, device="cpu")), _UNLIMITED_MEMORY)

        # Take a share in the files of other pulls, so that the last model to use one deletes it.
        previous, weight_paths = self._record, set(map(str, list_weight_files(directory)))
        used_files = frozenset(
            path
            for record in [*self._records, previous]
            for path in record.downloaded_files
            if path in weight_paths
            or (Path(path).is_relative_to(directory) and not path.endswith(".gguf"))
        )
        record = PulledModel(
            name=spec.name,
            origin=spec.source,
            source=pinned_source,
            requested_precision=settings.precision,
            pulled_at=time.time(),
            precision=model.precision,
            task=model.task,
            max_model_len=model.max_input_length,
            accepts_images=model.vision is not None,
            details=model.details,
            downloaded_files=used_files,
            packed_files=frozenset(str(file.path.resolve()) for file in model.weights_files),
        )
        self._store.save_model(record)
        delete_unused_files(previous, self._store, settings)
        return record

    def _download_model(self) -> str:
        """Return the source with its commit. If the Hub fails, use a complete cached copy."""
        origin, download_error = self._spec.source, None
        try:
            source.download_latest_revision(
                origin, self._download_weights, self._add_downloaded_files
            )
        except StartError as error:
            download_error = error
        try:
            with LoadContext(allows_downloads=False).activate():
                directory = source.resolve_model_directory(origin)
        except StartError as error:
            raise download_error or error from None
        if download_error:
            print(f"Using the cached files of {origin}: {download_error}", file=sys.stderr)
        return source.pin_revision(origin, list_weight_files(directory)[0])

    def _download_weights(self, repository: str, revision: str | None, names: list[str]) -> None:
        for file in hub_cache.list_missing_files(repository, revision, names):
            with show_download_progress(file.name, file.size) as report_progress:
                hub_cache.download_file(file, report_progress, self._add_downloaded_files)

    def _add_downloaded_files(self, paths: set[Path]) -> None:
        if paths:
            files = self._record.downloaded_files | frozenset(map(str, paths))
            self._record = replace(self._record, downloaded_files=files)
            self._store.save_model(self._record)
