"""The cache directory and the command runner for building baselines and converting models."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

from platformdirs import user_cache_path

from bench.errors import BenchError
from bench.model_info import ModelInfo

CACHE_DIRECTORY = user_cache_path("tiercel-bench")


def get_cache_key(model: ModelInfo) -> str:
    """Return a name that differs for each revision, because a Hub path contains the revision."""
    digest = hashlib.sha256(bytes(model.directory.resolve())).hexdigest()
    return f"{Path(model.name).name}-{digest[:12]}"


def run_command(*command: str | Path) -> str:
    # cmake and ninja may be in a virtual environment that is not activated.
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    result = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"PATH": path}
    )
    if result.returncode:
        raise BenchError(f"{command[0]} failed:\n{(result.stdout + result.stderr)[-3000:]}")
    return result.stdout
