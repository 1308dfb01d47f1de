"""Tables in text: CSV and its kin, and ARFF."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from splinterjax.cli.tables.layout import Row, doubt, sure_data, take_sample
from splinterjax.cli.tables.numbers import is_numeric
from splinterjax.cli.tables.rows import read_rows
from splinterjax.cli.tables.table import Choices, Table
from splinterjax.cli.text import read_text

# In order of preference, since decimal commas and spaces also occur inside cells.
_SEPARATORS = "\t;|, "
_ONE_COLUMN = "\x1f"  # a separator that no line holds
_HEAD_LINES = 400
_HEAD_BYTES = 2**22
_ARFF = re.compile(r"(?i)\s*(%.*\n\s*)*@relation\s")
_ATTRIBUTE = re.compile(r"""(?i)\s*@attribute\s+(?:'(.*?)'|"(.*?)"|(\S+))""")


def _lines(data: bytes) -> io.TextIOWrapper:
    # StringIO would take four bytes for each character.
    return io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="")


def _rows(lines: Any, separator: str, **dialect: Any) -> Iterator[Row]:
    reader, start = csv.reader(lines, delimiter=separator, **dialect), 1
    try:
        for cells in reader:
            is_comment = separator == " " and cells[:1] == ["#"]
            yield start, [" ".join(cells[:2]), *cells[2:]] if is_comment else cells
            start = reader.line_num + 1
    except csv.Error:
        raise ValueError(f"line {start} opens a quote that does not end with its cell.") from None


def _arff_rows(data: bytes) -> Iterator[Row]:
    """The attributes as a header on the line of @data, and the rows below without comments."""
    lines, names = _lines(data), []
    for top, line in enumerate(lines, 1):
        if found := _ATTRIBUTE.match(line):
            names.append(found[found.lastindex or 0])
        elif line.strip().lower() == "@data":
            yield top, names
            bare = ("\n" if line.startswith("%") else line for line in lines)
            dialect = {"quotechar": "'", "escapechar": "\\", "skipinitialspace": True}
            yield from _rows(itertools.chain("\n" * top, bare), ",", strict=True, **dialect)


def _find_separator(head: list[str], choices: Choices) -> str:
    """The separator that gives the most lines the width of the rows of numbers."""
    fits = {_ONE_COLUMN: 0.0}
    for separator in _SEPARATORS:
        if not any(separator in line for line in head):
            continue
        sample = take_sample(_rows(head, separator, skipinitialspace=True))
        data = sure_data(sample)
        if data and len(data[0]) > 1:
            widths = [len(cells) for _, cells in sample]
            fits[separator] = widths.count(len(data[0])) / len(widths)
    best = max(fits, key=fits.__getitem__)
    if best == _ONE_COLUMN:
        return best

    # 12,5 is two numbers or one, and only a header or an option can tell.
    filled = [(number, line) for number, line in enumerate(head, 1) if line.strip()]
    above = list(itertools.takewhile(lambda row: not is_numeric(row[1]), filled))
    below = filled[len(above) :]
    if not below or not all(is_numeric(line) for _, line in below):
        return best
    if best == "," and choices.decimal == "comma":
        return _ONE_COLUMN
    if not above or best in above[-1][1].strip() or choices.header is False:
        return best
    if choices.header:
        return _ONE_COLUMN
    example = next((line.strip() for _, line in below if best in line), "")
    reason = f"it has one name, so {example!r} is one number, unless that line is a title"
    raise doubt((above[-1][0], []), reason)


def read_delimited(path: Path, choices: Choices) -> Table:
    """Text whose cells are parted by tabs, semicolons, bars, commas or spaces."""
    csv.field_size_limit(2**31 - 1)
    text, notes = read_text(path)
    is_arff, data = bool(_ARFF.match(text)), text.encode()
    del text
    if is_arff:
        return read_rows(partial(_arff_rows, data), choices._replace(header=True), ",", notes)
    head = _lines(data).readlines(_HEAD_BYTES)[:_HEAD_LINES]
    separator = _find_separator(head, choices)
    # Spaces are kept, so that texts stay exact, unless they come before quotes.
    is_padded = separator == " " or any(f'{separator} "' in line for line in head)
    dialect = {"strict": True, "skipinitialspace": is_padded}
    return read_rows(lambda: _rows(_lines(data), separator, **dialect), choices, separator, notes)
