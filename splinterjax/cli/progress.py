"""Progress as a bar on a terminal, and as lines in a log."""

import contextlib
import sys
import time
from collections.abc import Iterator

import rich.progress
from rich.console import Console

from splinterjax.decoys.runs.progress import Progress, Report

_SECONDS_BETWEEN_LINES = 10


@contextlib.contextmanager
def showing_progress() -> Iterator[Report]:
    """Gives a `progress` callback for the library's long jobs."""
    console = Console(stderr=True)
    if console.is_terminal:
        columns = *rich.progress.Progress.get_default_columns(), rich.progress.MofNCompleteColumn()
        with rich.progress.Progress(*columns, console=console, transient=True) as bar:
            task = bar.add_task("Starting", total=None)
            yield lambda at: bar.update(
                task, description=at.stage, completed=at.done, total=at.total
            )
        return
    due = 0.0

    def log(at: Progress) -> None:
        nonlocal due
        if time.monotonic() >= due:
            print(f"{at.stage}: {at.done:,} of {at.total:,}", file=sys.stderr, flush=True)
            due = time.monotonic() + _SECONDS_BETWEEN_LINES

    yield log
