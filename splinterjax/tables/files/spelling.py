"""One text for each value, whether it is stored in a typed column or among Python's objects."""

import datetime
import decimal as decimals
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from splinterjax.tables.files.numbers import MARKS, Column, Decimal, parse_numbers

_THREE_DECIMALS = r"(\.\d{3})$"  # a fourth keeps 1.125 from being read as over a thousand
_IDLE_ZEROS = r"(?:\.0+|(\.\d*[1-9])0+)($|[-+])"  # in a fraction of a second


def cell_text(cell: Any, decimal: Decimal) -> str:
    """Text that means what the cell does, or "" for a missing one."""
    if isinstance(cell, str):
        return cell if cell.isascii() else re.sub("[\ud800-\udfff]", "\ufffd", cell)
    if isinstance(cell, float | np.floating | decimals.Decimal):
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


def objects_as_text(cells: Iterable[Any], decimal: Decimal) -> pa.Array:
    """`cell_text` of each cell, with null for a missing one."""
    return pa.array([cell_text(cell, decimal) or None for cell in cells], pa.string())


def as_text(column: Column, decimal: Decimal = "point") -> pa.Array:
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
