"""A pytest plugin that replaces tiercel._engine with the build at $SANITIZED_ENGINE_PATH."""

import importlib.util
import os
import sys

import tiercel

spec = importlib.util.spec_from_file_location(
    "tiercel._engine", os.environ["SANITIZED_ENGINE_PATH"]
)
sys.modules[spec.name] = tiercel._engine = importlib.util.module_from_spec(spec)
spec.loader.exec_module(tiercel._engine)
