"""Text whose cells are parted by a separator. Python's `csv` shows lines, and Arrow parses all."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from splinterjax.core.limits import require_memory

Record = tuple[int, list[str]]  # the line on which it starts, and its cells

ONE_COLUMN = "\x1f"  # a separator that ordinary text never holds
_BLOCK_BYTES = 2**30
_LEAST_PIECE_BYTES = 2**20
_LARGE_BYTES = 2**25
_MEMORY_PER_CELL = 24  # its place in Arrow, and its number in a column and in a matrix


class Delimited(NamedTuple):
    """UTF-8 text, and the separator of its cells."""

    data: bytes
    separator: str = ONE_COLUMN
    sheet_width: int = 0  # of every row, if the text was made from a workbook

    def lines(self, skip: int = 0) -> Iterator[str]:
        """The lines after the first `skip`, with their endings."""
        lines = io.TextIOWrapper(io.BytesIO(self.data), "utf-8", newline="")
        return itertools.islice(lines, skip, None)

    def _offset(self, lines: int) -> int:
        return sum(len(line.encode()) for line in itertools.islice(self.lines(), lines))

    def skipping(self, lines: int) -> "Delimited":
        """The text with its first lines made empty, so that the others keep their numbers."""
        return self._replace(data=b"\r\n" * lines + self.data[self._offset(lines) :])

    def parted_by(self, separator: str) -> "Delimited":
        """The text with this separator, and without the spaces that would mislead a parser.

        If spaces part the cells, those are all that part none. Otherwise they are the spaces before
        a quote that closes on its own line, so that a stray one takes in no other rows.
        """
        if separator == " ":
            data, signs = self.data.strip(b" "), ["  ", " \n", " \r", "\n ", "\r "]
            padding = r"(?<=[ \r\n]) +()| ++(?=[\r\n])"
        else:
            data, signs = self.data, [f'{separator} "', '  "']
            padding = rf'(?<=[{separator}]) +("(?:[^"\r\n]|"")*+")'
        if (separator == " " or b'"' in data) and any(sign.encode() in data for sign in signs):
            quoted_cell = rf'(?<![^{separator}\r\n])("(?:[^"]++|"")*+")'
            data = re.sub(f"{quoted_cell}|{padding}".encode(), rb"\1\2", data)
        return self._replace(data=data, separator=separator)

    def records(self, skip: int = 0, strict: bool = False) -> Iterator[Record]:
        """The records after the first `skip` lines, without the blank ones."""
        csv.field_size_limit(2**31 - 1)
        reader = csv.reader(self.lines(skip), delimiter=self.separator, strict=strict)
        line = skip + 1
        try:
            for cells in reader:
                # pandas writes the missing value of a lone column as "".
                if cells == [""] or any(map(str.strip, cells)):
                    yield line, cells
                line = skip + reader.line_num + 1
        except csv.Error:
            raise ValueError(f"line {line} opens a quote that its cell does not close.") from None

    def parse(self, skip: int, width: int) -> tuple[list[pa.ChunkedArray], int]:
        """The cells after `skip` lines as columns of strings, and the count of ragged rows.

        Blank rows, and those of another width, are left out.
        """
        if len(self.data) > _LARGE_BYTES:  # short cells take far more room than their text
            size = len(self.data) + _MEMORY_PER_CELL * self.data.count(self.separator.encode())
            require_memory(size, "parting it into cells", "Save it as .npy or Parquet.")
        names, ragged = [str(place) for place in range(self.sheet_width or width)], []

        def count(row: pyarrow.csv.InvalidRow) -> str:
            ragged.append(bool(row.text.replace(self.separator, "").strip()))
            return "skip"

        dialect = pyarrow.csv.ParseOptions(delimiter=self.separator, invalid_row_handler=count)
        dialect.newlines_in_values = has_quotes = b'"' in self.data
        as_text = pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
            check_utf8=False,
        )

        def read(start: int, end: int) -> pa.Table:
            # Arrow's own threads need small blocks, and a row that is longer would be an error.
            block = min(end - start + 1, _BLOCK_BYTES)
            whole = pyarrow.csv.ReadOptions(column_names=names, block_size=block, use_threads=False)
            piece = pa.BufferReader(memoryview(self.data)[start:end] or b"\n")
            return pyarrow.csv.read_csv(piece, whole, dialect, as_text)

        cuts = [self._offset(skip)]
        size = max(_LEAST_PIECE_BYTES, 8192 * width)  # each piece has a cost for each column
        while not has_quotes and (cut := self.data.find(b"\n", cuts[-1] + size) + 1):
            cuts.append(cut)
        with ThreadPoolExecutor(pa.cpu_count()) as pool:
            table = pa.concat_tables(pool.map(read, cuts, [*cuts[1:], len(self.data)]))
        return _without_blank_rows(table).columns[:width], sum(ragged)


def _without_blank_rows(table: pa.Table) -> pa.Table:
    """Spreadsheets save an empty row as bare separators."""
    is_blank = np.ones(len(table), bool)
    for column in table.columns:
        lengths = pc.binary_length(pc.utf8_trim_whitespace(column)).to_numpy()
        is_blank &= ~(lengths > 0) if table.num_columns > 1 else lengths == 0
        if not is_blank.any():
            return table
    return table.filter(~is_blank)
