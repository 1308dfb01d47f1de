"""Finding the separator and the header from a table's first lines, for an ordinary reading."""

import dataclasses
import itertools
import re
import statistics
from collections.abc import Iterable
from typing import NamedTuple

import pyarrow.csv

from splinterjax.tables.files.delimited import ONE_COLUMN, Delimited, Record
from splinterjax.tables.files.errors import TableError
from splinterjax.tables.files.numbers import NUMBER, Decimal

VECTOR = re.compile(r"\s*\[\s*[-+]?\.?\d[^]]*]\s*")  # as pandas writes an embedding
MISSING = pyarrow.csv.ConvertOptions().null_values  # such as NA, as Arrow and pandas know them

_SEPARATORS = "\t;|, "  # in order of preference, since commas and spaces also occur inside cells
_HEAD_LINES, _HEAD_LETTERS, _LEAST_LINES = 200, 2**17, 8


class Layout(NamedTuple):
    """Where a table lies in its text."""

    text: Delimited  # with its separator
    names: list[str]  # "" for a column with no name
    header_line: int | None
    first_line: int  # of the rows


def _is_number(cell: str) -> bool:
    cell = cell.strip()
    return bool(NUMBER.fullmatch(cell) or VECTOR.fullmatch(cell)) or cell.lower() in (
        "true",
        "false",
    )


def _is_word(cell: str) -> bool:
    is_missing = cell.strip() in MISSING or re.fullmatch("#.+[!?]", cell)  # such as #DIV/0!
    return any(map(str.isalpha, cell)) and not is_missing and not _is_number(cell)


def _mostly(flags: Iterable[object]) -> bool:
    votes = list(map(bool, flags))
    return 2 * sum(votes) >= len(votes)


def _doubt(line: int, reason: str) -> TableError:
    return TableError(f"line {line} may or may not be a header: {reason}.", "header", "skip")


def _head(text: Delimited, skip: int) -> Delimited:
    """The first lines, and few of them if they are long."""
    lines, letters = ["\n"] * skip, 0
    for count, line in enumerate(itertools.islice(text.lines(skip), _HEAD_LINES), 1):
        lines.append(line)
        if (letters := letters + len(line)) > _HEAD_LETTERS and count >= _LEAST_LINES:
            break
    return dataclasses.replace(text, data="".join(lines).encode())


def _sure_rows(records: list[Record]) -> list[list[str]]:
    """The later half of the records, which lie below any title, at their most common width."""
    rows = [cells for _, cells in records if any(map(_is_number, cells))]
    rows = rows if 4 * len(rows) >= len(records) else [cells for _, cells in records]
    width = statistics.mode(map(len, rows[len(rows) // 2 :]))
    return [cells for cells in rows[len(rows) // 2 :] if len(cells) == width]


def _find_separator(head: Delimited, header: bool | None, decimal: Decimal | None) -> str:
    """The separator that gives the most lines one width, and parts numbers from other cells."""

    def fit(separator: str) -> tuple[bool, bool, float]:
        parted = dataclasses.replace(head, separator=separator, is_padded=True)
        if separator.encode() not in head.data or not (records := list(parted.records())):
            return False, False, 0
        rows = _sure_rows(records)
        agree = [len(cells) == len(rows[0]) for _, cells in records]
        has_numbers = any(any(map(_is_number, cells)) for cells in rows)
        if len(rows[0]) == 1 or (separator == " " and not has_numbers):
            return False, False, 0
        return (
            statistics.fmean(agree[len(agree) // 2 :]) > 0.9,
            has_numbers,
            sum(agree) / len(agree),
        )

    fits = {ONE_COLUMN: (False, False, 0.0)} | {mark: fit(mark) for mark in _SEPARATORS}
    best = max(fits, key=fits.__getitem__)
    # 12,5 is two numbers or one, and only a header or an option can tell.
    lines = [(number, line.strip()) for number, line in enumerate(head.lines(), 1) if line.strip()]
    above = list(itertools.takewhile(lambda line: not _is_number(line[1]), lines))
    below = [line for _, line in lines[len(above) :]]
    if best == ONE_COLUMN or not below or not all(map(_is_number, below)):
        return best
    has_one_name = bool(above) and best not in above[-1][1] and header is not False
    if (best == "," and decimal == "comma") or (has_one_name and header):
        return ONE_COLUMN
    if has_one_name:
        example = next((line for line in below if best in line), "")
        raise _doubt(
            above[-1][0], f"it has one name, so {example!r} is one number, or it is a title"
        )
    return best


class _Pattern:
    """Which cells a row of data fills, and which of them hold numbers."""

    def __init__(self, rows: list[list[str]]) -> None:
        self.columns = list(zip(*rows, strict=True))
        self.width = len(self.columns)
        self.filled = [c for c, cells in enumerate(self.columns) if _mostly(map(str.strip, cells))]
        self.numeric = [c for c in self.filled if _mostly(map(_is_number, self.columns[c]))]

    def is_full(self, cells: list[str]) -> bool:
        """Whether every column is filled. pandas leaves the first one of a header empty."""
        return all(c < len(cells) and cells[c].strip() for c in self.filled[1:] or self.filled)

    def in_numeric(self, cells: list[str]) -> list[str]:
        return [cells[place].strip() for place in self.numeric if place < len(cells)]

    def is_row(self, cells: list[str]) -> bool:
        cells = self.in_numeric(cells)
        return any(map(_is_number, cells)) and not any(map(_is_word, cells))

    def is_names(self, cells: list[str]) -> bool:
        cells = self.in_numeric(cells) if self.numeric else cells
        return any(map(_is_word, cells)) and not any(map(_is_number, cells))

    def is_numbering(self, cells: list[str]) -> bool:
        """Whether these numbers may name columns: 0, 1, 2..., years, or steps above fractions."""
        cells = list(filter(None, self.in_numeric(cells)))
        if not cells or not all(map(str.isdecimal, cells)):
            return False
        numbers, below = list(map(int, cells)), self.numeric[-len(cells) :]
        above_fractions = all(re.search(r"[.,]\d*[1-9]", " ".join(self.columns[c])) for c in below)
        if len(numbers) == 1:
            return numbers == [0] and above_fractions
        are_years = numbers[0] >= 1800 and numbers[-1] <= 2100
        is_rising = numbers == sorted(set(numbers))
        return numbers == list(range(len(cells))) or (is_rising and (are_years or above_fractions))


def _is_title(record: Record, below: Record, pattern: _Pattern) -> bool:
    """Whether a record is too narrow, is a comment, or stands apart above the names."""
    cells = record[1]
    is_comment = cells[0] == "#" or cells[0].startswith("# ")
    is_text = 0 not in pattern.numeric and len(cells) == pattern.width and pattern.is_row(cells)
    if not pattern.is_full(cells) or (is_comment and not is_text):
        return True
    stands_apart = below[0] > record[0] + 1 or len(cells) > len(below[1]) == pattern.width
    above_names = pattern.numeric and pattern.is_full(below[1]) and pattern.is_names(below[1])
    return bool(stands_apart and above_names) and any(map(_is_word, cells))


def _is_header(record: Record, pattern: _Pattern, header: bool | None) -> bool:
    """Whether the first record that is no title holds names."""
    line, cells = record
    if header is not None:
        return header and (not pattern.is_row(cells) or pattern.is_numbering(cells))
    if not pattern.numeric or pattern.is_names(cells):
        return True
    if not pattern.is_row(cells):
        raise _doubt(line, "it is neither all names nor all numbers")
    if pattern.is_numbering(cells) and cells[pattern.filled[0]].strip():
        raise _doubt(line, "its numbers may be the columns' names")
    return pattern.is_numbering(cells)  # as pandas writes them, above an index


def _names_in_title(record: Record, pattern: _Pattern, header: bool | None) -> list[str] | None:
    """The last title, if it is a header after all: NumPy's, R's, or one with gaps."""
    line, cells = record
    if cells[0] == "#" or cells[0].startswith("# "):
        names = [cells[0][2:], *cells[1:]]
        names = names[len(names) > pattern.width and not names[0] :]
        return (
            names if header or (len(names) == pattern.width and pattern.is_names(names)) else None
        )
    count, first = sum(map(bool, map(str.strip, cells))), pattern.columns[0]
    if count == 1 and pattern.width > 2:
        return None
    is_index = len(set(first)) == len(first) and not re.search(r"\d[.,]\d", " ".join(first))
    if count == len(cells) == pattern.width - 1 and is_index and (header or count > 1):
        return ["", *cells]
    if not header:
        raise _doubt(line, f"it names {count} of the {pattern.width} columns below it")
    return cells


def find_layout(text: Delimited, header: bool | None, decimal: Decimal | None, skip: int) -> Layout:
    """Place the header, if there is one. Only lines above it, or above the rows, are set aside."""
    head = _head(text, skip)
    if not text.is_sheet:
        separator = _find_separator(head, header, decimal)
        # Spaces are kept, so that texts stay exact, unless they come before quotes.
        is_padded = f'{separator} "'.encode() in re.sub(rb'"[^"]*"', b'"', head.data)
        text = dataclasses.replace(text, separator=separator, is_padded=is_padded)
    records = list(dataclasses.replace(text, data=head.data).records())
    if not records:
        raise ValueError("it has no rows.")
    pattern = _Pattern(_sure_rows(records))
    pairs = enumerate(itertools.pairwise(records))
    start = next((i for i, pair in pairs if not _is_title(*pair, pattern)), len(records) - 1)

    names, line = None, None
    is_lone_row = header is None and start == len(records) - 1 and pattern.is_row(records[start][1])
    is_header = not is_lone_row and _is_header(records[start], pattern, header)
    if not is_header:
        # Rows with gaps look like titles, and must not be set aside.
        is_row = (pattern.is_row(cells) and cells[0] != "#" for _, cells in records[:start])
        start = next(itertools.compress(itertools.count(), is_row), start)
        if start and header is not False:
            line, names = (
                records[start - 1][0],
                _names_in_title(records[start - 1], pattern, header),
            )
    if names is None and (is_header or header):
        (line, names), start = records[start], start + 1
    if start == len(records):
        raise ValueError("it has a header, and no rows below it.")
    given = [name.strip() for name in names or ()]
    if any(given[pattern.width :]):
        raise ValueError(
            f"line {line} names {len(given)} columns, but the rows have {pattern.width}."
        )
    given = (given + [""] * pattern.width)[: pattern.width]
    return Layout(text, given, line if names else None, records[start][0])
