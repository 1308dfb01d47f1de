"""Tables in text. Python's `csv` shows the first lines, and Arrow parses the body."""

import codecs
import csv
import dataclasses
import gzip
import io
import itertools
import os
import re
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from splinterjax.core.limits import require_memory
from splinterjax.tables.files.errors import TableError, naming

Record = tuple[int, list[str]]  # the line on which it starts, and its cells

ONE_COLUMN = "\x1f"  # a separator that ordinary text never holds
_BLOCK_BYTES = 2**30  # Arrow refuses a record that is longer than a block
_LEAST_PIECE_BYTES = 2**20
_RUNS = b"  ", b" \n", b" \r", b"\n ", b"\r "  # spaces that part no cells
_LARGE_BYTES = 2**25
_MEMORY_PER_BYTE = 4  # the text, as bytes and decoded, and its cells
_MEMORY_PER_CELL = 24  # its place in Arrow, and its number in a column and in a matrix
_BYTE_ORDER_MARKS = {
    **dict.fromkeys((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    **dict.fromkeys((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    codecs.BOM_UTF8: "utf-8",
}
_ARFF = re.compile(rb"(?i)\s*+(%[^\r\n]*+\s*+)*+@relation\s")
_ATTRIBUTE = re.compile(r"""(?im)^\s*@attribute\s+(?:'(.*?)'|"(.*?)"|(\S+))""")


def _read_bytes(path: Path) -> bytes:
    def require_room(size: int) -> None:
        require_memory(_MEMORY_PER_BYTE * size, "reading it as text", "Save it as .npy or Parquet.")

    require_room(path.stat().st_size)
    if path.suffix.lower() != ".gz":
        return path.read_bytes()
    blocks: list[bytes] = []
    try:
        with gzip.open(path) as file:
            while block := file.read(2**26):
                blocks.append(block)
                require_room(sum(map(len, blocks)))
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise ValueError(f"it is not a whole .gz file ({error}).") from None
    return b"".join(blocks)


def read_utf8(path: Path, encoding: str | None = None, private: bool = False) -> tuple[bytes, str]:
    """A file's text as UTF-8, and the encoding in which it was read. A .gz file is unpacked.

    A byte-order mark settles the encoding, and then `encoding` does. With neither, the text is
    UTF-8, or Windows-1252 if it is not valid as that. One row's bytes must not decide for a
    `private` table, so there a bad byte only becomes U+FFFD.
    """
    data = _read_bytes(path)
    marked = (name for mark, name in _BYTE_ORDER_MARKS.items() if data.startswith(mark))
    encoding = next(marked, encoding)
    if not encoding and data.isascii() and b"\0" not in data:
        return data, "utf-8"
    if private or encoding:
        encoding = encoding or "utf-8"
        try:
            text = data.decode(encoding, "replace" if private else "strict")
        except LookupError:
            raise ValueError(f"there is no text encoding called {encoding!r}.") from None
        except UnicodeDecodeError as error:
            line = data[: error.start].decode(encoding, "replace").count("\n") + 1
            raise TableError(f"line {line} is not valid {encoding}.", "encoding") from None
    else:
        from bs4 import UnicodeDammit

        decoded = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"])
        text, encoding = decoded.unicode_markup or "", decoded.original_encoding or ""
        if encoding not in ("utf-8", "windows-1252") or decoded.contains_replacement_characters:
            raise TableError("it is not text in UTF-8 or Windows-1252.", "encoding")
    if not private and "\0" in text:
        raise TableError("it holds bytes that are not text, such as NUL.", "encoding")
    # Files that were joined have a byte-order mark at each seam.
    return text.replace("\ufeff", "").encode(errors="replace"), encoding


def read_lines(path: str | os.PathLike, encoding: str | None = None) -> list[str]:
    """Each line of a text file, empty ones too, without its ending.

    Args:
        path: The file, which may be packed as .gz.
        encoding: That of text with no byte-order mark. The default is UTF-8, or else Windows-1252.

    Returns:
        The lines, in order.
    """
    with naming(path):
        text = read_utf8(Path(path), encoding)[0].decode()
    # A lone carriage return ends a line only in a file that has no line feeds.
    lines = [line.removesuffix("\r") for line in text.split("\n" if "\n" in text else "\r")]
    return lines if lines[-1] else lines[:-1]


@dataclasses.dataclass(frozen=True)
class Delimited:
    """UTF-8 text, and the way in which its cells are parted."""

    data: bytes
    separator: str = ONE_COLUMN
    is_padded: bool = False  # whether spaces after a separator belong to no cell
    is_arff: bool = False
    is_sheet: bool = False  # made from a workbook, so that all rows have one width

    @property
    def _quoting(self) -> tuple[str, str | None]:
        return ("'", "\\") if self.is_arff else ('"', None)

    @property
    def has_quotes(self) -> bool:
        """Whether a cell could hold a separator or a line break."""
        return any(mark and mark.encode() in self.data for mark in self._quoting)

    def lines(self, skip: int = 0) -> Iterator[str]:
        """The lines after the first `skip`, with their endings."""
        lines = io.TextIOWrapper(io.BytesIO(self.data), "utf-8", newline="")
        return itertools.islice(lines, skip, None)

    def records(self, skip: int = 0, strict: bool = False) -> Iterator[Record]:
        """The records after the first `skip` lines, without the blank ones."""
        csv.field_size_limit(2**31 - 1)
        is_spaced, (quote, escape) = self.separator == " ", self._quoting
        reader = csv.reader(
            (line.strip() + "\n" for line in self.lines(skip)) if is_spaced else self.lines(skip),
            delimiter=self.separator,
            quotechar=quote,
            escapechar=escape,
            skipinitialspace=self.is_padded or is_spaced,
            strict=strict,
        )
        start = skip + 1
        try:
            for cells in reader:
                # pandas writes the missing value of a lone column as "".
                if cells == [""] or any(map(str.strip, cells)):
                    yield start, cells
                start = skip + reader.line_num + 1
        except csv.Error:
            raise ValueError(
                f"line {start} opens a quote that does not end with its cell."
            ) from None

    def _pieces(self, skip: int, size: int) -> list[memoryview]:
        """Whole records after `skip` lines, without padding, in pieces of about `size` bytes."""
        data = self.data
        start = sum(len(line.encode()) for line in itertools.islice(self.lines(), skip))
        if self.separator == " ":
            is_padded = data[-1:] == b" " or data[:1] == b" " or any(each in data for each in _RUNS)
        else:
            is_padded = self.is_padded and b" " in data
        if is_padded:
            quoted = r"'(?:[^'\\]|\\.|'')*+'" if self.is_arff else '"(?:[^"]|"")*+"'
            trailing = " ++(?=[\r\n])|" if self.separator == " " else ""
            padding = f"(?s){trailing}(?<=[{self.separator}\r\n]) *+({quoted})?"
            data, start = re.sub(padding.encode(), rb"\1", b"\n%b\n" % data[start:]), 0
        cuts = [start]
        if not self.has_quotes:
            while cut := data.find(b"\n", cuts[-1] + size) + 1:
                cuts.append(cut)
        return [memoryview(data)[a:b] for a, b in itertools.pairwise([*cuts, len(data)])]

    def parse(self, skip: int, width: int) -> tuple[list[pa.ChunkedArray], int]:
        """The cells after `skip` lines as columns of strings, and the count of ragged rows.

        Blank rows, and those of another width, are left out.
        """
        if len(self.data) > _LARGE_BYTES:  # short cells take far more room than their text
            size = len(self.data) + _MEMORY_PER_CELL * self.data.count(self.separator.encode())
            require_memory(size, "parting it into cells", "Save it as .npy or Parquet.")
        names, ragged = [str(place) for place in range(width)], []

        def count(row: pyarrow.csv.InvalidRow) -> str:
            ragged.append(bool(row.text.replace(self.separator, "").strip()))
            return "skip"

        dialect = pyarrow.csv.ParseOptions(
            delimiter=self.separator,
            quote_char=self._quoting[0],
            escape_char=self._quoting[1] or False,
            newlines_in_values=True,
            invalid_row_handler=count,
        )
        as_text = pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()),
            null_values=["", "?"] if self.is_arff else [""],
            strings_can_be_null=True,
            check_utf8=False,
        )

        def read(piece: memoryview) -> pa.Table:
            # Arrow's own threads need small blocks, and then one long row would be an error.
            block = min(len(piece) + 1, _BLOCK_BYTES)
            whole = pyarrow.csv.ReadOptions(column_names=names, block_size=block, use_threads=False)
            return pyarrow.csv.read_csv(pa.BufferReader(piece or b"\n"), whole, dialect, as_text)

        size = max(_LEAST_PIECE_BYTES, 8192 * width)  # each piece has a cost for each column
        with ThreadPoolExecutor(pa.cpu_count()) as pool:
            table = pa.concat_tables(pool.map(read, self._pieces(skip, size)))
        return _without_blank_rows(table).columns, sum(ragged)


def _without_blank_rows(table: pa.Table) -> pa.Table:
    """Spreadsheets save an empty row as bare separators."""
    is_blank = np.ones(len(table), bool)
    for column in table.columns:
        lengths = pc.binary_length(pc.utf8_trim_whitespace(column)).to_numpy()
        is_blank &= ~(lengths > 0) if table.num_columns > 1 else lengths == 0
        if not is_blank.any():
            return table
    return table.filter(~is_blank)


def as_arff(text: Delimited) -> tuple[Delimited, list[str], int] | None:
    """If the text is ARFF: its rows, its columns' names, and the count of lines above the rows."""
    if not _ARFF.match(text.data):
        return None
    head = list(itertools.takewhile(lambda line: line.strip().lower() != "@data", text.lines()))
    names = [found[found.lastindex or 0] for found in _ATTRIBUTE.finditer("\n".join(head))]
    if not names:
        raise ValueError("it starts as ARFF does, but names no attributes.")
    rows = re.sub(rb"(?m)^%[^\r\n]*", b"", text.data)
    return Delimited(rows, ",", is_padded=True, is_arff=True), names, len(head) + 1
