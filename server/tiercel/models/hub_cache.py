"""Adds weight files to the Hub client's cache, and deletes files from it.

Other programs share this cache. A repository's directory has each file's content in `blobs/ETAG`,
and a symlink to it in `snapshots/COMMIT/NAME`.
"""

import hashlib
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from tiercel.errors import StartError, format_size

_PARTIAL_SUFFIX = ".tiercel.incomplete"  # `hf cache prune` also removes files named *.incomplete.

# Receives the paths that this process adds to the cache, and that `delete_files` can delete.
FileRecorder = Callable[[set[Path]], None]


def get_repository_directory(repository: str) -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE).expanduser().resolve() / f"models--{repository.replace('/', '--')}"


def list_snapshot_files(repository: str) -> set[Path]:
    paths = get_repository_directory(repository).glob("snapshots/*/**/*")
    return {path for path in paths if path.is_file()}


@contextmanager
def record_new_files(
    repository: str, revision: str | None, patterns: list[str], record_files: FileRecorder
) -> Iterator[None]:
    """Record the files of `revision` that match `patterns` and appear during the context.

    The Hub client does not report what it downloads. Other programs may add files at the same
    time, so `patterns` must match only what the caller requests.
    """
    existing_files = list_snapshot_files(repository)
    try:
        yield
    finally:
        directory = get_repository_directory(repository)
        reference = directory / "refs" / (revision or "main")
        commit = reference.read_text() if reference.is_file() else reference.name
        snapshot = directory / "snapshots" / commit
        record_files(
            {
                path
                for path in list_snapshot_files(repository) - existing_files
                if path.is_relative_to(snapshot)
                and any(fnmatchcase(str(path.relative_to(snapshot)), item) for item in patterns)
            }
        )


@dataclass(frozen=True)
class RemoteFile:
    repository: str
    commit: str
    name: str
    size: int
    blob_path: Path
    snapshot_path: Path

    @property
    def partial_path(self) -> Path:
        return self.blob_path.with_name(self.blob_path.name + _PARTIAL_SUFFIX)


def list_missing_files(repository: str, revision: str | None, names: list[str]) -> list[RemoteFile]:
    """Return the files among `names` whose content is not cached."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    directory, files = get_repository_directory(repository), []
    for name in names:
        metadata = get_hf_file_metadata(hf_hub_url(repository, name, revision=revision))
        etag, commit = metadata.etag or "", metadata.commit_hash or ""
        # Both become file names.
        if not (metadata.size and all(re.fullmatch(r"[\w-]+", part) for part in (etag, commit))):
            raise StartError(f"the Hub sent no valid size, ETag and commit for {name}")
        blob_path, snapshot_path = (
            directory / "blobs" / etag,
            directory / "snapshots" / commit / name,
        )
        if not (blob_path.exists() or snapshot_path.exists()):
            files.append(
                RemoteFile(repository, commit, name, metadata.size, blob_path, snapshot_path)
            )
    return files


def download_file(
    file: RemoteFile, report_progress: Callable[[int], None], record_files: FileRecorder
) -> None:
    """Cache `file`, continuing after the bytes of any earlier attempt.

    `report_progress` receives the number of bytes on disk. `record_files` receives each path before
    it is created, so that a kill loses none, unless another program has cached the file.
    """
    from filelock import FileLock
    from huggingface_hub import constants, hf_hub_download

    # The Hub client discards a partial file when it exits, but it uses a blob that is complete.
    # Only its Xet protocol can fetch the largest files.
    if file.size <= constants.MAX_HTTP_DOWNLOAD_SIZE:
        directory = get_repository_directory(file.repository)
        with FileLock(directory.parent / ".locks" / directory.name / f"{file.blob_path.name}.lock"):
            if not file.blob_path.exists():
                record_files({file.partial_path})
                _download_blob(file, report_progress)
                record_files({file.snapshot_path})
                file.partial_path.replace(file.blob_path)
    elif not file.blob_path.exists():
        record_files({file.snapshot_path})
    hf_hub_download(file.repository, file.name, revision=file.commit)
    report_progress(file.size)


def _download_blob(file: RemoteFile, report_progress: Callable[[int], None]) -> None:
    """Complete and verify the partial file."""
    from huggingface_hub import hf_hub_url

    from tiercel.models.remote_file import iter_range

    url = hf_hub_url(file.repository, file.name, revision=file.commit)
    file.blob_path.parent.mkdir(parents=True, exist_ok=True)
    with file.partial_path.open("ab+") as output:
        required_bytes, free_bytes = file.size - output.tell(), shutil.disk_usage(output.name).free
        if required_bytes > free_bytes:
            raise StartError(
                f"{file.name} needs {format_size(required_bytes)} in {file.blob_path.parent}, "
                f"which has {format_size(free_bytes)} free"
            )
        report_progress(output.tell())
        while (start := output.tell()) < file.size:
            try:
                for chunk in iter_range(url, start, file.size):
                    output.write(chunk)
                    report_progress(output.tell())
            except Exception:  # The transport raises its own errors.
                if output.tell() == start:  # Reconnect only after an attempt that made progress.
                    raise
        output.seek(0)
        # The ETag of a large file is its SHA-256.
        etag = file.blob_path.name
        if len(etag) == 64 and hashlib.file_digest(output, "sha256").hexdigest() != etag:
            file.partial_path.unlink()
            raise StartError(f"{file.name} does not match its SHA-256; pull the model again")
        os.fsync(output.fileno())


def delete_files(paths: Collection[Path]) -> int:
    """Delete snapshot files and partial downloads. Return the number of bytes freed.

    A blob is kept while another snapshot file links to it.
    """
    from huggingface_hub import scan_cache_dir

    freed_bytes = 0
    for path in paths:
        if path.name.endswith(_PARTIAL_SUFFIX) and path.exists():
            freed_bytes += path.stat().st_size
            path.unlink()
    repositories = {
        parent.parent
        for path in paths
        for parent in path.parents
        if parent.name in ("snapshots", "blobs") and parent.parent.name.startswith("models--")
    }
    for directory in filter(Path.exists, repositories):
        cache = scan_cache_dir(directory.parent)
        revisions = (revision for repository in cache.repos for revision in repository.revisions)
        strategy = cache.delete_files(
            *(file for revision in revisions for file in revision.files if file.file_path in paths)
        )
        strategy.execute()
        freed_bytes += strategy.expected_freed_size
        if not (any(directory.glob("blobs/*")) or _has_snapshot_files(directory)):
            shutil.rmtree(directory)
    return freed_bytes


def _has_snapshot_files(repository_directory: Path) -> bool:
    return any(path.is_file() for path in repository_directory.glob("snapshots/**/*"))
