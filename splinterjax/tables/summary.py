"""Saying what became of each column. It uses only what a decoy holds, so it may be published."""

from collections.abc import Sequence

import numpy as np

from splinterjax.core.names import counted, listed
from splinterjax.tables.columns.column import DAY, OTHER, Column
from splinterjax.tables.columns.rounding import rounded
from splinterjax.tables.drawing import as_arrow


def _share(count: float, column: Column) -> str:
    share = 100 * count / column.bin_counts.sum()
    return f"{share:.0f}%" if share >= 1 else f"{share:.1g}%"


def _shown(column: Column, value: float) -> str:
    found = as_arrow(column, rounded(np.array([value]), column.steps[0]))[0].as_py()
    return f"{found:.6g}" if isinstance(found, float) else str(found)


def _kind(column: Column) -> str:
    step = column.steps[0]
    if column.kind == "date":
        return "dates" if step == DAY else "dates with times"
    if column.kind != "number":
        return f"{column.kind}s"
    if 0 < step < 1:
        return f"numbers with {counted(round(-np.log10(step)), 'decimal')}"
    return "whole numbers" if step else "numbers"


def _describe(column: Column) -> str:
    lower, upper, counts = column.pieces
    if not len(counts):
        return "left empty, since no value is common enough to show (as with names and IDs)"
    if column.is_ordered:
        first, last = np.searchsorted(counts.cumsum(), np.array([0.01, 0.99]) * counts.sum())
        ends = (_shown(column, (lower[end] + upper[end]) / 2) for end in (first, last))
        parts = [f"{_kind(column)}, mostly from {' to '.join(ends)}"]
        commonest = np.where(lower == upper, counts, 0).argmax()
        if lower[commonest] == upper[commonest] and counts[commonest] > counts.sum() / 10:
            parts.append(
                f"{_share(counts[commonest], column)} are {_shown(column, lower[commonest])}"
            )
    else:
        named = [str(each) for each in column.categories if each != OTHER]
        shown = (
            listed(named) if len(named) <= 4 else f"{listed(named[:3])} and {len(named) - 3} more"
        )
        parts = [f"categories: {shown}" if column.kind == "category" else "booleans"]
        if OTHER in column.categories:
            rare = _share(counts[column.categories.index(OTHER)], column)
            parts.append(f"{rare} are too rare to name, and become {OTHER}")
    if column.missing:
        parts.append(f"{_share(column.missing, column)} missing")
    return "; ".join(parts)


def summarise(columns: Sequence[Column]) -> list[str]:
    """A line for each column."""
    names = [listed([column.name]) for column in columns]
    width = min(max(map(len, names)), 24)
    pairs = zip(names, columns, strict=True)
    return [f"  {name:{width}}  {_describe(column)}" for name, column in pairs]
