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


def _numbers(column: Column) -> str:
    lower, upper, counts = column.pieces
    if (lower == upper).all() and len(counts) <= 4:
        return f"{_kind(column)}: {', '.join(_shown(column, value) for value in lower)}"
    ends = np.searchsorted(counts.cumsum(), np.array([0.005, 0.995]) * counts.sum())
    usual = rounded((lower + upper) / 2, column.steps[int(np.argmax(column.step_shares))])
    least, most = (_shown(column, np.where(lower == upper, lower, usual)[end]) for end in ends)
    text = f"{_kind(column)}, mostly " + (least if least == most else f"from {least} to {most}")
    exact = np.where(lower == upper, counts, 0)
    if exact.max() > counts.sum() / 10 and least != most:
        text += f"; {_share(exact.max(), column)} are {_shown(column, lower[exact.argmax()])}"
    return text


def _categories(column: Column) -> str:
    named = [repr(each) for each in column.categories if each != OTHER]
    text = f"categories: {', '.join(named[:3])}" if column.kind == "category" else "booleans"
    if len(named) > 3:
        text += f" and {len(named) - 3} more"
    if OTHER in column.categories:
        rare = column.pieces.counts[column.categories.index(OTHER)]
        text += f"; {_share(rare, column)} are too rare to name, and become {OTHER}"
    return text


def _describe(column: Column) -> str:
    if not column.value_bins and column.is_ordered:
        return "left empty: it has too few values to show through the noise"
    if not column.value_bins:
        return "left empty: no value is common enough to show, as in a column of names or IDs"
    text = _numbers(column) if column.is_ordered else _categories(column)
    return f"{text}; {_share(column.missing, column)} missing" if column.missing else text


def summarise(columns: Sequence[Column]) -> list[str]:
    """A line for each column."""
    names = [listed([column.name]) for column in columns]
    width = min(max(map(len, names)), 32)
    pairs = zip(names, columns, strict=True)
    return [f"  {name:{width}}  {_describe(column)}" for name, column in pairs]
