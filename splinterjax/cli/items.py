"""Reading a list of items from a file."""

from pathlib import Path
from typing import Any

from splinterjax.cli.tables import read_table


def read_lines(path: Path) -> list[str]:
    """Each line of a UTF-8 file, empty ones too, without its ending."""
    try:
        with path.open(encoding="utf-8-sig") as lines:
            return [line.removesuffix("\n") for line in lines]
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} must be UTF-8 text with one item on each line: {error}") from None


def read_members(path: Path) -> Any:
    """The items of a set: lines of text, or the numbers or rows of a .npy file."""
    if path.suffix.lower() != ".npy":
        return read_lines(path)
    values = read_table(path).values
    return values[:, 0] if values.shape[1] == 1 else values
