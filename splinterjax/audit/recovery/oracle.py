"""Simulated servers of inner products, plain and by lattice splinters, and what a client knows."""

import dataclasses
import math
from typing import Protocol

import numpy as np
from scipy.special import entr

from splinterjax.audit.inputs import as_matrix
from splinterjax.core.arrays import ArrayLike
from splinterjax.core.checks import require_choice, require_count
from splinterjax.keys import secret_key
from splinterjax.schemes.lattice import Layout
from splinterjax.servers.database import Database
from splinterjax.tasks.products import inner_products

_BATCH = 64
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


class LatticeOracle(Oracle):
    """Scores from `inner_products` on a `Database` in this process, as an honest client gets them.

    As there, `noise` is relative to the query's norm: the server cannot see a query to cap it.
    Each pass of a query is counted, as a budget counts it.
    """

    def __init__(self, records: np.ndarray, noise: float, grid: float | None, seed: int) -> None:
        at_the_cap = noise * math.sqrt(records.shape[1])
        super().__init__(records, noise=at_the_cap, grid=grid, cap=1, seed=seed)
        self.noise = noise
        self.price = Database.from_records(self.records * self.step, noise=noise).info.passes

    def _replies(self, queries: np.ndarray, repeats: int) -> np.ndarray:
        # The mean of many replies is one reply with less noise. Larger records give that too, and
        # unlike a new `noise` they compile nothing.
        scale = self.step * (math.sqrt(repeats) if self.noise else 1)
        database = Database.from_records(self.records * scale, noise=self.noise, passes=self.price)
        # Batches of one size compile once.
        padded = np.pad(queries, ((0, -len(queries) % _BATCH), (0, 0)))
        batches = np.split(padded, len(padded) // _BATCH)
        key = secret_key(self.rng.bytes(32))
        scores = [inner_products(key, batch, database) for batch in batches]
        return np.concatenate(scores, dtype=float)[: len(queries)] / scale

    def reply_bytes(self, count: int) -> int:
        """The size of the reply to one query, from a database of `count` such records."""
        return Layout("scores", count, self.prior.dim).traffic(1).down

    def content_bytes(self, count: int) -> int:
        """The size of `count` such records, with each entry coded by how often its value occurs."""
        shares = np.unique(self.records, return_counts=True)[1] / self.records.size
        return math.ceil(count * self.prior.dim * entr(shares).sum() / math.log(256))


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
