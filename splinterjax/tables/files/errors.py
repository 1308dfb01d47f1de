"""Errors that say which table could not be read, and which options could mend that."""

import contextlib
import os
from collections.abc import Iterator


class TableError(ValueError):
    """A table that cannot be read as it was asked for.

    Args:
        message: What is wrong, and where.
        *options: The reader's keyword arguments that could settle the matter, such as "header".
            They are kept as `error.options`.
    """

    def __init__(self, message: str, *options: str) -> None:
        super().__init__(message)
        self.options = options


@contextlib.contextmanager
def naming(source: object) -> Iterator[None]:
    """Start each error's message with the file that it is about."""
    try:
        yield
    except ValueError as error:
        name = source if isinstance(source, str | os.PathLike) else "the table"
        raise TableError(f"Cannot read {name}: {error}", *getattr(error, "options", ())) from None
