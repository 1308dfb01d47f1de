"""Comparing the names that users type, and showing names and counts in messages."""

import re
import unicodedata
from collections.abc import Sequence

_NAMES_SHOWN = 16


def folded(text: str) -> str:
    """The form in which names and labels are compared."""
    return unicodedata.normalize("NFKC", text).strip().lower()


def find_column(column: str, names: Sequence[str]) -> int:
    """The position of a column that the user gave by name, in any letter case, or by position."""
    for spelling in (str, folded):
        places = [place for place, name in enumerate(names) if spelling(name) == spelling(column)]
        if len(places) > 1:
            raise ValueError(f"columns {places} are all called {column!r}. Give a position.")
        if places:
            return places[0]
    if re.fullmatch(r"-?\d+", column) and -len(names) <= int(column) < len(names):
        return int(column) % len(names)
    raise ValueError(f"it has no column {column!r}. Its columns are {listed(names)}.")


def counted(count: int, noun: str) -> str:
    """For example "1 row" or "1,000 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Sequence[str]) -> str:
    """The first names and the last, escaped so that they cannot steer a terminal."""
    if len(names) > _NAMES_SHOWN:
        names = [*names[: _NAMES_SHOWN // 2], "...", *names[-2:]]
    return ", ".join(name if name.isprintable() else repr(name) for name in names)
