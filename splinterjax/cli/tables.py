"""The options with which commands read a table, and what they say about the reading."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Literal

import typer

from splinterjax.core.names import counted
from splinterjax.tables.files import NumberTable as Table
from splinterjax.tables.files import PrivateTable, TableError, read_numbers, read_private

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
SkipOption = Annotated[
    int,
    typer.Option(
        min=0, metavar="LINES", help="Lines to pass over, such as a title.", rich_help_panel=_PANEL
    ),
]
EncodingOption = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="The encoding of text that is not UTF-8, such as cp1252.",
        rich_help_panel=_PANEL,
    ),
]

_ADVICE = {
    "header": "Give --header if it names the columns, or --no-header if it is a row.",
    "skip": "--skip passes over a title.",
    "decimal": "Mend it, or give --decimal.",
    "encoding": "Save it as UTF-8, or give --encoding.",
    "ignore": "Set a column aside with --ignore.",
    "label": "Name the labels with --label. "
    "For synthetic rows of a table with text or gaps, use `splinterjax publish`.",
}


@contextlib.contextmanager
def naming_flags() -> Iterator[None]:
    """Add to a reader's error the flags that could mend it."""
    try:
        yield
    except TableError as error:
        raise ValueError(" ".join([str(error), *map(_ADVICE.__getitem__, error.options)])) from None


def read_table(
    path: Path,
    label: str | None = None,
    ignore: Sequence[str] | None = None,
    header: bool | None = None,
    decimal: DecimalOption = None,
    skip: int = 0,
    encoding: str | None = None,
    *,
    texts: Sequence[str] = (),
) -> Table:
    """`read_numbers`, which also says in one line on standard error what was read."""
    with naming_flags():
        table = read_numbers(
            path,
            label=label,
            ignore=ignore or (),
            texts=texts,
            header=header,
            decimal=decimal,
            skip=skip,
            encoding=encoding,
        )
    print(f"Read {path}: {table.summary()}", file=sys.stderr)
    return table


def read_private_table(
    path: Path,
    ignore: Sequence[str] | None = None,
    header: bool | None = None,
    decimal: DecimalOption = None,
    skip: int = 0,
    encoding: str | None = None,
) -> PrivateTable:
    """`read_private`, which also tells the owner, on standard error, what could not be read."""
    with naming_flags():
        table = read_private(
            path,
            ignore=ignore or (),
            header=header,
            decimal=decimal or "point",
            skip=skip,
            encoding=encoding,
        )
    faults = []
    if table.ragged_rows:
        faults.append(
            f"Dropped {counted(table.ragged_rows, 'row')} with too few or too many cells. "
            f"{_ADVICE['skip']}"
        )
    if table.damaged_cells:
        faults.append(
            f"Replaced bytes that are not text in {counted(table.damaged_cells, 'cell')}. "
            f"{_ADVICE['encoding']}"
        )
    for fault in faults:
        print(f"For you alone, as this count is not private: {fault}", file=sys.stderr)
    return table
