"""Reading a list of items from a file."""

import sys
from pathlib import Path
from typing import Any

from splinterjax.cli.tables import read_table
from splinterjax.cli.tables.table import counted
from splinterjax.cli.text import read_text


def read_lines(path: Path) -> list[str]:
    """Each line of a file, empty ones too, without its ending. It says how many it read."""
    try:
        text, notes = read_text(path)
    except ValueError as error:
        raise ValueError(f"Cannot read {path}: {error}") from None
    # A lone carriage return ends a line only in a file that has no line feeds.
    ending = "\n" if "\n" in text else "\r"
    lines = [line.removesuffix("\r") for line in text.split(ending)]
    if not lines[-1]:
        lines.pop()
    print("; ".join([f"Read {path}: {counted(len(lines), 'line')}", *notes]), file=sys.stderr)
    return lines


def read_members(path: Path) -> Any:
    """The items of a set: lines of text, or the numbers or rows of a .npy or .npz file."""
    if path.suffix.lower() not in (".npy", ".npz"):
        return read_lines(path)
    values = read_table(path).values
    return values[:, 0] if values.shape[1] == 1 else values
