"""The ordinary reading of a table, in which every line from the header on is a row or an error."""

import contextlib
import functools
import itertools
import re
import reprlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from splinterjax.core.names import counted, find_column
from splinterjax.tables.files.delimited import Delimited, as_arff, read_utf8
from splinterjax.tables.files.errors import TableError, naming
from splinterjax.tables.files.layout import MISSING, Layout, find_layout
from splinterjax.tables.files.numbers import MARKS, NUMBER, Column, Decimal, is_text, parse_numbers
from splinterjax.tables.files.stored import (
    WORKBOOKS,
    is_stored,
    read_sheet,
    read_stored,
    unique_names,
)

_LEAST_THREADED_ROWS = 10_000
_OTHER_TYPES = pa.bool_(), pa.date32(), pa.timestamp("us"), pa.timestamp("us", "UTC")


class Cells(NamedTuple):
    """A table whose text has not been given types yet."""

    columns: dict[str, Column]
    layout: Layout | None  # of a text file or workbook
    notes: list[str]

    def place(self, row: int) -> str:
        """Where the user finds a row."""
        if self.layout is None:
            return f"row {row + 1}"
        text = self.layout.text
        line, _ = next(itertools.islice(text.records(self.layout.first_line - 1), row, None))
        if text.is_sheet:  # a line break inside a cell starts no row
            line = 1 + sum(
                each.endswith("\r\n") for each in itertools.islice(text.lines(), line - 1)
            )
        return f"line {line}"

    def describe(self, name: str, row: int | np.integer) -> str:
        """For example "line 3 holds 'u' in column 'kind'"."""
        cell = self.columns[name][int(row)].as_py()
        shown = reprlib.repr(cell if isinstance(cell, list) else str(cell).strip())
        shown = "nothing" if cell is None else shown
        return f"{self.place(int(row))} holds {shown} in column {name!r}"


def _read_rows(layout: Layout) -> tuple[dict[str, Column], list[str]]:
    """The columns that have a name or a cell, and a note of rows that take several lines."""
    text, skip, width = layout.text, layout.first_line - 1, len(layout.names)
    columns, ragged_rows = text.parse(skip, width)
    # Arrow lets an unclosed quote take in the rest of the file. Python's parser names its line.
    breaks = (pc.any(pc.match_substring_regex(column, "[\r\n]")).as_py() for column in columns)
    long_rows = []
    if ragged_rows or (text.has_quotes and any(breaks)):
        for line, cells in text.records(skip, strict=True):
            if len(cells) < width or any(map(str.strip, cells[width:])):
                raise ValueError(f"line {line} has {counted(len(cells), 'cell')}, not {width}.")
            long_rows += [line] if re.search("[\r\n]", "".join(cells)) else []
    if ragged_rows:  # they only end in spare separators, which Arrow cannot pass over
        rows = [cells for _, cells in text.records(skip)]
        columns = [pa.array([row[c] or None for row in rows], pa.string()) for c in range(width)]
    pairs = zip(layout.names, columns, strict=True)
    kept = [(name, column) for name, column in pairs if name or column.null_count < len(column)]
    names = unique_names(name for name, _ in kept)
    # Two stray quotes make one cell of the rows between them, which only the user can tell.
    notes = [
        f"line breaks in {counted(len(long_rows), 'row')}, from line {n}" for n in long_rows[:1]
    ]
    return dict(zip(names, (column for _, column in kept), strict=True)), notes


@contextlib.contextmanager
def opened(
    source: Any, header: bool | None, decimal: Decimal | None, skip: int, encoding: str | None
) -> Iterator[Cells]:
    """The cells of any source. Errors in their use name the sheet, where there are several."""
    if is_stored(source):
        yield Cells(read_stored(source, decimal or "point"), None, [])
        return
    if Path(source).suffix.lower() in WORKBOOKS:
        text, sheet, sheets = read_sheet(Path(source), decimal or "point")
        notes = [f"sheet {sheet!r}" + (f" of {sheets}" if sheets > 1 else "")]
    else:
        data, encoding = read_utf8(Path(source), encoding)
        text, sheets = Delimited(data), 1
        notes = [] if encoding == "utf-8" else [f"decoded as {encoding}"]
    try:
        if arff := as_arff(text):
            layout = Layout(arff[0], arff[1], arff[2], arff[2] + 1)
        else:
            layout = find_layout(text, header, decimal, skip)
        top = layout.header_line or layout.first_line
        found = [f"header on line {top}" if layout.header_line else "no header"]
        found += [f"skipped {counted(top - 1, 'line')} above the table"] if top > 1 else []
        columns, breaks = _read_rows(layout)
        yield Cells(columns, layout, [*notes, *(["ARFF"] if arff else found), *breaks])
    except ValueError as error:
        where = f" This is {notes[0]}; only the first is read." if sheets > 1 else ""
        raise TableError(f"{error}{where}", *getattr(error, "options", ())) from None


def _holds(column: Column, letter: str) -> np.ndarray:
    return np.asarray(pc.match_substring(column, letter).fill_null(False))


def _find_decimal(cells: Cells, names: Sequence[str]) -> Decimal:
    """The mark that most cells show. A cell that it might misread is an error."""
    text = cells.layout.text if cells.layout else None

    def occurs(mark: str) -> bool:
        if text and (
            mark.encode() not in text.data or (mark == text.separator and not text.has_quotes)
        ):
            return False
        return any(_holds(cells.columns[name], mark).any() for name in names)

    # Without commas, 1.234 is likely to be over a thousand only where semicolons part the columns.
    has_commas = occurs(",")
    if not has_commas and not (text and text.separator == ";" and occurs(".")):
        return "point"
    if not (has_commas and occurs(".")):
        only, other = reversed(MARKS) if has_commas else MARKS
        for first in (cells.columns[name][:100] for name in names):
            if (np.isnan(parse_numbers(first, other)) > np.isnan(parse_numbers(first, only))).any():
                return only
    values = {mark: [parse_numbers(cells.columns[name], mark) for name in names] for mark in MARKS}
    point, comma = np.array(values["point"]), np.array(values["comma"])
    proof = {"point": np.isnan(comma) > np.isnan(point), "comma": np.isnan(point) > np.isnan(comma)}
    decimal: Decimal = "comma" if proof["comma"].sum() > proof["point"].sum() else "point"
    has_groups = np.array([_holds(cells.columns[name], MARKS[decimal][1]) for name in names])
    # 1,234 and 1.234 are numbers under either mark.
    doubtful, chosen = abs(point - comma) > 0, np.array(values[decimal])
    if (has_groups & proof[decimal]).any():  # such as 1,234.5, so this file does set off thousands
        return decimal
    if proof[decimal].any():
        doubtful &= has_groups
        has_fractions = (chosen > np.floor(chosen)).any(axis=1)
        doubtful &= (has_fractions | (doubtful.sum(axis=1) == 1))[:, None]
    if doubtful.any():
        row, place = np.argwhere(doubtful.T)[0]
        found = cells.describe(names[place], row)
        raise TableError(f"{found}, where the mark may or may not set off thousands.", "decimal")
    return decimal


def parse_text_columns(
    cells: Cells, names: Sequence[str], decimal: Decimal | None, booleans: bool = False
) -> tuple[dict[str, np.ndarray], Decimal]:
    """The numbers in columns of text, read with one decimal mark, and that mark."""
    mark = decimal or _find_decimal(cells, names)
    columns = [cells.columns[name] for name in names]
    parse = functools.partial(parse_numbers, decimal=mark, booleans=booleans)
    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        is_long = bool(columns) and len(columns[0]) > _LEAST_THREADED_ROWS
        values = pool.map(parse, columns) if is_long else map(parse, columns)
        return dict(zip(names, values, strict=True)), mark


def _typed(column: Column) -> Column:
    """Text that is not numeric, as booleans, dates or timestamps if every cell is one."""
    for kind in _OTHER_TYPES:
        with contextlib.suppress(pa.ArrowInvalid):
            column.slice(0, 64).cast(kind)  # failing on every cell would be slow
            return column.cast(kind)
    return column


def read_columns(
    source: Any,
    *,
    ignore: Sequence[str] = (),
    header: bool | None = None,
    decimal: Decimal | None = None,
    skip: int = 0,
    encoding: str | None = None,
) -> pa.Table:
    """Read a table into typed columns. The types come from the rows, so this is not private.

    Args:
        source: A path, a pandas or Polars frame, an Arrow table, a matrix or a dict of columns.
        ignore: Columns to leave out, by name or position.
        header: Whether a line names the columns. By default the first lines show it.
        decimal: The decimal mark, "point" or "comma". By default the cells show it.
        skip: How many lines to pass over. Titles that are plainly so are passed over anyway.
        encoding: That of text with no byte-order mark. The default is UTF-8, or else Windows-1252.

    Returns:
        Columns with unique names. Text becomes float64, booleans, or ISO dates or timestamps, where
        every cell is of that kind or is missing. Other text is trimmed, and null if empty.

    Raises:
        TableError: If the file is damaged or can be read in two ways. It names the line.

    >>> read_columns({"x": ["1,5", "NA"], "kind": ["u", ""]}).to_pydict()
    {'x': [1.5, None], 'kind': ['u', None]}
    """
    with naming(source), opened(source, header, decimal, skip, encoding) as cells:
        columns = dict(cells.columns)
        for name in ignore:
            columns.pop(list(cells.columns)[find_column(name, list(cells.columns))], None)
        numeric = []
        for name in [name for name, column in columns.items() if is_text(column)]:
            text = pc.utf8_trim_whitespace(columns[name])
            present = pc.if_else(pc.is_in(text, pa.array(MISSING)), None, text)
            is_number = pc.match_substring_regex(present, f"^({NUMBER.pattern})$")
            is_code = pc.match_substring_regex(present, r"^0\d+$")  # a number would lose its zeros
            if pc.all(pc.and_not(is_number, is_code)).as_py():
                numeric.append(name)
            elif present.null_count == len(present) or is_text(present := _typed(present)):
                present = pc.if_else(pc.equal(text, ""), None, text)  # NA may be a category
            columns[name] = present
        numbers, mark = parse_text_columns(cells, numeric, decimal)
        for name, values in numbers.items():
            if (bad := np.isnan(values) & np.asarray(columns[name].is_valid())).any():
                found = cells.describe(name, bad.argmax())
                raise TableError(f"{found}, which is no number with a decimal {mark}.", "decimal")
            columns[name] = pa.array(values, from_pandas=True)
    return pa.table(columns)
