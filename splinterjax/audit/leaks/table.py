"""The whole audit: every scheme, run in memory on one table."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from splinterjax.audit.inputs import as_matrix
from splinterjax.audit.leaks.decoys import decoy_leaks
from splinterjax.audit.leaks.items import item_leaks
from splinterjax.audit.leaks.matrices import gram_matrices, matrix_leaks
from splinterjax.audit.leaks.queries import QUERIES, RECORDS, query_leaks, real_splinters
from splinterjax.audit.leaks.reconstruction import unit_rows
from splinterjax.audit.leaks.report import LeakReport
from splinterjax.core.arrays import ArrayLike, as_host_array
from splinterjax.core.checks import require_count
from splinterjax.core.numerics import ceil_div
from splinterjax.kernels.runtime.batching import in_threads
from splinterjax.keys import secret_key
from splinterjax.published.labels import as_classes

_LEAST_ROWS = 32
_MOST_ROWS = 16_384
_MOST_COLUMNS = 1024
_DECOY_COLUMNS = 16
_MOST_CLASSES = 16
_FARTHEST = 1e9  # deviations; the square of a fill value such as 1e30 would overflow


def _standardised(rows: np.ndarray, as_images: bool) -> np.ndarray:
    """Columns at mean 0 and deviation 1, outliers aside. Images keep their looks, at one scale."""
    if as_images:
        return rows / (np.sqrt(np.mean(rows**2)) or 1)
    low, high = np.quantile(rows, [0.01, 0.99], axis=0)
    bulk = np.where(high > low, rows.clip(low, high), rows)
    deviations = np.where(np.ptp(rows, axis=0) > 0, bulk.std(axis=0), np.inf)
    return ((rows - bulk.mean(axis=0)) / deviations).clip(-_FARTHEST, _FARTHEST)


def _pooled(labels: np.ndarray) -> np.ndarray:
    """The rarer classes as one, since the label test's time grows with their number."""
    codes, shares = as_classes(labels, len(labels))
    rank = np.argsort(-shares, kind="stable").argsort()
    return np.where(rank[codes] < _MOST_CLASSES, labels, "(others)")


def audit_leaks(
    table: ArrayLike,
    labels: Any = None,
    *,
    image_shape: Sequence[int] | None = None,
    seed: int = 0,
    progress: Callable[[str], object] = lambda name: None,
) -> LeakReport:
    """Run every scheme on rows of `table`, and measure what server and client can each recover.

    The rows serve as queries, as records, as matrices and as data for decoys. Nothing leaves the
    process.

    Args:
        table: Numbers of shape (rows, columns): at least 32 rows, and 2 to 1,024 columns.
        labels: Each row's class, for the tests of labels.
        image_shape: The height and width, if each row is a grey picture.
        seed: The same seed repeats the audit.
        progress: Called with the name of each part as it starts, from several threads.

    Returns:
        A report to print, plot or save as JSON.

    >>> from sklearn.datasets import load_wine
    >>> report = audit_leaks(*load_wine(return_X_y=True))
    >>> broken = {leak.scheme for leak in report.leaks if leak.broken and not leak.by_design}
    >>> "Paper §3, Gaussian" in broken, "Lattice (default)" in broken
    (True, False)
    """
    values = as_matrix(table, "table", None)
    if len(values) < _LEAST_ROWS or not 2 <= values.shape[1] <= _MOST_COLUMNS:
        raise ValueError(
            f"`table` needs at least {_LEAST_ROWS} rows, and from 2 to {_MOST_COLUMNS:,} columns, "
            f"not shape {values.shape}."
        )
    count, dim = values.shape
    shape = (dim,) if image_shape is None else tuple(image_shape)
    if image_shape is not None and (len(shape) != 2 or min(shape) < 1 or math.prod(shape) != dim):
        raise ValueError(f"`image_shape` must be a height and width of {dim} pixels, not {shape}.")
    if labels is not None and np.shape(labels) != (count,):
        raise ValueError(f"`labels` must have shape ({count},), not {np.shape(labels)}.")
    rng = np.random.default_rng(require_count(seed, "seed", 0))
    chosen = rng.choice(count, min(count, _MOST_ROWS), replace=False)
    rows = _standardised(values[chosen].astype(np.float64), as_images=image_shape is not None)
    rows = rows.astype(np.float32)
    # A row of zeros has no direction to recover.
    chosen, rows = chosen[rows.any(axis=1)], rows[rows.any(axis=1)]
    # Estimates are right up to a factor, so on multiples of one row a leak would score as chance.
    if len(rows) < _LEAST_ROWS or np.abs(unit_rows(rows) @ unit_rows(rows[0])).min() > 1 - 1e-12:
        raise ValueError(
            f"`table` needs {_LEAST_ROWS} rows that are not all alike, nor all on one line, as "
            "they are if one column varies and the others repeat it or are constant."
        )
    if labels is not None:
        labels = _pooled(as_host_array(labels, "labels")[chosen].astype(str))
    return _audit(count, rows, labels, shape, rng, progress)


def _audit(
    count: int,
    rows: np.ndarray,
    classes: np.ndarray | None,
    shape: tuple[int, ...],
    rng: np.random.Generator,
    progress: Callable[[str], object],
) -> LeakReport:
    from threadpoolctl import threadpool_limits

    # Mixtures hide nothing, and an ordinary key compiles faster.
    key, plain_key = secret_key(rng.bytes(32)), jax.random.key(int(rng.integers(2**31)))
    dim, varying = rows.shape[1], np.flatnonzero(np.ptp(rows, axis=0))
    columns = varying[:: ceil_div(len(varying), _DECOY_COLUMNS)]
    narrow, matrices = rows[:, columns], gram_matrices(rows, rng)
    parts = {
        "Decoys": lambda: decoy_leaks(plain_key, narrow, classes),
        "Queries": lambda: query_leaks(key, plain_key, rows, classes, shape, progress),
        "Matrices": lambda: list(matrix_leaks(key, matrices)),
        "Items": lambda: list(item_leaks(key, rows[:RECORDS])),
    }

    def run(name: str, part: Callable[[], Any]) -> Any:
        progress(name)
        return part()

    # Most of the time goes to compiling, which takes one core for each program. On busy cores,
    # BLAS's own threads make the many small decompositions a hundred times slower.
    with threadpool_limits(1, "blas"):
        found = in_threads(run, list(parts.items()))
    (of_decoys, samples), (of_queries, example), of_matrices, of_items = found
    leaks, real = (*of_queries, *of_items, *of_matrices, *of_decoys), real_splinters(dim)
    notes: tuple[str, ...] = (
        f"Measured on up to {min(len(rows), QUERIES)} queries, {min(len(rows), RECORDS)} records, "
        f"and decoys for {len(columns)} columns. The paper's schemes sent {real} splinters, and §5 "
        f"{real - 1} more as decoys.",
        "A server's chance is the score with rows shuffled; a client's, what one answer gives.",
        "A scheme that is not broken by these tests may be broken by another.",
    )
    if classes is not None and not any(leak.recovers == "query's label" for leak in leaks):
        notes += ("Queries' labels were not tested: nearly all the rows are of one class.",)
    labelled = None if classes is None else (narrow, samples, classes, columns)
    return LeakReport(count, dim, leaks, notes, example, labelled)
