"""A simulated inner-product server over records in memory, and what its client knows."""

import dataclasses
import math
from typing import Protocol

import numpy as np

from splinterjax.audit.inputs import as_matrix
from splinterjax.core.arrays import ArrayLike
from splinterjax.core.checks import require_choice, require_count

MODES = ("labelled", "shuffled", "mixture")


class Failure(Exception):
    """A method gave up, or the oracle refused its query."""


@dataclasses.dataclass(frozen=True)
class Prior:
    """What the client knows. `low`, `high` and `noise` are in grid steps."""

    mode: str
    count: int
    dim: int
    sparsity: int
    low: float
    high: float
    on_grid: bool
    noise: float
    cap: float | None


class Client(Protocol):
    """All that a method may use: it never sees the records."""

    prior: Prior
    rng: np.random.Generator

    def ask(self, queries: np.ndarray, repeats: int = 1) -> np.ndarray:
        """One row of replies per query."""


class Oracle:
    """Answers queries with inner products, in grid steps, and counts them.

    A reply holds every record's score in order ("labelled"), every score in a fresh order
    ("shuffled"), or the score of one unnamed record ("mixture"). Each score gets Gaussian
    `noise`. Records are rounded to multiples of `grid`; by default their own grid is found.
    No entry of a query may exceed `cap`, and no more than `budget` queries are answered.

    >>> oracle = Oracle([[1.0, 0.5], [0.0, -2.0]])
    >>> oracle.ask(np.array([[1, 1]])) * oracle.step, oracle.queries
    (array([[ 1.5, -2. ]]), 1)
    """

    price = 1  # what one query counts for

    def __init__(
        self,
        records: ArrayLike,
        mode: str = "labelled",
        *,
        noise: float = 0.0,
        grid: float | None = None,
        cap: float | None = None,
        budget: float = math.inf,
        seed: int = 0,
    ) -> None:
        require_choice(mode, "mode", MODES)
        if not 0 <= noise < math.inf:
            raise ValueError(f"`noise` must be a finite standard deviation, not {noise}.")
        for name, value in (("grid", grid), ("cap", cap)):
            if value is not None and not 0 < value < math.inf:
                raise ValueError(f"`{name}` must be positive and finite, not {value}.")
        rows = as_matrix(records, "records")
        if not np.abs(rows).max() > (grid or 0) / 2:
            raise ValueError("Every record is zero on this grid, so there is nothing to recover.")

        grid = grid or find_grid(rows)
        peaks = np.abs(rows).max(axis=1)
        # Off any grid, a step is merely a unit far below the smallest record.
        self.step = grid or 1e-6 * float(peaks[peaks > 0].min())
        rows = np.round(rows / self.step) if grid else rows / self.step
        self.records = rows if mode == "labelled" else np.unique(rows, axis=0)
        count, dim = self.records.shape
        sparsity = int(np.count_nonzero(rows, axis=1).max())
        self.prior = Prior(
            mode, count, dim, sparsity, rows.min(), rows.max(), bool(grid), noise / self.step, cap
        )
        self.budget, self.queries, self.rng = budget, 0, np.random.default_rng(seed)

    def ask(self, queries: np.ndarray, repeats: int = 1) -> np.ndarray:
        """Send each query `repeats` times. Labelled replies are averaged, and others pooled."""
        queries, cap, dim = np.asarray(queries), self.prior.cap, self.prior.dim
        if queries.ndim != 2 or queries.shape[1] != dim:
            raise ValueError(f"`queries` must have shape (queries, {dim}), not {queries.shape}.")
        require_count(repeats, "repeats")
        if cap is not None and np.abs(queries).max(initial=0) > cap * (1 + 1e-12):
            raise Failure(f"its queries exceed the cap of {cap:g}")
        if self.queries + (cost := len(queries) * repeats * self.price) > self.budget:
            raise Failure(f"it needs over {self.budget:,} queries")
        self.queries += cost
        return self._replies(queries, repeats)

    def _replies(self, queries: np.ndarray, repeats: int) -> np.ndarray:
        exact, noise = queries.dtype == object, self.prior.noise
        scores = queries @ (self.records.astype(int).astype(object) if exact else self.records).T
        if self.prior.mode == "labelled":
            noise /= math.sqrt(repeats)
        elif self.prior.mode == "shuffled":
            scores = self.rng.permuted(np.tile(scores, repeats), axis=1)
        else:
            drawn = self.rng.integers(self.prior.count, size=(len(queries), repeats))
            scores = np.take_along_axis(scores, drawn, axis=1)
        return scores + self.rng.normal(0, noise, scores.shape) if noise else scores


def find_grid(records: np.ndarray) -> float | None:
    """The widest step of which every entry is a multiple, up to 2²⁴ steps and float32 rounding.

    >>> find_grid(np.array([0.15, -0.4, 2.0])), find_grid(np.sqrt([2, 3, 5]))
    (0.05, None)
    """
    values = np.unique(np.abs(records))
    top, gap = values[-1], np.diff(np.union1d(values, 0)).min()
    steps = [base ** (np.floor(math.log(top, base)) - np.arange(25)) for base in (2.0, 10.0)]
    # Under a large offset, a step wider than the records' differences would pass as rounding.
    widest = 1.01 * (np.ptp(records, axis=0).max() or top)
    candidates = [top / np.round(top / gap), *np.concatenate(steps)]
    for step in sorted((s for s in candidates if top / 2**24 <= s <= widest), reverse=True):
        # A few values rule out most steps.
        if _on_grid(values[-64:] / step) and _on_grid(values / step):
            return float(step * np.gcd.reduce(np.round(values / step).astype(int)))
    return None


def _on_grid(levels: np.ndarray) -> bool:
    return bool((np.abs(levels - np.round(levels)) <= np.minimum(2e-7 * levels, 1e-3)).all())
