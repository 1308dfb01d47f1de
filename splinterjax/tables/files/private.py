"""Reading a table for a private fit: no row changes how another is read, or raises an error."""

import dataclasses
import itertools
import re
import reprlib
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from splinterjax.core.names import find_column
from splinterjax.tables.files.delimited import ONE_COLUMN, Delimited, as_arff, read_utf8
from splinterjax.tables.files.errors import TableError, naming
from splinterjax.tables.files.numbers import NUMBER, Column, Decimal, is_text
from splinterjax.tables.files.stored import (
    WORKBOOKS,
    is_stored,
    read_sheet,
    read_stored,
    unique_names,
)

_SHAPE_LINES = 25


class PrivateTable(NamedTuple):
    """A table's cells, and two exact counts that only its owner may see.

    Attributes:
        cells: Columns with unique names. Each holds trimmed strings, with null for an empty cell,
            or keeps its stored type. One row can change a frame's types, so they are not public.
        ragged_rows: How many rows were dropped for having another number of cells.
        damaged_cells: How many cells hold U+FFFD, which stands for bytes that were not text.
    """

    cells: pa.Table
    ragged_rows: int
    damaged_cells: int


def _dialect(line: str, allows_spaces: bool) -> tuple[str, bool]:
    """The separator that one line shows, and whether spaces follow it."""
    bare = re.sub('"[^"]*"', "x", line.strip(" \r\n"))
    # Commas also occur inside names and numbers, so they count for less.
    best = max("\t;|,", key=lambda mark: bare.count(mark) * (1 if mark == "," else 3))
    if best in bare:
        return best, bare.count(f"{best} ") == bare.count(best)
    return " " if allows_spaces and " " in bare else ONE_COLUMN, False


def _used_width(cells: list[str], text: Delimited) -> int:
    """A sheet is as wide as its widest row, which is private, so only filled cells count."""
    filled = [place + 1 for place, cell in enumerate(cells) if cell.strip()]
    return max(filled, default=1) if text.is_sheet else len(cells)


def _unnamed_shape(text: Delimited, skip: int, allows_spaces: bool) -> tuple[Delimited, int]:
    """The separator and width of most of the first lines, which one odd row cannot overrule."""
    lines = list(itertools.islice(filter(str.strip, text.lines(skip)), _SHAPE_LINES))
    if not text.is_sheet and lines:
        separator, is_padded = statistics.mode(_dialect(line, allows_spaces) for line in lines)
        text = dataclasses.replace(text, separator=separator, is_padded=is_padded)
    alone = (dataclasses.replace(text, data=line.encode()) for line in lines)
    widths = [_used_width(cells, text) for each in alone for _, cells in each.records()]
    if not widths:
        raise ValueError("it has neither a header nor rows.")
    return text, statistics.mode(widths)


def _read_header(
    text: Delimited, skip: int, is_sure: bool, allows_spaces: bool
) -> tuple[Delimited, list[str], int]:
    """The text with its separator, the names, and the count of lines above the rows."""
    filled = (pair for pair in enumerate(text.lines(skip), skip + 1) if pair[1].strip(",; \t\r\n"))
    number, line = next(filled, (0, ""))
    if not number:
        raise ValueError("it has no header.")
    if "\ufffd" in line or "\0" in line:
        raise TableError(f"line {number} holds bytes that are not text.", "encoding")
    if re.fullmatch(r"sep=.\s*", line):  # Excel's way to state the separator
        return _read_header(text, number, is_sure, allows_spaces)
    if not text.is_sheet:
        separator, is_padded = _dialect(line, allows_spaces and is_sure)
        text = dataclasses.replace(text, separator=separator, is_padded=is_padded)
    # A name may hold a line break, but an unclosed quote would make names of rows.
    is_long = (is_sure or text.is_sheet) and line.count('"') % 2
    first = (
        text if is_long else dataclasses.replace(text, data=b"\n" * (number - 1) + line.encode())
    )
    try:
        _, cells = next(first.records(number - 1, strict=True), (0, [""]))
    except ValueError as error:
        raise TableError(str(error), "header", "skip") from None
    last = number + sum(len(re.findall(r"\r\n?|\n", cell)) for cell in cells)
    names = [cell.strip() for cell in cells[: _used_width(cells, text)]]
    given, shown = list(filter(None, names)), reprlib.repr(line.strip(",; \t\r\n"))
    if not is_sure and len(given) == 1 and (len(names) > 2 or " " in given[0]):
        raise TableError(f"line {number}, {shown}, looks like a title.", "skip", "header")
    if not is_sure and any(map(NUMBER.fullmatch, given)):
        raise TableError(
            f"line {number} holds a number, so it may be a row and not the columns' names, "
            "which are public.",
            "header",
            "skip",
        )
    return text, names[names[0] == "#" and text.separator == " " :], last


def _read_file(
    path: Path, header: bool | None, skip: int, encoding: str | None, decimal: Decimal
) -> tuple[dict[str, Column], int]:
    if path.suffix.lower() in WORKBOOKS:
        text = read_sheet(path, decimal)[0]
    else:
        text = Delimited(read_utf8(path, encoding, private=True)[0])
    suffixes = {suffix.lower() for suffix in path.suffixes}
    allows_spaces = not suffixes & {".csv", ".tsv"}
    if (header is not False or ".arff" in suffixes) and (arff := as_arff(text)):
        text, names, skip = arff
    elif header is False:
        text, width = _unnamed_shape(text, skip, allows_spaces)
        names = [""] * width
    else:
        text, names, skip = _read_header(text, skip, bool(header), allows_spaces)
    width = len(next(text.records())[1]) if text.is_sheet else len(names)
    columns, ragged_rows = text.parse(skip, width)
    return dict(zip(unique_names(names), columns, strict=False)), ragged_rows


def _flat_columns(name: str, column: Column) -> list[tuple[str, Column]]:
    """The column with its text trimmed, or a column for each entry of its vectors."""
    if pa.types.is_fixed_size_list(column.type):
        entries = (
            (f"{name}[{i}]", pc.list_element(column, i)) for i in range(column.type.list_size)
        )
        return [pair for entry in entries for pair in _flat_columns(*entry)]
    if pa.types.is_nested(column.type):
        raise TableError(
            f"column {name!r} is of type {column.type}, so only its rows could tell its width. "
            "Store vectors as a matrix, or as lists of a fixed size.",
            "ignore",
        )
    if is_text(column):
        column = pc.utf8_trim_whitespace(column)
        column = pc.if_else(pc.equal(column, ""), None, column)
    return [(name, column)]


def read_private(
    source: Any,
    *,
    header: bool | None = None,
    skip: int = 0,
    encoding: str | None = None,
    ignore: Sequence[str] = (),
    decimal: Decimal = "point",
) -> PrivateTable:
    """Read a table's cells without guessing anything from its rows.

    Args:
        source: A path, a pandas or Polars frame, an Arrow table, a matrix or a dict of columns.
        header: Whether a file's first line holds the names. By default it does, but it is refused
            if it looks like a title or a row. With no header, the separator and the number of
            columns are public, and are those of most of the first 25 lines.
        skip: How many lines above the header to pass over.
        encoding: That of text with no byte-order mark. The default is UTF-8.
        ignore: Columns to leave out, by name or position.
        decimal: The mark with which the cells will be parsed. A number that is stored in a
            workbook, or among Python's objects, becomes text with this mark.

    Returns:
        The cells, and counts of what could not be read.

    Raises:
        TableError: If the file, its header or an option is at fault. A row never is.

    >>> read_private({"age": [39, "n/a", None]}).cells.to_pydict()
    {'age': ['39', 'n/a', None]}
    """
    with naming(source):
        if is_stored(source):
            columns, ragged_rows = read_stored(source, decimal), 0
        else:
            columns, ragged_rows = _read_file(Path(source), header, skip, encoding, decimal)
        names = list(columns)
        ignored = {names[find_column(column, names)] for column in ignore}
        pairs = [
            p for name in names if name not in ignored for p in _flat_columns(name, columns[name])
        ]
        if not pairs:
            raise ValueError("it has no columns left.")
    cells = pa.table([column for _, column in pairs], unique_names(name for name, _ in pairs))
    texts = filter(is_text, cells.columns)
    damaged = [pc.sum(pc.match_substring(text, "\ufffd"), min_count=0).as_py() for text in texts]
    return PrivateTable(cells, ragged_rows, int(np.sum(damaged)))
