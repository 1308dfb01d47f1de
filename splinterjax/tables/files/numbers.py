"""Numbers as people and spreadsheets spell them."""

import contextlib
import re
from typing import Literal, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

Decimal = Literal["point", "comma"]
Column: TypeAlias = pa.Array | pa.ChunkedArray

# The decimal mark, and the one for thousands.
MARKS: dict[Decimal, tuple[str, str]] = {"point": (".", ","), "comma": (",", ".")}
_SPACING = " \u00a0\u202f'\u2019"  # between thousands, in one locale or another


def _pattern(decimal: Decimal) -> str:
    """A regular expression for the numbers that are written with this decimal mark."""
    if decimal not in MARKS:
        raise ValueError(f'decimal must be "point" or "comma", not {decimal!r}.')
    mark, group = MARKS[decimal]
    plain = f"([0-9]+([{mark}][0-9]*)?|[{mark}][0-9]+)([eE][-+]?[0-9]+)?"
    grouped = f"[1-9][0-9]{{0,2}}([{group}{_SPACING}][0-9]{{3}})+([{mark}][0-9]*)?"
    return f"[-+\u2212]?({plain}|{grouped})"


NUMBER = re.compile(f"{_pattern('point')}|{_pattern('comma')}")


def is_text(column: Column) -> bool:
    """Whether the column holds strings."""
    return pa.types.is_string(column.type) or pa.types.is_large_string(column.type)


def _parse_text(column: Column, decimal: Decimal) -> Column:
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
    column: Column, decimal: Decimal = "point", *, booleans: bool = False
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
    values = numbers.to_numpy(zero_copy_only=False)
    values = np.require(values, requirements="W")
    values[np.isinf(values)] = np.nan
    return values
