"""What `serve`, `query`, `records` and `token` share. It needs no JAX."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from splinterjax.core.names import counted

StateOption = Annotated[
    Path,
    typer.Option(metavar="DIR", file_okay=False, help="The server's key, tokens and tables."),
]
CollectionOption = Annotated[
    str, typer.Option(metavar="NAME", help="One of the server's named collections.")
]


@contextlib.contextmanager
def printing_the_log(form: str = "%(message)s") -> Iterator[logging.Logger]:
    """Show what the service logs on standard error."""
    handler, log = logging.StreamHandler(), logging.getLogger("splinterjax.service")
    handler.setFormatter(logging.Formatter(form))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield log
    finally:
        log.removeHandler(handler)


def read_members(path: Path, encoding: str | None) -> Any:
    """The items of a set: lines of text, or the numbers or rows of a .npy or .npz file."""
    # `token` starts without Arrow.
    from splinterjax.cli.tables import read_table
    from splinterjax.tables.files import read_lines

    if path.suffix.lower() in (".npy", ".npz"):
        values = read_table(path).values
        return values[:, 0] if values.shape[1] == 1 else values
    lines = read_lines(path, encoding)
    print(f"Read {path}: {counted(len(lines), 'line')}", file=sys.stderr)
    return lines
