"""The ordinary reading of a table, in which every line from the header on is a row or an error."""

import contextlib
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
from splinterjax.tables.files import sources, spelling
from splinterjax.tables.files.decoding import TableError, naming
from splinterjax.tables.files.layout import TextLayout, arff_layout, find_layout
from splinterjax.tables.files.spelling import ArrowColumn, DecimalMark, matches, parse_numbers

_LEAST_THREADED_ROWS = 10_000
_OTHER_TYPES = pa.bool_(), pa.date32(), pa.timestamp("us"), pa.timestamp("us", "UTC")


class Cells(NamedTuple):
    """A table whose text has not been given types yet."""

    columns: dict[str, ArrowColumn]
    layout: TextLayout | None  # of a text file or workbook
    notes: list[str]

    def place(self, row: int) -> str:
        """Where the user finds a row."""
        if self.layout is None:
            return f"row {row + 1}"
        text = self.layout.text
        line, _ = next(itertools.islice(text.records(self.layout.lines_above), row, None))
        if text.sheet_width:  # a line break inside a cell starts no row
            line -= sum(each[-2:] != "\r\n" for each in itertools.islice(text.lines(), line - 1))
        return f"line {line}"

    def describe(self, name: str, row: int | np.integer) -> str:
        """For example "line 3 holds 'u' in column 'kind'"."""
        cell = self.columns[name][int(row)].as_py()
        shown = reprlib.repr(cell if isinstance(cell, list) else str(cell).strip())
        shown = "nothing" if cell is None else shown
        return f"{self.place(int(row))} holds {shown} in column {name!r}"


def _read_rows(layout: TextLayout, notes: list[str]) -> Cells:
    """The columns that have a name or a cell."""
    text, skip, width = layout.text, layout.lines_above, len(layout.names)
    columns, ragged_rows = text.parse(skip, width)
    # Arrow lets an unclosed quote take in the rest of the file. Python's parser names its line.
    if ragged_rows or (b'"' in text.data and any(matches(c, "[\r\n]").any() for c in columns)):
        broken = []
        for line, cells in text.records(skip, strict=True):
            if len(cells) < width or any(map(str.strip, cells[width:])):
                raise ValueError(f"line {line} has {counted(len(cells), 'cell')}, not {width}.")
            broken += [line] if re.search("[\r\n]", "".join(cells)) else []
        if broken:  # two stray quotes make one cell of several rows, which only the user can tell
            notes = [*notes, f"line breaks in {counted(len(broken), 'row')}, from line {broken[0]}"]
    if ragged_rows:  # they only end in spare separators, which Arrow cannot pass over
        rows = [cells for _, cells in text.records(skip)]
        columns = [pa.array([row[c] or None for row in rows], pa.string()) for c in range(width)]
    kept = [c for c in range(width) if layout.names[c] or columns[c].null_count < len(columns[c])]
    names = sources.unique_names(layout.names[c] for c in kept)
    return Cells({name: columns[c] for name, c in zip(names, kept, strict=True)}, layout, notes)


@contextlib.contextmanager
def opened(
    source: Any, header: bool | None, decimal: DecimalMark | None, skip: int, encoding: str | None
) -> Iterator[Cells]:
    """The cells of any source. Errors in their use name the sheet, where there are several."""
    if sources.is_stored(source):
        yield Cells(sources.read_stored(source, decimal or "point"), None, [])
        return
    with sources.opened_text(Path(source), encoding, decimal or "point") as (text, notes):
        if layout := arff_layout(text):
            notes.append("ARFF")
        else:
            layout = find_layout(text.skipping(skip), header, decimal)
            above = layout.header_line - 1 if layout.header_line else layout.lines_above
            notes.append(f"header on line {above + 1}" if layout.header_line else "no header")
            notes += [f"skipped {counted(above, 'line')} above the table"] if above else []
        yield _read_rows(layout, notes)


def _find_decimal(cells: Cells, names: Sequence[str]) -> DecimalMark:
    """The mark that most cells show. A cell that it might misread is an error."""
    columns, text = [cells.columns[name] for name in names], cells.layout and cells.layout.text

    def occurs(mark: str) -> bool:
        if text and mark == text.separator and b'"' not in text.data:
            return False
        may_occur = not text or mark.encode() in text.data
        return may_occur and any(matches(column, f"[{mark}]").any() for column in columns)

    def numbers(mark: DecimalMark, rows: int | None = None) -> np.ndarray:
        return np.array([parse_numbers(column[:rows], mark) for column in columns])

    # Without commas, 1.234 is likely to be over a thousand only where semicolons part the columns.
    has_commas = occurs(",")
    if not has_commas and not (text and text.separator == ";" and occurs(".")):
        return "point"
    if not (has_commas and occurs(".")):  # then one cell settles it, so try a few
        only, other = reversed(spelling.MARKS) if has_commas else spelling.MARKS
        if (np.isnan(numbers(other, 100)) > np.isnan(numbers(only, 100))).any():
            return only
    point, comma = numbers("point"), numbers("comma")
    proof = {"point": np.isnan(comma) > np.isnan(point), "comma": np.isnan(point) > np.isnan(comma)}
    decimal: DecimalMark = "comma" if proof["comma"].sum() > proof["point"].sum() else "point"
    has_groups = np.array([matches(c, f"[{spelling.MARKS[decimal][1]}]") for c in columns])
    if (has_groups & proof[decimal]).any():  # such as 1,234.5, so this file does set off thousands
        return decimal
    doubtful = abs(point - comma) > 0  # 1,234 and 1.234 are numbers under either mark
    if proof[decimal].any():
        doubtful &= has_groups
        has_fractions = ((comma if decimal == "comma" else point) % 1 > 0).any(axis=1)
        doubtful &= (has_fractions | (doubtful.sum(axis=1) == 1))[:, None]
    if doubtful.any():
        row, place = np.argwhere(doubtful.T)[0]
        found = cells.describe(names[place], row)
        raise TableError(f"{found}, where the mark may or may not set off thousands.", "decimal")
    return decimal


def parse_text_columns(
    cells: Cells, names: Sequence[str], decimal: DecimalMark | None
) -> tuple[dict[str, np.ndarray], DecimalMark]:
    """The numbers in columns of text, read with one decimal mark, and that mark.

    True and false count as 1 and 0. A number that is written with the other mark is an error.
    """
    mark = decimal or _find_decimal(cells, names)

    def parse(name: str) -> np.ndarray:
        column = cells.columns[name]
        values = parse_numbers(column, mark, booleans=True)
        if len(rows := np.flatnonzero(np.isnan(values))):
            others = parse_numbers(column.take(rows), "comma" if mark == "point" else "point")
            if len(rows := rows[~np.isnan(others)]):
                found = cells.describe(name, rows[0])
                raise TableError(f"{found}, but the file's decimal mark is a {mark}.", "decimal")
        return values

    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        is_long = bool(names) and len(cells.columns[names[0]]) > _LEAST_THREADED_ROWS
        return dict(zip(names, (pool.map if is_long else map)(parse, names), strict=True)), mark


def _typed(text: ArrowColumn) -> ArrowColumn | None:
    """Booleans, dates or timestamps if every cell is one, or else text. Numbers give None."""
    present = pc.if_else(pc.is_in(text, pa.array(spelling.MISSING)), None, text)
    if present.null_count == len(present):
        return text
    is_number = pc.match_substring_regex(present, f"^({spelling.NUMBER.pattern})$")
    is_code = pc.match_substring_regex(present, r"^0\d+$")  # a number would lose its zeros
    if pc.all(pc.and_not(is_number, is_code)).as_py():
        return None
    for kind in _OTHER_TYPES:
        with contextlib.suppress(pa.ArrowInvalid):
            present[:64].cast(kind)  # failing on every cell would be slow
            return present.cast(kind)
    return text  # in which NA may be a category


def read_columns(
    source: Any,
    *,
    ignore: Sequence[str] = (),
    header: bool | None = None,
    decimal: DecimalMark | None = None,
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
        ignored = {find_column(column, list(cells.columns)) for column in ignore}
        columns = {
            name: _typed(spelling.trimmed(column)) if spelling.is_text(column) else column
            for place, (name, column) in enumerate(cells.columns.items())
            if place not in ignored
        }
        numeric = [name for name, column in columns.items() if column is None]
        for name, values in parse_text_columns(cells, numeric, decimal)[0].items():
            columns[name] = pa.array(values, from_pandas=True)
    return pa.table(columns)
