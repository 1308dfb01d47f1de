"""What a reader is asked for and what it returns, whatever the file's format."""

import dataclasses
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

_NAMES_SHOWN = 16


@dataclasses.dataclass(frozen=True)
class Table:
    """The numeric columns with their names, and the other columns that were asked for."""

    values: np.ndarray
    names: list[str]
    labels: np.ndarray | None
    label_name: str | None
    texts: list[np.ndarray]
    notes: list[str]  # how the file was understood, and what was set aside
    has_names: bool = True  # or else `names` are positions

    def summary(self) -> str:
        """One line that lets the user check the reading."""
        size = f"{counted(len(self.values), 'row')} of {counted(len(self.names), 'column')}"
        return "; ".join([f"{size} ({listed(self.names)})", *self.notes])


class Choices(NamedTuple):
    """The options of `read_table`."""

    label: str | None
    ignore: Sequence[str]
    header: bool | None
    decimal: str | None
    texts: Sequence[str]


class Roles(NamedTuple):
    """What becomes of each column, by position."""

    numeric: list[int]
    label: int | None
    texts: list[int]
    notes: list[str]


def assign_roles(names: list[str], choices: Choices, row_names: Iterable[int] = ()) -> Roles:
    """Find the columns that the user named. The rest, but for `row_names`, must be numeric."""
    label = None if choices.label is None else find_column(choices.label, names)
    texts = [find_column(column, names) for column in choices.texts]
    aside = dict.fromkeys(row_names, "row names")
    aside |= {place: names[place] for place in (find_column(c, names) for c in choices.ignore)}
    aside |= {place: f"{names[place]} (text)" for place in texts}
    if label is not None:
        aside[label] = f"{names[label]} (label)"
    notes = [f"set aside {listed([aside[place] for place in sorted(aside)])}"] if aside else []
    return Roles([place for place in range(len(names)) if place not in aside], label, texts, notes)


def find_column(column: str, names: list[str]) -> int:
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


def folded(text: str) -> str:
    """The form in which names and labels are compared."""
    return unicodedata.normalize("NFKC", text).strip().lower()


def counted(count: int, noun: str) -> str:
    """For example "1 row" or "1,000 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Sequence[str]) -> str:
    """The first names and the last, escaped so that they cannot steer a terminal."""
    if len(names) > _NAMES_SHOWN:
        names = [*names[: _NAMES_SHOWN // 2], "...", *names[-2:]]
    return ", ".join(name if name.isprintable() else repr(name) for name in names)
