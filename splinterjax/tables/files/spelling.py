"""How values are spelled: the number that a text means, and the one text that a value has."""

import contextlib
import datetime
import re
from collections.abc import Iterable
from decimal import Decimal
from typing import Any, Literal, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

DecimalMark = Literal["point", "comma"]
ArrowColumn: TypeAlias = pa.Array | pa.ChunkedArray

# The decimal mark, and the one for thousands.
MARKS: dict[DecimalMark, tuple[str, str]] = {"point": (".", ","), "comma": (",", ".")}
_SPACING = " \u00a0\u202f'\u2019"  # between thousands, in one locale or another
_THREE_DECIMALS = r"(\.\d{3})$"  # a fourth keeps 1.125 from being read as over a thousand
_IDLE_ZEROS = r"(?:\.0+|(\.\d*[1-9])0+)($|[-+])"  # in a fraction of a second
MISSING = pyarrow.csv.ConvertOptions().null_values  # such as NA, as Arrow and pandas know them
VECTOR = re.compile(r"\s*\[\s*[-+]?\.?\d[^]]*]\s*")  # as pandas writes an embedding


def _pattern(decimal: DecimalMark) -> str:
    """A regular expression for the numbers that are written with this decimal mark."""
    if decimal not in MARKS:
        raise ValueError(f'decimal must be "point" or "comma", not {decimal!r}.')
    mark, group = MARKS[decimal]
    plain = f"([0-9]+([{mark}][0-9]*)?|[{mark}][0-9]+)([eE][-+]?[0-9]+)?"
    grouped = f"[1-9][0-9]{{0,2}}([{group}{_SPACING}][0-9]{{3}})+([{mark}][0-9]*)?"
    return f"[-+\u2212]?({plain}|{grouped})"


NUMBER = re.compile(f"{_pattern('point')}|{_pattern('comma')}")


def is_text(column: ArrowColumn) -> bool:
    """Whether the column holds strings."""
    return pa.types.is_string(column.type) or pa.types.is_large_string(column.type)


def matches(column: ArrowColumn, pattern: str) -> np.ndarray:
    """Whether each string holds the regular expression. A missing one does not."""
    return np.asarray(pc.match_substring_regex(column, pattern).fill_null(False))


def trimmed(column: ArrowColumn) -> ArrowColumn:
    """Strings without the spaces around them, and null where nothing is left."""
    column = pc.utf8_trim_whitespace(column)
    return pc.if_else(pc.equal(column, ""), None, column)


def _parse_text(column: ArrowColumn, decimal: DecimalMark) -> ArrowColumn:
    pattern, (mark, group) = _pattern(decimal), MARKS[decimal]
    plain = column
    if decimal == "comma":
        plain = pc.replace_substring(pc.replace_substring(column, ".", "?"), ",", ".")
    # Arrow's own parser reads a column of plain numbers ten times as fast, and agrees on each.
    with contextlib.suppress(pa.ArrowInvalid):
        if len(plain) > 1000:
            plain.slice(0, 64).cast(pa.float64())  # failing on every cell would be slow
        return plain.cast(pa.float64())
    text = pc.utf8_trim_whitespace(column)
    text = pc.if_else(pc.match_substring_regex(text, f"^{pattern}$"), text, None)
    text = pc.replace_substring_regex(text, f"[+{group}{_SPACING}]", "")
    text = pc.replace_substring(pc.replace_substring(text, "\u2212", "-"), mark, ".")
    return text.cast(pa.float64())


def parse_numbers(
    column: ArrowColumn, decimal: DecimalMark = "point", *, booleans: bool = False
) -> np.ndarray:
    """The number in each cell, judged by that cell alone. No cell is an error.

    Args:
        column: Arrow cells of any type, of shape (rows,).
        decimal: The decimal mark of text. The other mark, or a space, may set off thousands.
        booleans: Whether true and false, stored or spelled in any letter case, count as 1 and 0.

    Returns:
        float64 of shape (rows,), with NaN wherever a cell is not a finite number.

    >>> parse_numbers(pa.array(["1.234,5", "1.5", "-2", None]), "comma").tolist()
    [1234.5, nan, -2.0, nan]
    """
    kind = column.type
    if is_text(column):
        numbers = _parse_text(column, decimal)
        if booleans and numbers.null_count > column.null_count:
            words = pc.ascii_lower(pc.utf8_trim_whitespace(column))
            flags = pc.index_in(words, pa.array(["false", "true"], kind))
            numbers = pc.coalesce(numbers, flags.cast(pa.float64()))
    elif pa.types.is_float32(kind) or pa.types.is_decimal(kind):
        numbers = column.cast(pa.string()).cast(pa.float64())  # so that 0.1 stays 0.1
    elif pa.types.is_integer(kind) or pa.types.is_floating(kind) or (booleans and kind == "bool"):
        numbers = column.cast(pa.float64(), safe=False)
    else:
        return np.full(len(column), np.nan)
    values = np.require(numbers.to_numpy(zero_copy_only=False), requirements="W")
    values[np.isinf(values)] = np.nan
    return values


def cell_text(cell: Any, decimal: DecimalMark) -> str:
    """Text that means what the cell does, or "" for a missing one."""
    if isinstance(cell, str):
        return cell if cell.isascii() else re.sub("[\ud800-\udfff]", "\ufffd", cell)
    if isinstance(cell, float | np.floating | Decimal):
        text = re.sub(_THREE_DECIMALS, r"\g<1>0", str(cell).removesuffix(".0"))
        return "" if text.lower() == "nan" else text.replace(".", MARKS[decimal][0])
    if isinstance(cell, bool | np.bool_):
        return str(cell).lower()  # as Arrow spells it
    if isinstance(cell, bytes):
        return cell.decode(errors="replace")
    if isinstance(cell, datetime.timedelta):
        return cell_text(cell.total_seconds(), decimal)
    if isinstance(cell, datetime.datetime | datetime.time) and cell == cell:  # but not pandas' NaT
        return re.sub(_IDLE_ZEROS, r"\1\2", str(cell))
    if isinstance(cell, int) and cell.bit_length() > 1024:
        return ""  # past any float, and perhaps too long for Python to print
    text = str(cell.tolist() if isinstance(cell, np.ndarray) else cell)
    return "" if cell is None or text in ("<NA>", "NaT") else cell_text(text, decimal)


def objects_as_text(cells: Iterable[Any], decimal: DecimalMark) -> pa.Array:
    """`cell_text` of each cell, with null for a missing one."""
    return pa.array([cell_text(cell, decimal) or None for cell in cells], pa.string())


def as_text(column: ArrowColumn, decimal: DecimalMark = "point") -> pa.Array:
    """Each cell's text, which does not depend on its column's type.

    One cell of text turns a frame's typed column into objects. The other cells must not change.

    Args:
        column: A column of `read_private`'s cells, or some of its values.
        decimal: The mark that was given to `read_private`.

    Returns:
        An Arrow array of strings, with null for each missing cell.

    >>> as_text(pa.array([1.5, 40.0, float("nan")]), "comma").to_pylist()
    ['1,5', '40', None]
    """
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    text = column.cast(pa.string())
    if pa.types.is_floating(column.type):
        text = pc.replace_substring_regex(text, _THREE_DECIMALS, r"\10")
        text = pc.replace_substring(text, ".", MARKS[decimal][0])
        # Arrow and Python agree on ordinary sizes, but turn to exponents at different ones.
        values = column.to_numpy(zero_copy_only=False).astype(float)
        is_odd = ~((abs(values) < 1e10) & ((abs(values) >= 1e-4) | (values == 0)))
        values = np.where(np.isfinite(values), parse_numbers(column), values)
        return pc.replace_with_mask(text, is_odd, objects_as_text(values[is_odd].tolist(), decimal))
    if pa.types.is_timestamp(column.type) or pa.types.is_time(column.type):
        text = pc.replace_substring_regex(
            pc.replace_substring(text, "Z", "+0000"), r"([-+]\d\d)(\d\d)$", r"\1:\2"
        )
        return pc.replace_substring_regex(text, _IDLE_ZEROS, r"\1\2")
    return text
