"""`tiercel list` and `tiercel rm`."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path

from tiercel.cli.options import add_json_flag
from tiercel.cli.output import print_rows
from tiercel.cli.setting_flags import add_setting_flags, export_settings
from tiercel.errors import StartError, format_size, quote_text
from tiercel.models import hub_cache
from tiercel.settings import Settings
from tiercel.store.pulled_models import PulledModel, PulledModelStore


def configure_list(parser: ArgumentParser) -> None:
    add_json_flag(parser)
    add_setting_flags(parser, ("config",))
    parser.set_defaults(handler=_list_models)


def _list_models(args: Namespace) -> None:
    export_settings(args)
    rows = [
        {
            "name": model.name,
            "source": model.source or model.origin,
            "complete": bool(model.source),
            "task": model.task if model.source else "(incomplete)",
            "family": model.details.family,
            "parameters": model.details.parameter_count,
            "precision": model.precision,
            "context": model.max_model_len or None,
            "bytes": model.details.size_bytes,
            "size": format_size(model.details.size_bytes) if model.source else None,
            "pulled": model.pulled_at or None,
        }
        for model in PulledModelStore(Settings.from_environment()).read_models()
    ]
    print_rows(rows, args.json, "name task precision context size pulled")


def configure_remove(parser: ArgumentParser) -> None:
    parser.add_argument("names", nargs="+", metavar="MODEL", help="A name from `tiercel list`.")
    add_setting_flags(parser, ("config", "cache"))
    parser.set_defaults(handler=_remove_models)


def _remove_models(args: Namespace) -> None:
    export_settings(args)
    settings = Settings.from_environment()
    with lock_store(settings) as store:
        models = {model.name: model for model in store.read_models()}
        for name in args.names:
            if name not in models:
                matches = get_close_matches(name, models, n=1)
                advice = f"did you mean {matches[0]}?" if matches else "see `tiercel list`"
                raise StartError(f"no pulled model is named {quote_text(name)}; {advice}")
        for name in dict.fromkeys(args.names):
            store.remove_model(name)
            freed_bytes = delete_unused_files(models[name], store, settings)
            print(f"Removed {name} and freed {format_size(freed_bytes)}.")
            _report_kept_files(models[name], store)


def _report_kept_files(model: PulledModel, store: PulledModelStore) -> None:
    from tiercel.models.source import get_hub_repository

    if not (repository := get_hub_repository(model.origin)):
        print(f"Kept {model.origin}, which Tiercel did not download.")
    elif hub_cache.list_snapshot_files(repository) and not any(
        get_hub_repository(other.origin) == repository for other in store.read_models()
    ):
        print(
            "Kept the files in the Hub cache that no pull downloaded, because other programs may "
            f"use them. `hf cache rm model/{repository}` deletes them."
        )


@contextmanager
def lock_store(settings: Settings) -> Iterator[PulledModelStore]:
    """Exclude other pulls and removals, which decide what to delete from all the records."""
    from filelock import FileLock, Timeout

    store = PulledModelStore(settings)
    try:
        lock = FileLock(store.create_lock_path())
        try:
            lock.acquire(timeout=0)
        except Timeout:
            print("Waiting for another `tiercel pull` or `tiercel rm`.", file=sys.stderr)
            lock.acquire()
        try:
            yield store
        finally:
            lock.release()
    except BrokenPipeError:  # Our stdout was closed, which `main` handles.
        raise
    except OSError as error:
        raise StartError(f"{error.strerror}: {error.filename}") from None


def delete_unused_files(model: PulledModel, store: PulledModelStore, settings: Settings) -> int:
    """Delete the files of `model` that no record in `store` uses. Return the bytes freed.

    A server that has loaded the model is not affected: it keeps its mapping of the packed weights.
    """
    from tiercel.models.cache import list_cache_entries, remove_stale_entries

    others, cache_directory = store.read_models(), settings.get_cache_directory()
    downloaded_files = model.downloaded_files.difference(
        *(other.downloaded_files for other in others)
    )
    freed_bytes = hub_cache.delete_files(set(map(Path, downloaded_files)))
    # A server may have packed the same source again, at another precision.
    unused_sources = {model.source} - {"", *(other.source for other in others)}
    for entry in list_cache_entries(cache_directory):
        path = str(entry.path.resolve())
        is_own = path in model.packed_files or entry.source in unused_sources
        if is_own and not any(path in other.packed_files for other in others):
            entry.remove_files()
            freed_bytes += entry.size
    remove_stale_entries(cache_directory)
    return freed_bytes
