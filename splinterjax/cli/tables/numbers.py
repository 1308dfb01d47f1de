"""Numbers as people and spreadsheets spell them."""

import contextlib
import math
import re

import numpy as np

_TRUE = "true", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar", "sant", "prawda"
_FALSE = "false", "falsch", "faux", "falso", "onwaar", "falskt", "fałsz"
_BOOLEANS = dict.fromkeys((*_TRUE, "истина"), 1.0) | dict.fromkeys((*_FALSE, "ложь"), 0.0)
_MISSING = re.compile(r"(?i)[-+]?(nan|inf|infinity)|#?n/?a|<na>|null|none|#.+[!?]")
_SPACING = " \u00a0\u202f'\u2019"  # between thousands, in one locale or another
_MARKS = {"point": (".", ","), "comma": (",", ".")}  # the decimal mark, and the one for thousands
_SPELLINGS = {
    decimal: re.compile(
        rf"[-+]?(\d*|[1-9]\d{{0,2}}([{group}{_SPACING}]\d{{3}})+)([{mark}]\d*)?([eE][-+]?\d+)?"
    )
    for decimal, (mark, group) in _MARKS.items()
}
_TO_PYTHON = {
    decimal: str.maketrans(mark, ".", group + _SPACING) for decimal, (mark, group) in _MARKS.items()
}


def number(cell: str, decimal: str) -> float:
    """What `cell` spells with that decimal mark, or NaN."""
    text = cell.strip().replace("\u2212", "-")
    if _SPELLINGS[decimal].fullmatch(text):
        with contextlib.suppress(ValueError):  # the pattern allows a cell with no digits
            return float(text.translate(_TO_PYTHON[decimal]))
    return _BOOLEANS.get(text.lower(), math.nan)


def any_number(cell: str) -> float:
    """What `cell` spells with a decimal point, or else with a decimal comma, or NaN."""
    value = number(cell, "point")
    return number(cell, "comma") if math.isnan(value) else value


def is_vector(cell: str) -> bool:
    """Whether `cell` is a list of numbers in brackets, as pandas writes an embedding."""
    return bool(re.match(r"\s*\[\s*[-+]?\.?\d", cell)) and cell.rstrip().endswith("]")


def is_numeric(cell: str) -> bool:
    """Whether `cell` holds a number or a vector."""
    return not math.isnan(any_number(cell)) or is_vector(cell)


def is_name(cell: str) -> bool:
    """Whether `cell` is a word, and not a number or the mark of a missing one."""
    has_letter = any(map(str.isalpha, cell))
    return has_letter and not is_numeric(cell) and not _MISSING.fullmatch(cell.strip())


def find_decimal(cells: list[str], doubtful: str) -> tuple[str | None, int | None]:
    """The decimal mark that `cells` show, if any.

    A cell such as 1,234 tells nothing if its mark is among the `doubtful` ones. Where no other
    cell tells, the place of the first such cell is returned instead.
    """
    joined, unsure = "".join(cells), None
    for place, cell in enumerate(cells if "." in joined or "," in joined else ()):
        if "." in cell or "," in cell:
            readable = [decimal for decimal in _MARKS if not math.isnan(number(cell, decimal))]
            if len(readable) == 2 and any(mark in cell for mark in doubtful):
                unsure = place if unsure is None else unsure
            elif len(readable) == 1 or (readable and "," not in joined):
                return readable[0], None
    return None, unsure


def to_floats(cells: list[str], decimal: str) -> np.ndarray:
    """`number` of each cell, and far faster where they are all plain."""
    joined = "".join(cells)
    # Python's float would read the date 2020_01 as 202001.
    if "_" not in joined and _MARKS[decimal][1] not in joined:
        plain = cells if decimal == "point" else [cell.replace(",", ".") for cell in cells]
        with contextlib.suppress(ValueError):
            return np.fromiter(map(float, plain), float, len(cells))
    return np.array([number(cell, decimal) for cell in cells])
