"""The models that `tiercel pull` has registered: one JSON file each, in the home directory.

They are not in the database, which several machines may share, because they name local files.
"""

import logging
import os
from pathlib import Path

import msgspec

from tiercel.pulled_names import PulledSource, get_record_path, get_records_directory
from tiercel.rpc.nodes import ModelDetails
from tiercel.settings import Settings, Task

_log = logging.getLogger(__name__)


class PulledModel(PulledSource, frozen=True, kw_only=True):
    """Stored as JSON: fields may be added, but not renamed or redefined."""

    pulled_at: float = 0
    precision: str = ""
    task: Task = "chat"
    max_model_len: int = 0
    accepts_images: bool = False
    details: ModelDetails = ModelDetails()
    # The files in the Hub cache that a pull added. Any other file there may be another program's.
    downloaded_files: frozenset[str] = frozenset()
    packed_files: frozenset[str] = frozenset()


class PulledModelStore:
    def __init__(self, settings: Settings) -> None:
        self._home = settings.get_home_directory()
        self._directory = get_records_directory(self._home)

    def get_version(self) -> frozenset[tuple[str, int]]:
        """Return a value that changes when a model is saved or removed. It opens no file."""
        try:
            with os.scandir(self._directory) as entries:
                # The inode of a replaced file may be reused, and its timestamp may be coarse.
                return frozenset(
                    (entry.name, entry.inode() + entry.stat().st_mtime_ns) for entry in entries
                )
        except OSError:
            return frozenset()

    def read_models(self) -> list[PulledModel]:
        """Return the models in order of name, including those whose first pull was interrupted."""
        models = []
        for path in self._directory.glob("*.json"):
            try:
                models.append(msgspec.json.decode(path.read_bytes(), type=PulledModel))
            except FileNotFoundError:  # `tiercel rm` has just removed it.
                pass
            except (OSError, ValueError) as error:
                _log.warning("Ignoring the pulled model in %s: %s", path, error)
        return sorted(models, key=lambda model: model.name)

    def save_model(self, model: PulledModel) -> None:
        """Replace the record atomically. The caller must hold the lock of `create_lock_path`."""
        path = get_record_path(self._home, model.name)
        partial_path = path.with_suffix(".partial")
        with partial_path.open("wb") as file:
            file.write(msgspec.json.encode(model))
            file.flush()
            os.fsync(file.fileno())
        partial_path.replace(path)

    def remove_model(self, name: str) -> None:
        get_record_path(self._home, name).unlink(missing_ok=True)

    def create_lock_path(self) -> Path:
        """Create the directory, and return the path of the lock that writers must hold."""
        self._home.mkdir(0o700, parents=True, exist_ok=True)
        self._directory.mkdir(exist_ok=True)
        return self._home / "models.lock"
