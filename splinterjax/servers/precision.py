"""How many passes a database's records need, judged by searching with some of them.

A search goes wrong where two neighbours' scores differ by less than the scheme's error. So each
probe, a record used as a query, is judged by the gaps between its best scores. Nearly all gaps must
be wide, and so that no small group of records is left behind, nearly every probe must pass too.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from splinterjax.kernels.runtime.float64 import read_float64
from splinterjax.schemes.lattice.encoding import (
    CERTAIN,
    MOST_PASSES,
    PASS_BITS,
    UNIT,
    Encoding,
    error_deviation,
)
from splinterjax.schemes.lattice.packing import choose_packing

# `read(positions, columns)` gives those entries of the records as float64. Positions are sorted.
Reader = Callable[[np.ndarray, Any], np.ndarray]

_NEIGHBOURS = 10
# A group of 1% of the records has about ten probes among these.
_PROBES = 1024
# The probes are compared with this many records. A tree on a few columns finds any closer ones.
_SEARCHED, _TREE_COLUMNS = 8192, 8
_TILE_VALUES = 2**18
# float32 cannot order scores, or tell entries apart, that differ by less than this share.
_FLOAT32_TIE = 2.0**-20
# A table keeps each entry to this share of its record's bound, or better.
_STORED_ERROR = 2.0**-28
# All but this share of the gaps must be resolved. Narrower records must be so with room to spare,
# since a pass costs them little, and so must any that need a second pass at all.
_UNRESOLVED_SHARE, _WIDE, _SPARE, _PROBES_SPARE = 0.05, 100, 1000, 16
# A probe fails if its own record is within the first of these deviations of its nearest neighbour,
# or if three of its gaps are within the second.
_OWN_DEVIATIONS, _OTHER_DEVIATIONS = 3, 2


class Precision(NamedTuple):
    """The passes that some records need, and whether even those leave too many out of order."""

    passes: int
    is_hopeless: bool


class _Gaps(NamedTuple):
    """For each probe, the gaps between its best scores in order, over ‖probe‖ × their bounds.

    A gap between copies of one record is infinite.
    """

    ratios: Float[np.ndarray, "probes gaps"]
    is_seen_in_float32: Bool[np.ndarray, "probes gaps"]
    is_beside_own: Bool[np.ndarray, "probes gaps"]


def spread_sample(count: int, size: int) -> Int[np.ndarray, " about_size"]:
    """Positions below `count` that follow no period, and change little as `count` grows."""
    return np.flatnonzero(np.arange(count) * ((5**0.5 - 1) / 2) % 1 < size / count)


@np.errstate(all="ignore")
def unit_rows(rows: np.ndarray) -> np.ndarray:
    """Rows of norm 1 on the host, whatever their scale. A row of zeros stays so."""
    rows = rows / np.abs(rows).max(axis=1, keepdims=True)
    return np.nan_to_num(rows / np.linalg.norm(rows, axis=1, keepdims=True))


def _in_tiles(function: Callable[..., Any], row_values: int, *arrays: np.ndarray) -> list[Any]:
    length = max(_TILE_VALUES // row_values, 32)
    starts = range(0, len(arrays[0]), length)
    tiles = [function(*(array[start : start + length] for array in arrays)) for start in starts]
    return [np.concatenate(parts) for parts in zip(*tiles, strict=True)]


def _best_of(rows: np.ndarray, probes: np.ndarray, is_distance: bool) -> np.ndarray:
    """Each probe's best among `rows`, in no order."""
    halves = is_distance * np.einsum("ij,ij->i", rows, rows)[None] / 2
    kept = min(_NEIGHBOURS + 1, len(rows))

    def search(probes: np.ndarray) -> list[np.ndarray]:
        return [np.argpartition(halves - probes @ rows.T, kept - 1, axis=1)[:, :kept]]

    return _in_tiles(search, len(rows) // 4 + 1, probes)[0]


def _close_to(
    read: Reader, count: int, probed: np.ndarray, probes: np.ndarray, is_cosine: bool
) -> np.ndarray:
    """The nearest of all records in the columns that vary most, as any near copy must be."""
    from scipy.spatial import KDTree

    distinct = np.count_nonzero(np.diff(np.sort(probes, axis=0), axis=0), axis=0)
    points = read(np.arange(count), np.sort(np.argsort(-distinct, kind="stable")[:_TREE_COLUMNS]))
    points = unit_rows(points) if is_cosine else points / (np.abs(points).max() or 1)
    tree = KDTree(points, leafsize=64, balanced_tree=False, compact_nodes=False)
    return tree.query(points[probed], _NEIGHBOURS + 1)[1]


def _measure(encoding: Encoding, read: Reader, exponents: np.ndarray, slack: float) -> _Gaps:
    # In units of the largest record, no product overflows.
    count, unit, metric = len(exponents), 2.0 ** -max(int(exponents.max()), -1000), encoding.metric
    centre, radius = map(read_float64, (encoding.centre_bits, encoding.radius_bits))

    def oriented(positions: np.ndarray) -> np.ndarray:
        rows = read(positions, slice(None))
        if metric == "cosine":
            return unit_rows(rows) * unit
        return rows * unit if centre is None else (rows - centre[None]) * unit

    probed, searched = spread_sample(count, _PROBES), spread_sample(count, _SEARCHED)
    rows = oriented(searched)
    probes = rows[np.searchsorted(searched, probed)]
    candidates = _best_of(rows, probes, metric != "dot")
    if len(searched) < count:
        close = _close_to(read, count, probed, probes, metric == "cosine")
        others, numbers = np.unique(close, return_inverse=True)
        candidates = np.hstack([candidates, len(rows) + numbers.reshape(close.shape)])
        rows, searched = np.vstack([rows, oriented(others)]), np.hstack([searched, others])
    bounds = np.ldexp(unit, exponents[searched].astype(np.int32))
    typical = np.median(np.abs(probes), axis=0)

    def gaps_of(probes: np.ndarray, candidates: np.ndarray) -> _Gaps:
        # Again from each pair alone, so that equal records tie exactly and close ones lose nothing.
        if metric == "dot":
            scores = np.einsum("pkd,pd->pk", rows[candidates], probes)
        else:
            differences = rows[candidates] - probes[:, None]
            scores = np.einsum("pkd,pkd->pk", differences, differences) / -2
        # A record that both searches found counts once.
        places = np.argsort(searched[candidates], axis=1)
        candidates, scores = (np.take_along_axis(x, places, 1) for x in (candidates, scores))
        scores[:, 1:][np.diff(searched[candidates], axis=1) == 0] = -np.inf
        order = np.argsort(-scores, axis=1)[:, : _NEIGHBOURS + 1]
        best, scores = (np.take_along_axis(x, order, 1) for x in (candidates, scores))
        gaps, found = -np.diff(scores, axis=1), rows[best]
        pairs = np.hypot(bounds[best[:, 1:]], bounds[best[:, :-1]])
        rounding = _FLOAT32_TIE * (np.abs(found[:, 1:]) + typical) + slack * pairs[..., None]
        is_real = (np.abs(np.diff(found, axis=1)) > rounding).any(axis=2)
        is_real &= gaps > _FLOAT32_TIE * np.abs(scores[:, 1:])
        norms = np.linalg.norm(probes, axis=1, keepdims=True)
        ratios = gaps / (np.hypot(norms, (radius or 0) * unit) * pairs)
        own = norms**2 * (1 + _FLOAT32_TIE) if metric == "dot" else 0
        return _Gaps(
            np.where(is_real, ratios, np.inf),
            (metric == "l2") | (ratios > _FLOAT32_TIE / 4),
            (np.cumsum(is_real, axis=1) == 1) & (scores[:, 1:] <= own),
        )

    return _Gaps(*_in_tiles(gaps_of, candidates.shape[1] * rows.shape[1], probes, candidates))


@np.errstate(all="ignore")
def judge(
    encoding: Encoding, read: Reader, exponents: Int[np.ndarray, " n"], is_decoded: bool = False
) -> Precision:
    """The passes for the records that `read` gives, whose norms have these `exponents`.

    `is_decoded` says that some come from a table, so that even copies differ by its rounding.
    """
    gaps = _measure(encoding, read, exponents, _STORED_ERROR * is_decoded)
    if not np.isfinite(gaps.ratios).any():
        return Precision(1, False)
    dim = read(np.arange(1), slice(None)).shape[1]
    packing = choose_packing(len(exponents), encoding.columns(dim) // encoding.passes)
    deviations = gaps.ratios / (UNIT * error_deviation(packing))
    # From here on, a margin of 1 is just enough for one pass.
    real = deviations[np.isfinite(deviations)] / CERTAIN
    narrow, typical = np.quantile(real, [_UNRESOLVED_SHARE, 0.5], method="higher")
    deviations = np.where(gaps.is_seen_in_float32, deviations, np.inf)
    own = np.where(gaps.is_beside_own, deviations, np.inf).min(axis=1) / _OWN_DEVIATIONS
    third = np.sort(deviations, axis=1)[:, 2:].min(axis=1, initial=np.inf) / _OTHER_DEVIATIONS
    # One stray probe among many is no group.
    worst = np.sort(np.minimum(own, third))[int(len(own) >= _PROBES // 2)]
    if narrow >= max(_WIDE / dim, 1) and worst >= 1:
        return Precision(1, False)
    passes = 2 if min(narrow / _SPARE, worst / _PROBES_SPARE) * 2.0**PASS_BITS >= 1 else MOST_PASSES
    least = 2.0 ** (-PASS_BITS * (passes - 1))
    return Precision(passes, bool(typical < least or np.sum(third < least) >= _PROBES // 100))
