"""Shows the progress of a download on stderr."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console

from tiercel.errors import format_size

_LINE_STEP_PERCENT = 10


@contextmanager
def show_download_progress(name: str, size: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the number of bytes so far.

    A terminal gets a bar. A log gets a line for each _LINE_STEP_PERCENT.
    """
    if not sys.stderr.isatty():
        next_percent = 0

        def print_line(byte_count: int) -> None:
            nonlocal next_percent
            if (percent := 100 * byte_count // size) >= next_percent:
                next_percent = percent - percent % _LINE_STEP_PERCENT + _LINE_STEP_PERCENT
                print(f"Downloading {name}: {percent}% of {format_size(size)}", file=sys.stderr)

        yield print_line
        return
    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
    ) as bar:
        task = bar.add_task(name, total=size)

        def update_bar(byte_count: int) -> None:
            if bar.tasks[0].completed:
                bar.update(task, completed=byte_count)
            else:  # The bytes of an earlier attempt must not count in the speed.
                bar.reset(task, completed=byte_count)

        yield update_bar
