"""The options with which commands read a table, and what they say about the reading."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from splinterjax.core.names import counted
from splinterjax.tables import files


def _option(description: str, *flags: str, **settings: Any) -> Any:
    return typer.Option(*flags, help=description, rich_help_panel="Reading the table", **settings)


_FILE = "A table: text, a workbook, Parquet, .npy or .npz."
_LABEL = "The column of labels, by name or position (0 first, -1 last)."
_IGNORE = "A column to set aside. Can be repeated."
_HEADER = "Whether a line names the columns, where the file leaves that in doubt."
_DECIMAL = "The decimal mark, where the file leaves that in doubt."
_SKIP = "Lines to pass over, such as a title."
_ENCODING = "The encoding of text that is not UTF-8, such as cp1252."

TableFile = Annotated[Path, typer.Argument(exists=True, dir_okay=False, help=_FILE)]
LabelOption = Annotated[str | None, _option(_LABEL, metavar="COLUMN")]
IgnoreOption = Annotated[list[str] | None, _option(_IGNORE, metavar="COLUMN")]
HeaderOption = Annotated[bool | None, _option(_HEADER, "--header/--no-header")]
DecimalOption = Annotated[Literal["point", "comma"] | None, _option(_DECIMAL)]
SkipOption = Annotated[int, _option(_SKIP, min=0, metavar="LINES")]
EncodingOption = Annotated[str | None, _option(_ENCODING, metavar="NAME")]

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
    except files.TableError as error:
        raise ValueError(" ".join([str(error), *map(_ADVICE.__getitem__, error.options)])) from None


def read_table(
    path: Path,
    label: str | None = None,
    ignore: Sequence[str] | None = None,
    header: bool | None = None,
    decimal: DecimalOption = None,
    skip: int = 0,
    encoding: str | None = None,
) -> files.NumberTable:
    """`read_numbers`, which also says in one line on standard error what was read."""
    form: dict[str, Any] = {"header": header, "skip": skip, "encoding": encoding}
    with naming_flags():
        table = files.read_numbers(path, label=label, ignore=ignore or (), decimal=decimal, **form)
    print(f"Read {path}: {table.summary()}", file=sys.stderr)
    return table


def read_private_table(
    path: Path,
    ignore: Sequence[str] | None = None,
    header: bool | None = None,
    decimal: DecimalOption = None,
    skip: int = 0,
    encoding: str | None = None,
) -> files.PrivateTable:
    """`read_private`, which also tells the owner, on standard error, what could not be read."""
    form: dict[str, Any] = {"header": header, "skip": skip, "encoding": encoding}
    with naming_flags():
        table = files.read_private(path, ignore=ignore or (), decimal=decimal or "point", **form)
    if table.ragged_rows:
        rows = counted(table.ragged_rows, "row")
        _tell_owner(f"Dropped {rows} with too few or too many cells.", "skip")
    if table.damaged_cells:
        cells = counted(table.damaged_cells, "cell")
        _tell_owner(f"Replaced bytes that are not text in {cells}.", "encoding")
    return table


def _tell_owner(loss: str, option: str) -> None:
    print(f"For you alone, as this count is not private: {loss} {_ADVICE[option]}", file=sys.stderr)
