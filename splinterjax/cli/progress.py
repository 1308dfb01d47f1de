"""Progress as a bar on a terminal, and as lines in a log."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

_SECONDS_BETWEEN_LINES = 10


@contextlib.contextmanager
def progress(title: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with how much of `total` is done."""
    console = Console(stderr=True)
    if console.is_terminal:
        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        with Progress(*columns, console=console, transient=True) as bar:
            task = bar.add_task(title, total=total, completed=done)
            yield lambda done: bar.update(task, completed=done)
        return
    due = 0.0

    def log(done: int) -> None:
        nonlocal due
        if time.monotonic() >= due:
            print(f"{title}: {done:,} of {total:,}", file=sys.stderr, flush=True)
            due = time.monotonic() + _SECONDS_BETWEEN_LINES

    log(done)
    yield log
