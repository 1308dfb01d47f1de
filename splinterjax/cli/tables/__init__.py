"""Reading a table of numbers. Every line from the header on becomes a row, or an error."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import typer

from splinterjax.cli.tables import binary, delimited, workbooks
from splinterjax.cli.tables.table import Choices, Table

__all__ = [
    "DecimalOption",
    "HeaderOption",
    "IgnoreOption",
    "LabelOption",
    "Table",
    "TableFile",
    "read_table",
]

_PANEL = "Reading the table"
TableFile = Annotated[
    Path,
    typer.Argument(
        exists=True, dir_okay=False, help="A table: text, a workbook, Parquet, .npy or .npz."
    ),
]
LabelOption = Annotated[
    str | None,
    typer.Option(
        metavar="COLUMN",
        help="The column of labels, by name or position (0 first, -1 last).",
        rich_help_panel=_PANEL,
    ),
]
IgnoreOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="COLUMN", help="A column to set aside. Can be repeated.", rich_help_panel=_PANEL
    ),
]
HeaderOption = Annotated[
    bool | None,
    typer.Option(
        "--header/--no-header",
        help="Whether a line names the columns, where the file leaves that in doubt.",
        rich_help_panel=_PANEL,
    ),
]
DecimalOption = Annotated[
    Literal["point", "comma"] | None,
    typer.Option(
        help="The decimal mark, where the file leaves that in doubt.", rich_help_panel=_PANEL
    ),
]

_READERS = {
    ".npy": binary.read_npy,
    ".npz": binary.read_npz,
    ".parquet": binary.read_parquet,
    ".pq": binary.read_parquet,
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), workbooks.read_workbook),
}


def read_table(
    path: Path,
    label: str | None = None,
    ignore: Sequence[str] | None = None,
    header: bool | None = None,
    decimal: str | None = None,
    *,
    texts: Sequence[str] = (),
) -> Table:
    """Read `path`, and say in one line on standard error what was read.

    The columns in `texts` are returned as they are stored, and not among the numbers.
    """
    choices = Choices(label, ignore or (), header, decimal, texts)
    try:
        table = _READERS.get(path.suffix.lower(), delimited.read_delimited)(path, choices)
    except ValueError as error:
        raise ValueError(f"Cannot read {path}: {error}") from None
    if 0 in table.values.shape:
        raise ValueError(f"{path} holds no rows of numbers.")
    print(f"Read {path}: {table.summary()}", file=sys.stderr)
    return table
