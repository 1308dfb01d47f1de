"""What a target remembers of its table, so that draws can look like the table's rows."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from splinterjax.core.pytrees import pytree, static
from splinterjax.stats.mixture import Mixture

LEAST_ROWS = 10  # behind anything that is stored, as is usual for a cell of published statistics
_BLOCK_CELLS = 2**21


class TargetColumn(msgspec.Struct, frozen=True, omit_defaults=True):
    """One column of a table.

    Attributes:
        name: Its name.
        whole: Whether draws are rounded to whole numbers.
        lower: The least value that a draw may have, if there is one.
        upper: The greatest value that a draw may have, if there is one.
    """

    name: str
    whole: bool = False
    lower: float | None = None
    upper: float | None = None


class Schema(msgspec.Struct, frozen=True, omit_defaults=True):
    """The columns of a target's table, and how the target was fitted.

    Attributes:
        columns: One for each dimension of the target.
        label: The name of the column of labels, if draws get labels.
        classes: The label of each of the target's components.
        rows: How many rows the target rests on. A private fit does not keep that.
        epsilon: The ε of a private fit. Only the draws of a private fit are safe to publish.
    """

    columns: tuple[TargetColumn, ...]
    label: str | None = None
    classes: tuple[str, ...] | None = None
    rows: int | None = None
    epsilon: float | None = None


@pytree
class Target(Mixture):
    """What `fit_target` returns: a mixture that remembers its table's columns.

    Attributes:
        schema: The columns' names and ranges, which `train_decoys` keeps for drawing rows.
    """

    schema: Schema = static()


def with_schema(mixture: Mixture, schema: Schema) -> Target:
    """The same distribution, as a target."""
    return Target(mixture.weights, mixture.means, mixture.covariances, schema)


def without_schema(target: Any) -> Any:
    """A target as a plain mixture, so that tables of one shape share compiled programs."""
    if not isinstance(target, Target):
        return target
    return Mixture(target.weights, target.means, target.covariances)


def numbered_names(count: int) -> list[str]:
    """Names for columns that have none. Bare positions would pass for a row of data."""
    return [f"column_{place}" for place in range(count)]


def row_slices(rows: int, width: int) -> Iterator[slice]:
    """Slices of a table that are small enough to copy."""
    length = max(1, _BLOCK_CELLS // width)
    return (slice(start, start + length) for start in range(0, rows, length))


def _round_below(value: float, span: float) -> float:
    """A round number that is less than `value` by at most a quarter of `span`, or else zero."""
    digits = -math.floor(math.log10(span / 4))
    rounded = round(value, digits)
    below = rounded if rounded < value else round(rounded - 10.0**-digits, digits)
    return 0.0 if below <= 0 <= value else below


def observed_columns(
    rows: np.ndarray, used: np.ndarray, names: Sequence[str]
) -> list[TargetColumn]:
    """Which columns of the `used` rows hold whole numbers, and the range of each.

    An end of a range is exact only if many rows share it. Otherwise it is rounded outwards, so
    that no single row's value is stored.
    """

    def used_blocks() -> Iterator[np.ndarray]:
        parts = (np.asarray(rows[block][used[block]], float) for block in row_slices(*rows.shape))
        return filter(len, parts)

    extremes = np.array([(values.min(axis=0), values.max(axis=0)) for values in used_blocks()])
    ends = np.array([extremes[:, 0].min(axis=0), extremes[:, 1].max(axis=0)])
    whole, at_ends = np.abs(ends).max(axis=0) < 2**53, np.zeros(ends.shape, int)
    for values in used_blocks():
        whole &= (values == np.rint(values)).all(axis=0)
        at_ends += (values[None] == ends[:, None]).sum(axis=1)
    columns = []
    for place, name in enumerate(names):
        (low, high), is_shared = ends[:, place].tolist(), at_ends[:, place] >= LEAST_ROWS
        lower = low if is_shared[0] else _round_below(low, high - low)
        upper = high if is_shared[1] else 0.0 - _round_below(-high, high - low)
        columns.append(TargetColumn(name, bool(whole[place]), lower, upper))
    return columns
