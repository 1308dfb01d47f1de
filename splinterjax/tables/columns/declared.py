"""Checking what the owner declares to be public about the columns."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import pyarrow as pa

from splinterjax.tables.columns.column import Category, Kind
from splinterjax.tables.columns.readings import Reading, read
from splinterjax.tables.columns.rounding import inner_bounds

MOST_CATEGORIES = 10_000


class _Entry(msgspec.Struct, forbid_unknown_fields=True):
    kind: Literal["category", "boolean", "number", "date", "time"] | None = None
    categories: (
        Annotated[list[Category], msgspec.Meta(min_length=1, max_length=MOST_CATEGORIES)] | None
    ) = None
    bounds: tuple[float | str, float | str] | None = None
    whole: bool | None = None
    decimals: Annotated[int, msgspec.Meta(ge=0, le=15)] | None = None
    day_first: bool | None = None


class Declared(NamedTuple):
    """What need not be found. `step` is the finest step between numbers."""

    kind: Kind | None = None
    categories: tuple[Category, ...] = ()
    bounds: tuple[float, float] = (-math.inf, math.inf)
    step: float | None = None
    day_first: bool | None = None


def _kind(entry: _Entry) -> Kind | None:
    kinds: set[Kind] = {entry.kind} if entry.kind else set()
    if entry.categories:
        kinds.add("category")
    if entry.whole is not None or entry.decimals is not None:
        kinds.add("number")
    if entry.day_first is not None:
        kinds.add("date")
    for bound in entry.bounds or ():
        is_text = isinstance(bound, str)
        kinds.add("number" if not is_text else "time" if ":" in str(bound)[:3] else "date")
    if len(kinds) > 1:
        raise ValueError(f"it would be both a {' and a '.join(sorted(kinds))}")
    return kinds.pop() if kinds else None


def _declared(entry: _Entry) -> Declared:
    declared = Declared(kind=_kind(entry), day_first=entry.day_first)
    if entry.whole and entry.decimals:
        raise ValueError("whole numbers have no decimals")
    if entry.whole or entry.decimals is not None:
        declared = declared._replace(step=float(f"1e-{entry.decimals or 0}"))
    if entry.categories:
        if len({float if type(each) is int else type(each) for each in entry.categories}) > 1:
            raise ValueError("its categories must be all texts, all numbers or all booleans")
        declared = declared._replace(categories=tuple(dict.fromkeys(entry.categories)))
    if entry.bounds and declared.kind:
        lower, upper = read(pa.array(map(str, entry.bounds)), Reading(declared.kind))
        lower, upper = inner_bounds(lower, upper, declared.step or 0)
        if not lower <= upper:
            raise ValueError(
                f"its bounds {list(entry.bounds)} must be finite and in order, with a value "
                "between them. Write a date as 2024-01-31, and a time as 13:30"
            )
        declared = declared._replace(bounds=(lower, upper))
    return declared


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else list(value)


def declarations(columns: Mapping[str, Any] | None, names: Sequence[str]) -> list[Declared]:
    """One declaration for each of `names`. A name in `columns` may have any letter case."""
    if not isinstance(columns, Mapping | None):
        raise TypeError(
            f"`columns` must map names to declarations, not be {type(columns).__name__}."
        )
    found = dict.fromkeys(names, Declared())
    for name, entry in (columns or {}).items():
        matches = [each for each in names if each.casefold() == str(name).casefold()]
        if name not in found and len(matches) != 1:
            raise ValueError(f"{name!r} is declared, but the table's columns are {list(names)}.")
        try:
            checked = msgspec.convert(msgspec.to_builtins(entry, enc_hook=_plain), _Entry)
            found[name if name in found else matches[0]] = _declared(checked)
        except (ValueError, TypeError, msgspec.ValidationError) as error:
            raise ValueError(f"The declaration of {name!r} is wrong: {error}.") from None
    return list(found.values())
