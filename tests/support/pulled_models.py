"""Pulls models into a temporary home, and makes their loads block."""

import os
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock

from tiercel.settings import Settings
from tiercel.store.pulled_models import PulledModelStore


def create_environment(directory):
    """Return the variables for a home and a cache of packed weights that no other test uses."""
    variables = {"TIERCEL_HOME": f"{directory}/home", "TIERCEL_CACHE": f"{directory}/cache"}
    return os.environ | variables | {"TIERCEL_THREADS": "1"}


def list_packed_files(env, name):
    models = PulledModelStore(Settings(home=env["TIERCEL_HOME"])).read_models()
    return [Path(path) for model in models if model.name == name for path in model.packed_files]


@contextmanager
def block_load(env, name):
    """Delete the model's packed weights, and hold the lock that a load needs to pack them again."""
    with ExitStack() as stack:
        for path in list_packed_files(env, name):
            stack.enter_context(FileLock(path.with_suffix(".lock")))
            path.unlink(missing_ok=True)
        yield
