"""Resolves a model's source to a directory, downloading it from the Hub if necessary."""

import glob
import hashlib
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from tiercel import __version__
from tiercel.errors import StartError, get_first_line
from tiercel.models.architectures import read_model_config
from tiercel.models.files import (
    SHARD_INDEX_FILE,
    SINGLE_WEIGHT_FILE,
    get_file_identity,
    list_weight_files,
    select_weight_files,
)
from tiercel.models.hub_cache import FileRecorder, get_repository_directory, record_new_files
from tiercel.models.load_context import get_load_context
from tiercel.models.pooler import read_pooler
from tiercel.models.quantization.methods import QUANTIZATION_FILE_METHODS, read_quantization_config
from tiercel.settings import Settings

Selector = TypeVar("Selector")

_HUB_ID = re.compile(r"(?P<repository>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>[\w./-]+))?")
_SHARD_SUFFIX = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
# The words of an mmproj file's name that do not identify a model.
_MMPROJ_WORDS = {"mmproj", "model", "f16", "bf16", "f32", "q8", "0", "gguf"}
# Files that accompany a GGUF model and have the same suffixes: vision encoders and draft heads.
_GGUF_SIDECAR = re.compile(r"mmproj|(^|/)(mtp|eagle3|dflash|dspark)-[^/]*$")
# Shards have arbitrary names, so they are found through their index.
_TEXT_MODEL_FILES = [
    "config.json",
    *QUANTIZATION_FILE_METHODS,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    SINGLE_WEIGHT_FILE,
    SHARD_INDEX_FILE,
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "?_Pooling/config.json",
    "?_LogitScore/config.json",
    "?_Dense/config.json",
    "?_Dense/model.safetensors",
    "?_LayerNorm/model.safetensors",
]
_PROCESSOR_FILES = ["preprocessor_config.json", "processor_config.json", "chat_template.json"]
_MODEL_FILES = [*_TEXT_MODEL_FILES, *_PROCESSOR_FILES]
_ADAPTER_FILES = ["adapter_config.json", "adapter_model.safetensors"]
_NOT_FOUND_MESSAGE = (
    "no such directory and no such model on the Hub; check the spelling, "
    "or set a valid HF_TOKEN if it is private"
)


def resolve_model_directory(source: str) -> Path:
    """Return the directory for a path or a Hub ID. A cached model needs no network access."""
    path = Path(source).expanduser()
    if path.is_file() and path.suffix.lower() == ".gguf":
        return _get_unpacked_directory(path)
    hub_id, quantization = _parse_hub_source(source)
    if hub_id and quantization is not None:
        return _get_unpacked_directory(
            _resolve_hub_id(hub_id, _find_cached_gguf, _download_gguf, quantization)
        )
    try:
        return _resolve_directory(source, _download_model, _MODEL_FILES)
    except StartError:
        # A snapshot without _PROCESSOR_FILES still serves text while the Hub is unreachable.
        if hub_id:
            repository, revision = hub_id.group("repository", "revision")
            with _translate_hub_errors(repository):
                if directory := _find_cached_snapshot(repository, revision, _TEXT_MODEL_FILES):
                    return directory
        raise


@contextmanager
def open_config_directory(source: str) -> Iterator[Path]:
    """Yield a directory with the config files of `source`. No weights are downloaded."""
    hub_id, quantization = _parse_hub_source(source)
    if not hub_id:
        yield resolve_model_directory(source)
        return
    repository, revision = hub_id.group("repository", "revision")
    with tempfile.TemporaryDirectory() as temporary_directory:
        with _translate_hub_errors(repository):
            if quantization is None:
                directory = _find_cached_snapshot(repository, revision, _TEXT_MODEL_FILES)
                directory = directory or _download_config_files(repository, revision)
            elif path := _find_cached_gguf(repository, revision, quantization):
                directory = _get_unpacked_directory(path)
            else:
                directory = Path(temporary_directory)
                _unpack_remote_gguf(repository, revision, quantization, directory)
        yield directory


def resolve_adapter_directory(source: str) -> Path:
    return _resolve_directory(source, _download_snapshot, _ADAPTER_FILES)


def get_hub_repository(source: str) -> str | None:
    """Return the repository that `source` names, or None if `source` is a path."""
    hub_id, _ = _parse_hub_source(source)
    return hub_id["repository"] if hub_id else None


def download_latest_revision(
    source: str,
    download_weights: Callable[[str, str | None, list[str]], None],
    record_files: FileRecorder,
) -> None:
    """Download what the Hub ID `source` names now, even if an earlier commit is cached.

    `download_weights` receives the repository, the revision and the names of the weight files,
    after the model is known to be supported. Any file that it does not cache is downloaded next.
    `record_files` receives the other files that this call adds to the cache.
    """
    from huggingface_hub.utils.tqdm import disable_progress_bars

    hub_id, quantization = _parse_hub_source(source)
    assert hub_id
    repository, revision = hub_id.group("repository", "revision")
    with _translate_hub_errors(repository):
        disable_progress_bars()  # The client draws several for each batch of small files.
        if quantization is None:
            patterns = [name for name in _MODEL_FILES if name != SINGLE_WEIGHT_FILE]
            with record_new_files(repository, revision, patterns, record_files):
                names = _select_remote_weights(repository, revision)
            download_weights(repository, revision, names)
            patterns += map(glob.escape, names)
            with record_new_files(repository, revision, patterns, record_files):
                _download_snapshot(repository, revision, _MODEL_FILES, names)
        else:
            names = _select_remote_gguf(repository, revision, quantization)
            download_weights(repository, revision, names)
            patterns = list(map(glob.escape, names))
            with record_new_files(repository, revision, patterns, record_files):
                _download_files(repository, revision, names)


def pin_revision(source: str, weight_file: Path) -> str:
    """Return the Hub ID `source` with the commit of its cached `weight_file` as the revision."""
    hub_id, quantization = _parse_hub_source(source)
    assert hub_id
    snapshots = get_repository_directory(hub_id["repository"]) / "snapshots"
    pinned_source = f"{hub_id['repository']}@{weight_file.relative_to(snapshots).parts[0]}"
    return pinned_source if quantization is None else f"{pinned_source}:{quantization}"


def _parse_hub_source(source: str) -> tuple[re.Match[str] | None, str | None]:
    """Return the Hub ID and the GGUF quantization in `source`. A path has no Hub ID."""
    repository, colon, quantization = source.rpartition(":")
    if Path(source).expanduser().exists():
        return None, None
    return _HUB_ID.fullmatch(repository if colon else source), quantization if colon else None


def _resolve_directory(
    source: str, download: Callable[[str, str | None, list[str]], Path], patterns: list[str]
) -> Path:
    path = Path(source).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise StartError(f"the path is a file; specify the directory that contains {patterns[0]}")
    hub_id = _HUB_ID.fullmatch(source)
    if not hub_id:
        raise StartError("no such file or directory")
    return _resolve_hub_id(hub_id, _find_cached_snapshot, download, patterns)


def _resolve_hub_id(
    hub_id: re.Match[str],
    find_cached: Callable[[str, str | None, Selector], Path | None],
    download: Callable[[str, str | None, Selector], Path],
    selector: Selector,
) -> Path:
    """Return the cached or downloaded path.

    A symlink caches the result until the repository's files change. This avoids importing the Hub
    client, which takes 0.15 s.
    """
    repository, revision = hub_id.group("repository", "revision")
    repository_cache = get_repository_directory(repository)

    def get_link_path() -> Path:
        paths = [*repository_cache.glob("refs/**/*"), *repository_cache.glob("snapshots/**/*")]
        files = sorted(f"{path} {get_file_identity(path)}" for path in paths if path.is_file())
        key = hashlib.sha256(str([revision, selector, *files]).encode()).hexdigest()
        return Settings.from_environment().get_cache_directory() / "links" / key[:32]

    with suppress(OSError):
        return get_link_path().readlink()
    with _translate_hub_errors(repository):
        if not (path := find_cached(repository, revision, selector)):
            if not get_load_context().allows_downloads:
                raise StartError(
                    f"the files of {repository} are not in the Hub cache, and a request starts no "
                    "download; run `tiercel pull` on the server"
                )
            path = download(repository, revision, selector)
    with suppress(OSError):  # The cache may be read-only, or another node made the link.
        if path.is_relative_to(repository_cache.resolve()):
            (link := get_link_path()).parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path)
    return path


def _list_shards(name: str) -> list[str]:
    """Return the names of all shards of a GGUF model, given the name of any shard."""
    if not (shard := _SHARD_SUFFIX.search(name)):
        return [name]
    return [f"{name[: shard.start()]}-{i + 1:05}-of-{shard[1]}.gguf" for i in range(int(shard[1]))]


def _get_unpacked_directory(path: Path) -> Path:
    files = [Path(name) for name in _list_shards(str(path.absolute()))]
    try:
        # On the Hub, an mmproj file is in the repository's root, and shards may be below that.
        root = next((p for p in files[0].parents if p.parent.name == "snapshots"), files[0].parent)
        mmproj_name = select_mmproj_file(map(str, root.glob("*.gguf")), path.name)
        mmproj_path = Path(mmproj_name) if mmproj_name and Path(mmproj_name).is_file() else None
        all_files = [*files, mmproj_path] if mmproj_path else files
        identity = str([__version__, *all_files, *map(get_file_identity, all_files)])
        key = hashlib.sha256(identity.encode()).hexdigest()
        directory = Settings.from_environment().get_cache_directory() / "gguf" / key[:32]
        if not directory.exists():
            from tiercel.models.gguf.unpack import unpack_gguf

            directory.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=directory.parent) as temporary_directory:
                unpack_gguf(files, Path(temporary_directory), mmproj_path)
                with suppress(OSError):  # Another process may have created it.
                    Path(temporary_directory).rename(directory)
    except OSError as error:
        raise StartError(f"{error.strerror}: {error.filename}") from None
    return directory


def select_gguf_files(names: Iterable[str], quantization: str) -> list[str]:
    """Return the shards of the shortest name that ends with `quantization`, ignoring case."""
    gguf_names = sorted(
        (n for n in names if n.lower().endswith(".gguf") and not _GGUF_SIDECAR.search(n)), key=len
    )
    pattern = re.compile(rf"(^|[-._/]){re.escape(quantization)}(-\d+-of-\d+)?(\.gguf)?$", re.I)
    if selected := next(filter(pattern.search, gguf_names), None):
        return _list_shards(selected)
    raise StartError(
        f"no GGUF file matches {quantization!r}; available: {', '.join(gguf_names) or 'none'}"
    )


def select_mmproj_file(names: Iterable[str], model_name: str) -> str | None:
    """Return the mmproj file that is named after the model, or else one that names no model."""

    def split_words(name: str) -> set[str]:
        return set(re.findall("[a-z0-9]+", Path(name).name.lower()))

    def rank_file(name: str) -> tuple[int, bool, str]:
        words = split_words(name)
        return -len(words - _MMPROJ_WORDS), words.isdisjoint({"f16", "bf16"}), name

    allowed_words = split_words(model_name) | _MMPROJ_WORDS
    matches = (name for name in names if {"mmproj", "gguf"} <= split_words(name) <= allowed_words)
    return min(matches, key=rank_file, default=None)


def _find_cached_gguf(repository: str, revision: str | None, quantization: str) -> Path | None:
    from huggingface_hub import errors, snapshot_download

    with suppress(errors.LocalEntryNotFoundError, StartError):
        directory = Path(
            snapshot_download(
                repository, revision=revision, allow_patterns=[], local_files_only=True
            )
        )
        files = [
            Path(name) for name in select_gguf_files(map(str, directory.rglob("*")), quantization)
        ]
        if all(file.exists() for file in files):
            return files[0]
    return None


def _unpack_remote_gguf(
    repository: str, revision: str | None, quantization: str, directory: Path
) -> list[str]:
    """Unpack the shards' headers into `directory`, and return the shards' names.

    Raises StartError if the model is not supported.
    """
    from huggingface_hub import hf_hub_url, list_repo_files

    from tiercel.models.gguf.remote_header import download_header
    from tiercel.models.gguf.unpack import unpack_gguf

    names = select_gguf_files(list_repo_files(repository, revision=revision), quantization)
    files = [directory / f"{index}.gguf" for index in range(len(names))]
    for name, file in zip(names, files, strict=True):
        download_header(hf_hub_url(repository, name, revision=revision), file)
    unpack_gguf(files, directory)
    return names


def _select_remote_gguf(repository: str, revision: str | None, quantization: str) -> list[str]:
    """Return the names of the shards, then of any mmproj file. Raises StartError if unsupported."""
    from huggingface_hub import list_repo_files

    with tempfile.TemporaryDirectory() as directory:
        names = _unpack_remote_gguf(repository, revision, quantization, Path(directory))
    root_names = (
        name for name in list_repo_files(repository, revision=revision) if "/" not in name
    )
    mmproj_name = select_mmproj_file(root_names, names[0])
    return [*names, mmproj_name] if mmproj_name else names


def _download_gguf(repository: str, revision: str | None, quantization: str) -> Path:
    names = _select_remote_gguf(repository, revision, quantization)
    return _download_files(repository, revision, names)


def _download_files(repository: str, revision: str | None, names: list[str]) -> Path:
    """Return the path of the first file. It is downloaded last, so it implies all the others."""
    from huggingface_hub import hf_hub_download

    paths = [hf_hub_download(repository, name, revision=revision) for name in reversed(names)]
    return Path(paths[-1])


def _is_snapshot_complete(directory: Path) -> bool:
    """Another program may have cached an embedding model without its pooling configuration."""
    if not any(directory.glob("*.safetensors")):
        return False
    if (directory / _ADAPTER_FILES[0]).exists():
        return True
    try:
        list_weight_files(directory)
    except StartError:
        return False
    config = read_model_config(directory)
    is_embedding_model = config.is_encoder and not config.checkpoint.classifier
    return not is_embedding_model or (directory / "modules.json").exists()


def _find_cached_snapshot(
    repository: str, revision: str | None, patterns: list[str]
) -> Path | None:
    from huggingface_hub import errors, snapshot_download

    with suppress(errors.LocalEntryNotFoundError):
        directory = snapshot_download(
            repository, revision=revision, allow_patterns=patterns, local_files_only=True
        )
        if _is_snapshot_complete(Path(directory)):
            return Path(directory)
    return None


def _download_config_files(repository: str, revision: str | None) -> Path:
    """Return a snapshot without weights. Raises StartError if the model is not supported."""
    from huggingface_hub import hf_hub_download, list_repo_files, snapshot_download

    hf_hub_download(repository, "config.json", revision=revision)  # It raises if there is none.
    directory = Path(
        snapshot_download(
            repository,
            revision=revision,
            allow_patterns=_MODEL_FILES,
            ignore_patterns=["*.safetensors*", "tokenizer.json"],
        )
    )
    config = read_model_config(directory)
    read_pooler(directory, config, config.max_model_len)
    names = set(list_repo_files(repository, revision=revision))
    if not names & {SINGLE_WEIGHT_FILE, SHARD_INDEX_FILE}:
        raise StartError("the repository has no model.safetensors; other formats are not supported")
    if "tokenizer.json" not in names:
        raise StartError("the repository has no tokenizer.json; other formats are not supported")
    return directory


def _select_remote_weights(repository: str, revision: str | None) -> list[str]:
    """Return the weight files' names. Raises StartError if the model is not supported."""
    from huggingface_hub import hf_hub_download, hf_hub_url, list_repo_files

    from tiercel.models.checkpoint import normalize_tensor_name
    from tiercel.models.quantization.remote_tensors import validate_remote_tensors

    directory = _download_config_files(repository, revision)
    names = set(list_repo_files(repository, revision=revision))
    if SHARD_INDEX_FILE in names:
        hf_hub_download(repository, SHARD_INDEX_FILE, revision=revision)
    weight_names = select_weight_files(directory, names.__contains__)
    has_quantization_config = read_quantization_config(directory) is not None
    # The other top-level modules, such as a vision encoder or an MTP head, may never be loaded.
    required_modules = {
        template.partition(".")[0]
        for templates in read_model_config(directory).checkpoint.tensor_names.values()
        for template in templates
    }

    def is_required(tensor_name: str) -> bool:
        return normalize_tensor_name(tensor_name).partition(".")[0] in required_modules

    for name in weight_names:
        url = hf_hub_url(repository, name, revision=revision)
        validate_remote_tensors(url, is_required, has_quantization_config)
    return weight_names


def _download_model(repository: str, revision: str | None, patterns: list[str]) -> Path:
    weight_names = _select_remote_weights(repository, revision)
    return _download_snapshot(repository, revision, patterns, weight_names)


def _download_snapshot(
    repository: str, revision: str | None, patterns: list[str], weight_names: Iterable[str] = ()
) -> Path:
    from huggingface_hub import snapshot_download

    patterns = [*patterns, *map(glob.escape, weight_names)]
    return Path(snapshot_download(repository, revision=revision, allow_patterns=patterns))


@contextmanager
def _translate_hub_errors(repository: str) -> Iterator[None]:
    from huggingface_hub import errors, logging
    from huggingface_hub.utils.tqdm import disable_progress_bars

    logging.get_logger().handlers.clear()  # Its records also propagate to our handlers.
    if not sys.stderr.isatty():
        disable_progress_bars()  # They would corrupt the JSON Lines log.
    try:
        yield
    except errors.RemoteEntryNotFoundError:
        raise StartError(
            f"the repository has no config.json; for a GGUF file, specify {repository}:Q4_K_M"
        ) from None
    except errors.GatedRepoError:
        raise StartError(
            f"the model is gated: request access at https://huggingface.co/{repository}, "
            "then run `hf auth login` or set HF_TOKEN"
        ) from None
    except errors.RevisionNotFoundError:
        raise StartError("no such branch, tag or commit; check the revision after the @") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise StartError(_NOT_FOUND_MESSAGE) from None
    except StartError:
        raise
    except Exception as error:  # The client raises its own errors, its transport's and OSError.
        # The client recognizes a missing repository only by a header that a mirror may not send.
        for cause in (error, error.__cause__):
            if isinstance(cause, errors.HfHubHTTPError) and (
                cause.response.status_code in (401, 403, 404)
            ):
                status = cause.response.status_code
                raise StartError(f"{_NOT_FOUND_MESSAGE} (HTTP {status})") from None
        reason = get_first_line(error.__cause__ or error).removesuffix(": None.")
        raise StartError(f"no such directory, and the download failed: {reason}") from None
