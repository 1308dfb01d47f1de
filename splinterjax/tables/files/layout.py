"""Finding a table's separator and header from its first lines."""

import itertools
import re
import statistics
from collections.abc import Iterable
from typing import NamedTuple

from splinterjax.tables.files.decoding import TableError
from splinterjax.tables.files.delimited import ONE_COLUMN, Delimited, Record
from splinterjax.tables.files.spelling import MISSING, NUMBER, VECTOR, DecimalMark

# Commas and spaces also occur inside cells, so they count for less.
_SEPARATOR_WEIGHTS = {"\t": 3, ";": 3, "|": 3, ",": 1, " ": 0}
_HEAD_LINES, _HEAD_LETTERS, _LEAST_LINES = 200, 2**17, 8
_ARFF = re.compile(rb"(?i)\s*+(%[^\r\n]*+\s*+)*+@relation\s")
_ARFF_NAME = re.compile(r"""(?im)^\s*@attribute\s+(?:'(.*?)'|"(.*?)"|(\S+))""")
_ARFF_CELL = re.compile(rb"(?<![^,\r\n]) *(?:'((?:[^'\\\r\n]|\\.)*+)'|\?(?![^,\r\n]))")

_is_number = re.compile(rf"(?i)\s*({NUMBER.pattern}|{VECTOR.pattern}|true|false)\s*").fullmatch


class TextLayout(NamedTuple):
    """Where a table lies in its text."""

    text: Delimited  # with its separator
    names: list[str]  # "" for a column with no name
    header_line: int | None
    lines_above: int  # the rows


def arff_layout(text: Delimited) -> TextLayout | None:
    """If the text is ARFF, its layout once its rows are written as CSV."""
    if not _ARFF.match(text.data):
        return None
    head = list(itertools.takewhile(lambda line: line.strip().lower() != "@data", text.lines()))
    if not (names := ["".join(groups) for groups in _ARFF_NAME.findall("\n".join(head))]):
        return None  # one row below a header such as "% change" must not be an error

    def in_double_quotes(cell: re.Match[bytes]) -> bytes:
        return b'"%b"' % re.sub(rb"\\(.)", rb"\1", cell[1] or b"").replace(b'"', b'""')

    rows = _ARFF_CELL.sub(in_double_quotes, re.sub(rb"(?m)^%[^\r\n]*", b"", text.data))
    return TextLayout(Delimited(rows, ","), names, len(head) + 1, len(head) + 1)


def _is_word(cell: str) -> bool:
    is_missing = cell.strip() in MISSING or re.fullmatch("#.+[!?]", cell)  # such as #DIV/0!
    return any(map(str.isalpha, cell)) and not is_missing and not _is_number(cell)


def _is_comment(cells: list[str]) -> bool:
    return cells[0] == "#" or cells[0].startswith("# ")


def _mostly(flags: Iterable[object]) -> bool:
    votes = list(map(bool, flags))
    return 2 * sum(votes) >= len(votes)


def _doubt(line: int, reason: str) -> TableError:
    return TableError(f"line {line} may or may not be a header: {reason}.", "header", "skip")


def _sure_rows(records: list[Record]) -> list[list[str]]:
    """The later half of the records, which lie below any title, at their most common width."""
    rows = [cells for _, cells in records if any(map(_is_number, cells))]
    rows = rows if 4 * len(rows) >= len(records) else [cells for _, cells in records]
    width = statistics.mode(map(len, rows[len(rows) // 2 :]))
    return [cells for cells in rows[len(rows) // 2 :] if len(cells) == width]


def find_separator(lines: str, allows_spaces: bool = True) -> str:
    """The separator that gives the most lines one width, and parts numbers from other cells.

    Of those that do so equally well, as all do for a single line, it is the most frequent.
    """
    fits: dict[str, tuple] = {ONE_COLUMN: ()}
    unquoted = re.sub('"[^"]*"', "", lines)
    for separator in filter(unquoted.__contains__, _SEPARATOR_WEIGHTS):
        if not (records := list(Delimited(lines.encode()).parted_by(separator).records())):
            continue
        rows = _sure_rows(records)
        width = len(rows[0])
        has_numbers = len(records) == 1 or any(map(_is_number, itertools.chain(*rows)))
        if width > 1 and (separator != " " or (allows_spaces and has_numbers)):
            agree = [len(cells) == width for _, cells in records]
            is_regular = statistics.fmean(agree[len(agree) // 2 :]) > 0.9
            count = _SEPARATOR_WEIGHTS[separator] * unquoted.count(separator)
            fits[separator] = is_regular, has_numbers, statistics.fmean(agree), count
    return max(fits, key=fits.__getitem__)


def _is_one_column(
    head: list[str], separator: str, header: bool | None, decimal: DecimalMark | None
) -> bool:
    """12,5 is two numbers or one, and only a header or an option can tell."""
    lines = [(number, line.strip()) for number, line in enumerate(head, 1) if line.strip()]
    above = list(itertools.takewhile(lambda line: not _is_number(line[1]), lines))
    below = [line for _, line in lines[len(above) :]]
    if separator == ONE_COLUMN or not below or not all(map(_is_number, below)):
        return False
    if separator == "," and decimal == "comma":
        return True
    has_one_name = bool(above) and separator not in above[-1][1]
    if has_one_name and header is None:
        cell = next((line for line in below if separator in line), "")
        raise _doubt(above[-1][0], f"it has one name, so {cell!r} is one number, or it is a title")
    return has_one_name and bool(header)


class _Pattern:
    """Which cells a row of data fills, and which of them hold numbers."""

    def __init__(self, rows: list[list[str]]) -> None:
        self.columns = list(zip(*rows, strict=True))
        self.width = len(self.columns)
        self.filled = [c for c, cells in enumerate(self.columns) if _mostly(map(str.strip, cells))]
        self.numeric = [c for c in self.filled if _mostly(map(_is_number, self.columns[c]))]

    def _in_numeric(self, cells: list[str]) -> list[str]:
        return [cells[place].strip() for place in self.numeric if place < len(cells)]

    def is_full(self, cells: list[str]) -> bool:
        """Whether every column is filled. pandas leaves the first one of a header empty."""
        return all(c < len(cells) and cells[c].strip() for c in self.filled[1:] or self.filled)

    def is_row(self, cells: list[str]) -> bool:
        cells = self._in_numeric(cells)
        return any(map(_is_number, cells)) and not any(map(_is_word, cells))

    def is_names(self, cells: list[str]) -> bool:
        cells = self._in_numeric(cells) if self.numeric else cells
        return any(map(_is_word, cells)) and not any(map(_is_number, cells))

    def is_numbering(self, cells: list[str]) -> bool:
        """Whether these numbers may name columns: 0, 1, 2..., years, or steps above fractions."""
        cells = list(filter(None, self._in_numeric(cells)))
        if not cells or not all(map(str.isdecimal, cells)):
            return False
        numbers, below = list(map(int, cells)), self.numeric[-len(cells) :]
        above_fractions = all(re.search(r"[.,]\d*[1-9]", " ".join(self.columns[c])) for c in below)
        if len(numbers) == 1:
            return numbers == [0] and above_fractions
        are_years = numbers[0] >= 1800 and numbers[-1] <= 2100
        is_rising = numbers == sorted(set(numbers))
        return numbers == list(range(len(cells))) or (is_rising and (are_years or above_fractions))

    def is_title(self, record: Record, below: Record) -> bool:
        """Whether a record is too narrow, is a comment, or stands apart above the names."""
        (line, cells), (next_line, next_cells) = record, below
        is_text = 0 not in self.numeric and len(cells) == self.width and self.is_row(cells)
        if not self.is_full(cells) or (_is_comment(cells) and not is_text):
            return True
        stands_apart = next_line > line + 1 or len(cells) > len(next_cells) == self.width
        above_names = bool(self.numeric) and self.is_full(next_cells) and self.is_names(next_cells)
        return stands_apart and above_names and any(map(_is_word, cells))

    def is_header(self, line: int, cells: list[str], header: bool | None) -> bool:
        """Whether the first record that is no title holds names."""
        if header is not None:
            return header and (not self.is_row(cells) or self.is_numbering(cells))
        if not self.numeric or self.is_names(cells):
            return True
        if not self.is_row(cells):
            raise _doubt(line, "it is neither all names nor all numbers")
        if self.is_numbering(cells) and cells[self.filled[0]].strip():
            raise _doubt(line, "its numbers may be the columns' names")
        return self.is_numbering(cells)  # as pandas writes them, above an index

    def names_in_title(self, line: int, cells: list[str], header: bool | None) -> list[str]:
        """The last title, if it is a header after all: NumPy's, R's, or one with gaps."""
        if _is_comment(cells):
            names = [cells[0][2:], *cells[1:]]
            names = names[1:] if len(names) > self.width and not names[0] else names
            return names if header or (len(names) == self.width and self.is_names(names)) else []
        count, first = sum(map(bool, map(str.strip, cells))), self.columns[0]
        if count == 1 and self.width > 2:
            return []
        is_index = len(set(first)) == len(first) and not re.search(r"\d[.,]\d", " ".join(first))
        if count == len(cells) == self.width - 1 and is_index and (header or count > 1):
            return ["", *cells]
        if not header:
            raise _doubt(line, f"it names {count} of the {self.width} columns below it")
        return cells


def _find_header(
    records: list[Record], pattern: _Pattern, header: bool | None
) -> tuple[list[str], int]:
    """The names, if there are any, and how many records lie above the rows."""
    last = len(records) - 1
    start = next((r for r in range(last) if not pattern.is_title(*records[r : r + 2])), last)
    is_lone_row = header is None and start == last and pattern.is_row(records[start][1])
    if not is_lone_row and pattern.is_header(*records[start], header):
        return records[start][1], start + 1
    # Rows with gaps look like titles, and must not be set aside.
    titles = enumerate(cells for _, cells in records[:start])
    start = next((r for r, cells in titles if pattern.is_row(cells) and cells[0] != "#"), start)
    may_be_above = start > 0 and header is not False
    names = pattern.names_in_title(*records[start - 1], header) if may_be_above else []
    return (records[start][1], start + 1) if header and not names else (names, start)


def find_layout(text: Delimited, header: bool | None, decimal: DecimalMark | None) -> TextLayout:
    """Place the header, if there is one. Only lines above it, or above the rows, are set aside."""
    head, filled, letters = [], 0, 0
    for line in text.lines():
        head.append(line)
        filled, letters = filled + (not line.isspace()), letters + len(line)
        if filled == _HEAD_LINES or (letters > _HEAD_LETTERS and filled >= _LEAST_LINES):
            break
    if not text.sheet_width:
        separator = find_separator("".join(head))
        is_one_column = _is_one_column(head, separator, header, decimal)
        text = text.parted_by(ONE_COLUMN if is_one_column else separator)
    if not (records := list(itertools.islice(text.records(), filled))):
        raise ValueError("it has no rows.")
    pattern = _Pattern(_sure_rows(records))
    names, start = _find_header(records, pattern, header)
    if start == len(records):
        raise ValueError("it has a header, and no rows below it.")
    top, width = records[start - 1][0] if names else None, pattern.width
    if any(map(str.strip, names[width:])):
        raise ValueError(f"line {top} names {len(names)} columns, but the rows have {width}.")
    names = [name.strip() for name in names] + [""] * width
    return TextLayout(text, names[:width], top, records[start][0] - 1)
