"""Writing tables, with text that stays text in a spreadsheet."""

import codecs
import contextlib
import itertools
import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from splinterjax.core.files import atomically
from splinterjax.tables.files.spelling import NUMBER

_SEPARATORS = {".csv": ",", ".tsv": "\t", ".parquet": None, ".pq": None}
_BLOCK_CELLS = 2**20
_FORMULA = "^\\s*[-=+@\uff0d\uff1d\uff0b\uff20]"  # some spreadsheets also run the full-width signs
_HARMLESS = f"^([-+]+|{NUMBER.pattern})$"


def check_writable(path: str | os.PathLike) -> None:
    """Refuse, before any work, a path that `write_table` could not write.

    Args:
        path: The file to be written.

    Raises:
        ValueError: If its suffix is unknown.
        OSError: If its folder is missing or cannot be written.
    """
    path = Path(path)
    if path.suffix.lower() not in _SEPARATORS:
        raise ValueError(f"Cannot write {path}: its name must end in .csv, .tsv or .parquet.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {path.parent}.")
    if path.exists() and not path.is_file():
        raise ValueError(f"Cannot write {path}: it is not an ordinary file.")
    if not os.access(path.resolve().parent, os.W_OK):
        raise PermissionError(f"Cannot write {path}: its folder is read-only.")


def _without_formulas(text: pa.Array) -> pa.Array:
    """Strings with an apostrophe before each one that a spreadsheet would run."""
    matches = pc.match_substring_regex
    is_formula = pc.and_not(matches(text, _FORMULA), matches(text, _HARMLESS))
    return pc.if_else(is_formula, pc.utf8_replace_slice(text, 0, 0, "'"), text)


def _decimals(column: pa.Array) -> pa.Array:
    """The shortest text of each float. Arrow alone would give 10¹⁰ an exponent."""
    values = column.to_numpy(zero_copy_only=False)
    text = pa.array(values + 0, from_pandas=True).cast(pa.string())  # NaN is missing, and -0 is 0
    has_exponent = pc.match_substring(text, "e").fill_null(False).to_numpy(zero_copy_only=False)
    is_ordinary = has_exponent & (abs(values) >= 1e-12) & (abs(values) < 1e18)
    plain = [np.format_float_positional(value, trim="-") for value in values[is_ordinary]]
    return pc.replace_with_mask(text, is_ordinary, pa.array(plain, pa.string()))


def _cells(column: pa.Array) -> pa.Array:
    """Each cell as it stands in a line of text."""
    if pa.types.is_dictionary(column.type):
        return _cells(column.dictionary).take(column.indices)
    if pa.types.is_floating(column.type):
        return _decimals(column)
    if pa.types.is_timestamp(column.type) or pa.types.is_time(column.type):
        is_time = pa.types.is_time(column.type)
        with contextlib.suppress(pa.ArrowInvalid):  # unless a cell has a fraction of a second
            column = column.cast(pa.time32("s") if is_time else pa.timestamp("s", column.type.tz))
    if pa.types.is_primitive(column.type):
        return column.cast(pa.string())
    text = _without_formulas(column.cast(pa.string()))
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
    return pc.if_else(pc.match_substring_regex(text, '[",;|\t\r\n]|^ '), quoted, text)


def _lines(columns: Iterable[pa.Array], separator: str) -> pa.Buffer:
    cells = [_cells(column).fill_null("") for column in columns]
    lines = pc.binary_join_element_wise(*cells, separator)
    lines = pc.if_else(pc.equal(lines, ""), '""', lines)  # readers skip an empty line
    lines = pc.binary_join_element_wise(lines, "", "\n")
    return pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "")[0].as_buffer()


def write_table(
    path: str | os.PathLike, tables: pa.Table | Iterable[pa.Table], *, private: bool = False
) -> None:
    """Write rows as CSV, TSV or Parquet. After any crash, the file is all old or all new.

    In CSV and TSV, a name or cell that a spreadsheet would run as a formula gets an apostrophe
    before it. Numbers, and bare signs such as "-", are left as they are.

    Args:
        path: A file whose name ends in .csv, .tsv or .parquet.
        tables: An Arrow table, or several with the same columns, which are written in turn.
        private: Whether only its owner may read the file.

    Raises:
        ValueError: If the suffix is unknown, or there is no table.
    """
    check_writable(path)
    separator = _SEPARATORS[Path(path).suffix.lower()]
    rest = iter([tables] if isinstance(tables, pa.Table) else tables)
    if (first := next(rest, None)) is None:
        raise ValueError(f"Cannot write {path}: there is no table, so there are no columns.")
    with atomically(path, private) as partial, partial.open("wb") as file:
        if separator is None:
            import pyarrow.parquet as pq

            with pq.ParquetWriter(file, first.schema) as writer:
                for table in itertools.chain([first], rest):
                    writer.write_table(table)
            return
        header = separator.join(_cells(pa.array(first.column_names)).to_pylist()).encode() + b"\n"
        blocks = (
            _lines(block.columns, separator)
            for table in itertools.chain([first], rest)
            for block in table.to_batches(1 + _BLOCK_CELLS // table.num_columns)
        )
        start = header + bytes(next(blocks, b""))
        # Excel takes a file for UTF-8 only if it starts with this mark.
        file.write(start if start.isascii() else codecs.BOM_UTF8 + start)
        file.writelines(blocks)
