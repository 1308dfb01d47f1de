"""Telling titles, the header and the data apart, from a table's first rows."""

import itertools
import statistics
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from splinterjax.cli.tables.numbers import any_number, is_name, is_numeric

Row = tuple[int, list[str]]  # the line on which it starts, and its cells

_SAMPLE_ROWS = 200
_SAMPLE_CELLS = 10_000
_LONG_ROWS = 6  # rows still taken once the sample has its cells


class Layout(NamedTuple):
    """Where the table lies among the rows and cells."""

    header_line: int | None
    start: int  # the first row of data, as an index into the sample
    names: dict[int, str]  # of the places that hold a column
    has_row_names: bool


def is_empty(cells: list[str]) -> bool:
    """Spreadsheets save empty rows as bare separators. A lone "" is pandas' missing value."""
    return cells != [""] and not any(map(str.strip, cells))


def take_sample(rows: Iterable[Row]) -> list[Row]:
    """The first rows that are not empty, and few of them if they are long."""
    sample, cells, rows = [], 0, (row for row in rows if not is_empty(row[1]))
    for row in itertools.islice(rows, _SAMPLE_ROWS):
        sample.append(row)
        if (cells := cells + len(row[1])) > _SAMPLE_CELLS:
            return sample + list(itertools.islice(rows, _LONG_ROWS))
    return sample


def sure_data(sample: list[Row]) -> list[list[str]]:
    """The later half of the rows with numbers, which lie below any title, at their usual width."""
    numbered = [cells for _, cells in sample if any(map(is_numeric, cells))]
    later = numbered[len(numbered) // 2 :]
    width = statistics.mode(map(len, later)) if later else 0
    return [cells for cells in later if len(cells) == width]


def doubt(row: Row, reason: str) -> ValueError:
    """The error for a line that may or may not be the header."""
    return ValueError(
        f"line {row[0]} may or may not be a header: {reason}. Give --header or --no-header."
    )


class _Shape:
    """What a row of data looks like."""

    def __init__(self, data: list[list[str]]) -> None:
        self.columns = list(zip(*data, strict=True))
        self.width = len(self.columns)
        self.filled = [c for c, cells in enumerate(self.columns) if _mostly(map(str.strip, cells))]
        self.numeric = [c for c in self.filled if _mostly(map(is_numeric, self.columns[c]))]

    def padded(self, cells: list[str]) -> list[str]:
        return [cell.strip() for cell in cells] + [""] * (self.width - len(cells))

    def is_full(self, cells: list[str]) -> bool:
        """Whether every column is filled. pandas leaves the first one of a header empty."""
        cells = self.padded(cells)
        return all(cells[place] for place in self.filled[1:] or self.filled)

    def has(self, kind: Callable[[str], bool], cells: list[str]) -> bool:
        """Whether a numeric column holds that kind of cell."""
        cells = self.padded(cells)
        return any(kind(cells[place]) for place in self.numeric)

    def is_names(self, cells: list[str]) -> bool:
        return self.has(is_name, cells) and not self.has(is_numeric, cells)

    def is_comment(self, cells: list[str]) -> bool:
        """Whether a row starts with "# ", unless that is just a text before its numbers."""
        is_text = 0 not in self.numeric and self.is_full(cells) and self.has(is_numeric, cells)
        return cells[0].startswith("# ") and not is_text

    def is_partial(self, cells: list[str]) -> bool:
        """Whether a row has numbers where the data has them, and no words there."""
        is_data = self.has(is_numeric, cells) and not self.has(is_name, cells)
        return is_data and not self.is_comment(cells)

    def values(self, place: int) -> np.ndarray:
        return np.array([any_number(cell) for cell in self.columns[place]])

    def has_fractions(self, place: int) -> bool:
        return bool((self.values(place) > np.floor(self.values(place))).any())

    def is_numbering(self, cells: list[str]) -> bool:
        """Whether these numbers may name columns: 0, 1, 2..., years, or steps above fractions."""
        padded = self.padded(cells)
        cells = [padded[place] for place in self.numeric if padded[place]]
        if not cells or not all(cell.isdecimal() for cell in cells):
            return False
        numbers = [int(cell) for cell in cells]
        above_fractions = all(map(self.has_fractions, self.numeric[-len(cells) :]))
        if len(numbers) == 1:
            return numbers == [0] and above_fractions
        are_years = numbers[0] >= 1800 and numbers[-1] <= 2100
        is_rising = numbers == sorted(set(numbers))
        return numbers == list(range(len(cells))) or (is_rising and (are_years or above_fractions))


def _mostly(flags: Iterable[object]) -> bool:
    votes = list(map(bool, flags))
    return 2 * sum(votes) >= len(votes)


def _is_title(row: Row, below: Row | None, shape: _Shape) -> bool:
    """Whether a row is too narrow for the table, or stands apart above another row of names."""
    if shape.is_comment(row[1]) or not shape.is_full(row[1]):
        return True
    if below is None or not (shape.is_full(below[1]) and shape.is_names(below[1])):
        return False
    stands_apart = below[0] > row[0] + 1 or len(row[1]) > len(below[1]) == shape.width
    return stands_apart and any(map(is_name, row[1]))


def _is_header(row: Row, shape: _Shape, is_alone: bool) -> bool:
    """Whether the first full row is a header."""
    cells = row[1]
    if shape.is_names(cells):
        return True
    if shape.has(is_name, cells) or not shape.has(is_numeric, cells):
        raise doubt(row, "it is neither all names nor all numbers")
    if is_alone or not shape.is_numbering(cells):
        return False
    if shape.padded(cells)[shape.filled[0]]:
        raise doubt(row, "its numbers may be the columns' names")
    return True  # as pandas writes it, above an index


def _header_above(row: Row, shape: _Shape, header: bool | None) -> list[str] | None:
    """The names in the last title, if it is a header after all: NumPy's, R's or one with gaps."""
    cells = row[1]
    if shape.is_comment(cells):
        cells = [cells[0].removeprefix("# "), *cells[1:]]
        return cells if header or (len(cells) == shape.width and shape.is_names(cells)) else None
    count = sum(map(bool, map(str.strip, cells)))
    if count == 1 and shape.width > 2:
        return None
    is_index = not shape.has_fractions(0) and not (np.diff(shape.values(0)) <= 0).any()
    if count == len(cells) == shape.width - 1 and is_index and (header or count > 1):
        return ["", *cells]
    if not header:
        raise doubt(row, f"it names {count} of the {shape.width} columns below it")
    return cells


def find_layout(sample: list[Row], header: bool | None) -> Layout:
    """Place the header, if there is one. Only rows above it, or above the data, are set aside."""
    if not (data := sure_data(sample)):
        raise ValueError("its first lines hold no rows of numbers.")
    shape = _Shape(data)
    pairs = enumerate(itertools.zip_longest(sample, sample[1:]))
    start = next((index for index, pair in pairs if not _is_title(*pair, shape)), len(sample) - 1)
    first, titles, line = sample[start], None, None

    if header is None:
        is_header = _is_header(first, shape, is_alone=start == len(sample) - 1)
    else:
        is_header = header and (shape.has(is_name, first[1]) or shape.is_numbering(first[1]))
    if not is_header:
        # Rows of data with gaps look like titles, and must be refused rather than set aside.
        start = next((i for i in range(start) if shape.is_partial(sample[i][1])), start)
        if start and header is not False:
            titles, line = _header_above(sample[start - 1], shape, header), sample[start - 1][0]
    if titles is None and (is_header or header):
        (line, titles), start = sample[start], start + 1

    named = shape.padded(titles or [])
    rows = [shape.padded(cells) for _, cells in sample[start:]]
    places = [
        place
        for place, name in enumerate(named)
        if name or any(cells[place] for cells in rows if place < shape.width)
    ]
    names = {place: named[place] or str(index) for index, place in enumerate(places)}
    is_unnamed = titles is not None and bool(places) and named[places[0]] in ("", "Unnamed: 0")
    has_row_names = is_unnamed and not shape.has_fractions(places[0])
    if has_row_names:
        names[places[0]] = "Unnamed: 0"
    return Layout(line if titles else None, start, names, has_row_names)
