"""A forked process whose standard input is a socket connected to its parent.

The child must exit at EOF on that socket, so that it never outlives its parent, even after kill -9.
"""

import os
import select
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn


class ChildProcess:
    def __init__(self, title: str, main: Callable[[], object]) -> None:
        """Fork and run `main`. The caller must be single-threaded. `title` is shown by ps."""
        self.channel, child_channel = socket.socketpair()
        with child_channel:
            self.pid = os.fork()
            if not self.pid:
                _run_child(title, main, child_channel.fileno())

    def wait(self) -> int:
        """Wait for the child. Return its exit status, or the negated number of a fatal signal."""
        self.channel.close()
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])

    def stop(self, timeout: float | None = None) -> None:
        """Send EOF and wait for exit. Kill the child if it sends nothing for `timeout` seconds."""
        with suppress(OSError):
            self.channel.shutdown(socket.SHUT_WR)
            while select.select([self.channel], [], [], timeout)[0]:
                if not self.channel.recv(256):
                    break
            else:
                os.kill(self.pid, signal.SIGKILL)
        with suppress(ChildProcessError):  # gunicorn's arbiter reaps every child.
            self.wait()


def _run_child(title: str, main: Callable[[], object], channel_fd: int) -> NoReturn:
    """Run `main` and exit. Returning would run parent code whose descriptors are closed here."""
    status = 1
    try:
        os.environ["SPT_NOENV"] = "1"  # Stops setproctitle from overwriting /proc/PID/environ.
        from setproctitle import setproctitle

        os.dup2(channel_fd, 0)
        os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)  # noqa: PTH208
        setproctitle(title)
        main()
        status = 0
    except SystemExit as exit_request:
        if isinstance(exit_request.code, str):
            print(exit_request.code, file=sys.stderr)
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(status)
