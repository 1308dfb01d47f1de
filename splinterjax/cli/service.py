"""What `serve`, `query`, `records` and `token` share. It needs no JAX."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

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
