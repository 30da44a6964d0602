"""The progress bar of an offline job, on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn


@contextmanager
def track_progress(noun: str, total: int, is_shown: bool | None) -> Iterator[Callable[[int], None]]:
    """Yield a function that counts one finished item, given its number of output tokens.

    If `is_shown` is None, the bar is shown on a terminal and in a notebook.
    """
    console = Console(stderr=True)
    if not (console.is_terminal or console.is_jupyter if is_shown is None else is_shown):
        yield lambda _: None
        return
    with Progress(
        BarColumn(),
        MofNCompleteColumn(),
        noun,
        TimeRemainingColumn(elapsed_when_finished=True),
        "{task.description}",
        console=console,
        refresh_per_second=4,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        task_id, start_time, total_tokens = bar.add_task("", total=total), time.monotonic(), 0

        def advance_bar(token_count: int) -> None:
            nonlocal total_tokens
            total_tokens += token_count
            rate = total_tokens / (time.monotonic() - start_time)
            bar.update(task_id, advance=1, description=f"{rate:,.0f} tokens/s" if rate else "")

        yield advance_bar
