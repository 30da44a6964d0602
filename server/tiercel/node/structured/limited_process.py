"""Runs a module in a subprocess with limits on its time and memory."""

import os
import resource
import subprocess
import sys
import threading
import time
from concurrent.futures import CancelledError
from contextlib import suppress

TIMEOUT_SECONDS = 20
_POLL_SECONDS = 0.005
_MAX_MEMORY_BYTES = 2**31


def run_limited_process(module: str, text: str, task: str, cancelled: threading.Event) -> bytes:
    """Run `module` on the input `text`, and return its output, which must fit in a pipe's buffer.

    Raise ValueError, which names `task`, if the process fails. Once `cancelled` is set, kill the
    process and raise CancelledError.
    """
    command, deadline = [sys.executable, "-P", "-m", module], time.monotonic() + TIMEOUT_SECONDS
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        assert process.stdin
        assert process.stdout
        with suppress(BrokenPipeError), process.stdin:  # The exit status reports an early exit.
            process.stdin.write(text.encode())
        while process.poll() is None:
            if cancelled.wait(_POLL_SECONDS) or time.monotonic() > deadline:
                process.kill()
                process.wait()
        output: bytes = process.stdout.read()
    if cancelled.is_set():
        raise CancelledError
    if process.returncode != 0:
        raise ValueError(
            f"{task} exceeds the limit on stack depth, memory "
            f"({_MAX_MEMORY_BYTES // 2**30} GiB) or time ({TIMEOUT_SECONDS} s)"
        )
    return output


def apply_limits() -> None:
    """Limit the calling process. The module that is run calls this first."""
    os.nice(10)
    resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
