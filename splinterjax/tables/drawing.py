"""Drawing a column from a trained mixture: a bin for each row, and a value in that bin."""

from typing import TYPE_CHECKING

import numpy as np

from splinterjax.tables.columns.column import DAY, Column
from splinterjax.tables.columns.rounding import rounded

if TYPE_CHECKING:
    import pyarrow as pa


def _even_uniforms(generator: np.random.Generator, groups: np.ndarray) -> np.ndarray:
    """A uniform number for each row, spread evenly within each group. The groups are sorted."""
    sizes = np.bincount(groups)
    order = np.argsort(groups + generator.random(len(groups)))
    ranks = order - (sizes.cumsum() - sizes)[groups]
    return (ranks + generator.random(len(groups))) / sizes[groups]


def draw_bins(
    generator: np.random.Generator, probabilities: np.ndarray, components: np.ndarray
) -> np.ndarray:
    """A bin for each row, from its component's probabilities for one column."""
    below = probabilities.astype(float).cumsum(axis=0)
    steps = (below / below[-1] + np.arange(below.shape[1])).T.ravel()
    places = np.searchsorted(steps, components + _even_uniforms(generator, components), "right")
    return (places - components * len(below)).clip(max=len(below) - 1)


def draw_values(generator: np.random.Generator, column: Column, bins: np.ndarray) -> np.ndarray:
    """A value in each of the bins, rounded as the column's are. A missing one is NaN."""
    lower, upper, counts = column.pieces
    values, is_there = np.full(len(bins), np.nan), bins < column.value_bins
    if not is_there.any():
        return values
    ends = (counts / np.bincount(column.bins, counts)[column.bins]).cumsum()
    size = np.count_nonzero(is_there)
    pieces = np.searchsorted(ends, bins[is_there] + generator.random(size)).clip(max=len(ends) - 1)
    drawn = lower[pieces]
    if (is_loose := (upper > lower)[pieces]).any():
        pieces = pieces[is_loose]
        loose = generator.uniform(lower[pieces], upper[pieces])
        found = rounded(loose, column.steps[0])
        limits, exact = (
            (lower[upper > lower].min(), upper[upper > lower].max()),
            lower[lower == upper],
        )
        chances = generator.random(len(loose)) * sum(column.step_shares)
        for step, floor in zip(column.steps[1:], np.cumsum(column.step_shares), strict=False):
            rounder = rounded(loose, step)
            fits = (chances >= floor) & (rounder >= limits[0]) & (rounder <= limits[1])
            found = np.where(
                fits & ~np.isin(rounder, exact) & (abs(loose) > step / 2), rounder, found
            )
        drawn[is_loose] = found
    values[is_there] = drawn
    return values


def as_arrow(column: Column, values: np.ndarray) -> "pa.Array":
    """The drawn values, in the Arrow type of the column's kind."""
    import pyarrow as pa

    is_missing, step = np.isnan(values), column.steps[0]
    if is_missing.all() and not column.value_bins:
        return pa.nulls(len(values), pa.string())
    largest = np.abs([column.pieces.lower, column.pieces.upper]).max()
    if column.kind == "number" and (step < 1 or largest > 2.0**62):
        return pa.array(values, mask=is_missing)
    whole = np.rint(np.nan_to_num(values) * (1000 if step < 1 else 1)).astype(np.int64)
    unit = "ms" if step < 1 else "s"
    if not column.is_ordered:
        return pa.array(column.categories).take(pa.array(whole, mask=is_missing))
    if column.kind == "time":
        return pa.array(whole.astype(np.int32), pa.time32(unit), mask=is_missing)
    if column.kind == "number":
        return pa.array(whole, mask=is_missing)
    moments = whole.astype("M8[M]" if column.kind == "month" else f"M8[{unit}]")
    is_day = column.kind == "month" or step == DAY
    return pa.array(moments.astype("M8[D]") if is_day else moments, mask=is_missing)
