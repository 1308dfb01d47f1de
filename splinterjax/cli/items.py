"""Reading a list of items from a file."""

import sys
from pathlib import Path
from typing import Any

from splinterjax.cli.tables import read_table
from splinterjax.core.names import counted
from splinterjax.tables import files


def read_lines(path: Path, encoding: str | None = None) -> list[str]:
    """Each line of a file, empty ones too, without its ending. It says how many it read."""
    lines = files.read_lines(path, encoding)
    print(f"Read {path}: {counted(len(lines), 'line')}", file=sys.stderr)
    return lines


def read_members(path: Path, encoding: str | None = None) -> Any:
    """The items of a set: lines of text, or the numbers or rows of a .npy or .npz file."""
    if path.suffix.lower() not in (".npy", ".npz"):
        return read_lines(path, encoding)
    values = read_table(path).values
    return values[:, 0] if values.shape[1] == 1 else values
