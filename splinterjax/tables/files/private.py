"""Reading a table for a private fit: no row changes how another is read, or raises an error."""

import itertools
import re
import reprlib
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from splinterjax.core.names import find_column
from splinterjax.tables.files import sources
from splinterjax.tables.files.decoding import TableError, naming
from splinterjax.tables.files.delimited import Delimited
from splinterjax.tables.files.layout import TextLayout, arff_layout, find_separator
from splinterjax.tables.files.spelling import NUMBER, ArrowColumn, DecimalMark, is_text, trimmed

_SHAPE_LINES = 25
_EMPTY = ",; \t\r\n"  # all that the line of an empty row holds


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


def _width(cells: list[str], text: Delimited) -> int:
    """A sheet is as wide as its widest row, which is private, so only filled cells count."""
    filled = [place + 1 for place, cell in enumerate(cells) if cell.strip()]
    return max(filled, default=1) if text.sheet_width else len(cells)


def _unnamed_layout(text: Delimited, allows_spaces: bool) -> TextLayout:
    """The separator and width of most of the first lines, which one odd row cannot overrule."""
    lines = list(itertools.islice(filter(str.strip, text.lines()), _SHAPE_LINES))
    if lines and not text.sheet_width:
        text = text.parted_by(statistics.mode(find_separator(x, allows_spaces) for x in lines))
    alone = (Delimited(line.encode()).parted_by(text.separator) for line in lines)
    if not (widths := [_width(cells, text) for each in alone for _, cells in each.records()]):
        raise ValueError("it has neither a header nor rows.")
    return TextLayout(text, [""] * statistics.mode(widths), None, 0)


def _named_layout(text: Delimited, is_sure: bool, allows_spaces: bool) -> TextLayout:
    """The separator and names of the first line. Unless it `is_sure` to be the header, a line that
    may be a title or a row is refused."""
    filled = (pair for pair in enumerate(text.lines(), 1) if pair[1].strip(_EMPTY))
    number, line = next(filled, (0, ""))
    if not number:
        raise ValueError("it has no header.")
    if "\ufffd" in line or "\0" in line:
        raise TableError(f"line {number} holds bytes that are not text.", "encoding")
    if re.fullmatch(r"sep=.\s*", line):  # Excel's way to state the separator
        return _named_layout(text.skipping(number), is_sure, allows_spaces)
    if not text.sheet_width:
        text = text.parted_by(find_separator(line, allows_spaces and is_sure))
    # A name may hold a line break, but an unclosed quote would make names of rows.
    is_long = (is_sure or text.sheet_width) and line.count('"') % 2
    alone = Delimited(b"\n" * (number - 1) + line.encode()).parted_by(text.separator)
    try:
        _, cells = next((text if is_long else alone).records(number - 1, strict=True), (0, [""]))
    except ValueError as error:
        raise TableError(str(error), "header", "skip") from None
    names = [cell.strip() for cell in cells[: _width(cells, text)]]
    given, shown = list(filter(None, names)), reprlib.repr(line.strip(_EMPTY))
    is_title = len(given) == 1 and (len(names) > 2 or " " in given[0])
    # A title, or the names of groups, would silently cut off a sheet's later columns.
    is_title |= bool(text.sheet_width) and (len(given) == 1 or "" in names[-len(given) :])
    if is_title and not is_sure:
        raise TableError(f"line {number}, {shown}, looks like a title.", "skip", "header")
    if not is_sure and any(map(NUMBER.fullmatch, given)):
        doubt = "holds a number, so it may be a row and not the columns' names, which are public"
        raise TableError(f"line {number} {doubt}.", "header", "skip")
    names = names[1:] if names[0] == "#" and text.separator == " " else names  # as NumPy writes
    breaks = sum(len(re.findall(r"\r\n?|\n", cell)) for cell in cells)
    return TextLayout(text, names, number, number + breaks)


def _find_layout(text: Delimited, path: Path, header: bool | None, skip: int) -> TextLayout:
    suffixes = {suffix.lower() for suffix in path.suffixes}
    allows_spaces = not suffixes & {".csv", ".tsv"}
    if (header is not False or ".arff" in suffixes) and (layout := arff_layout(text)):
        return layout
    if header is False:
        return _unnamed_layout(text.skipping(skip), allows_spaces)
    return _named_layout(text.skipping(skip), bool(header), allows_spaces)


def _flattened(name: str, column: ArrowColumn) -> Iterator[tuple[str, ArrowColumn]]:
    """The column with its text trimmed, or a column for each entry of its vectors."""
    if pa.types.is_fixed_size_list(column.type):
        for place in range(column.type.list_size):
            yield from _flattened(f"{name}[{place}]", pc.list_element(column, place))
    elif pa.types.is_nested(column.type):
        raise TableError(
            f"column {name!r} is of type {column.type}, so only its rows could tell its width. "
            "Store vectors as a matrix, or as lists of a fixed size.",
            "ignore",
        )
    else:
        yield name, trimmed(column) if is_text(column) else column


def read_private(
    source: Any,
    *,
    header: bool | None = None,
    skip: int = 0,
    encoding: str | None = None,
    ignore: Sequence[str] = (),
    decimal: DecimalMark = "point",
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
        if sources.is_stored(source):
            columns, ragged_rows = sources.read_stored(source, decimal), 0
        else:
            with sources.opened_text(Path(source), encoding, decimal, private=True) as (text, _):
                layout = _find_layout(text, Path(source), header, skip)
            parsed, ragged_rows = layout.text.parse(layout.lines_above, len(layout.names))
            columns = dict(zip(sources.unique_names(layout.names), parsed, strict=True))
        ignored = {find_column(column, list(columns)) for column in ignore}
        kept = (pair for place, pair in enumerate(columns.items()) if place not in ignored)
        if not (flat := [each for pair in kept for each in _flattened(*pair)]):
            raise ValueError("it has no columns left.")
    cells = pa.table([column for _, column in flat], sources.unique_names(name for name, _ in flat))
    damaged = (pc.match_substring(x, "\ufffd") for x in filter(is_text, cells.columns))
    return PrivateTable(cells, ragged_rows, sum(pc.sum(each).as_py() or 0 for each in damaged))
