import shutil
import signal

import pytest
from hypothesis import settings

from tests.support.models import EMBEDDING_MODEL, RERANKER_MODEL, SMALL_MODEL, save_random_llama
from tests.support.scripted_model import save_scripted_model
from tests.support.server import start_server
from tiercel.models import devices
from tiercel.models.cache import list_cache_entries
from tiercel.ops import Processor, supported_isas

_MAX_CACHE_BYTES = 300 * 2**20  # per worker; the models of the `server` fixture fit

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# A shell starts a background job with SIGINT ignored, which the tests' processes would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def session_cache_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="session", autouse=True)
def isolated_directories(tmp_path_factory, session_cache_directory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIERCEL_CACHE", str(session_cache_directory))
        patch.setenv("TIERCEL_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("TIERCEL_DEVICE", "cpu")
        patch.delenv("TIERCEL_DATABASE_URL", raising=False)
        yield


@pytest.fixture(scope="module", autouse=True)
def limit_cache_size(session_cache_directory):
    """After each module, keep the most recently used packed weights that fit in the limit."""
    yield
    kept_bytes = 0
    for entry in sorted(list_cache_entries(session_cache_directory), key=lambda entry: -entry.used):
        if kept_bytes + entry.size <= _MAX_CACHE_BYTES:
            kept_bytes += entry.size
        else:
            entry.remove_files()


@pytest.fixture(scope="session")
def shared_directory(tmp_path_factory):
    """The parent of each directory that must outlive a module."""
    return tmp_path_factory.mktemp("shared")


@pytest.fixture(scope="module", autouse=True)
def remove_module_directories(request, tmp_path_factory, shared_directory):
    """Delete the temporary directories of a module's fixtures, unless one of its tests failed."""
    base_directory, failure_count = tmp_path_factory.getbasetemp(), request.session.testsfailed
    existing_paths = set(base_directory.iterdir())
    yield
    if request.session.testsfailed == failure_count:
        for path in set(base_directory.iterdir()) - existing_paths:
            if not path.is_symlink():
                shutil.rmtree(path)


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run only the GPU tests, on the GPU")


def pytest_collection_modifyitems(config, items):
    """With --gpu, deselect the CPU tests. Without it, report the GPU tests as skipped."""

    def requires_gpu(item):
        return "gpu" in item.fixturenames or item.get_closest_marker("gpu")

    gpu_items = list(filter(requires_gpu, items))
    if config.option.gpu:
        config.hook.pytest_deselected(items=[item for item in items if not requires_gpu(item)])
        items[:] = gpu_items
    else:
        for item in gpu_items:
            item.add_marker(pytest.mark.skip(reason="requires --gpu, with a GPU or the emulator"))


@pytest.fixture(scope="session")
def gpu():
    return devices.open_gpu(Processor(2), devices.list_usable_gpus()[0].index)


@pytest.fixture(scope="session")
def int8_kv_gpu(gpu):
    return devices.open_gpu(gpu.cpu, gpu.index, kv_bits=8)


@pytest.fixture(params=[*supported_isas(), pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    """A CPU backend for each supported instruction set, and the GPU backend."""
    return request.getfixturevalue("gpu") if request.param == "gpu" else Processor(2, request.param)


@pytest.fixture(scope="session")
def tiny_model(shared_directory):
    """The directory of a random Llama model with a context length of 1,024 tokens."""
    return save_random_llama(shared_directory / "tiny")


@pytest.fixture(scope="session")
def scripted_model(shared_directory):
    return save_scripted_model(shared_directory / "scripted")


@pytest.fixture(scope="session")
def server(tiny_model, scripted_model):
    """A server with the real models under their Hub ids, plus `tiny:1b` and `scripted`."""
    models = [
        SMALL_MODEL,
        f"tiny:1b={tiny_model}",
        f"scripted={scripted_model}",
        EMBEDDING_MODEL,
        RERANKER_MODEL,
    ]
    with start_server(*models, "--max-body-mib", "8", "--max-file-mib", "4") as server:
        yield server


@pytest.fixture(scope="session")
def client(server):
    return server.client
