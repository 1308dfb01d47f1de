"""The audit: try every method that suits a server, against the owner's own records."""

import copy
import dataclasses
import math
from collections.abc import Callable

import numpy as np

from splinterjax.audit.inputs import as_matrix
from splinterjax.audit.recovery.attempts import Attempt, attempt
from splinterjax.audit.recovery.bounds import paper_bound
from splinterjax.audit.recovery.oracle import LatticeOracle, Oracle
from splinterjax.audit.recovery.report import BudgetReport, Finding
from splinterjax.audit.recovery.strategies import Strategy, strategies
from splinterjax.core.arrays import ArrayLike
from splinterjax.core.checks import require_count
from splinterjax.servers.disclosure import rebuilt_cosines, sample_size, slots_for_exact

_BUDGETS = (0, 1, 2, 5, 10, 20, 50, 100, 200, 500, 1000)
_MOST_COLUMNS = 8192
_MOST_UNLABELLED_ENTRIES = 10**7


def audit_budget(
    records: ArrayLike,
    *,
    mode: str = "labelled",
    noise: float = 0.0,
    cap: float | None = None,
    grid: float | None = None,
    tolerance: float = 0.01,
    max_queries: int = 1_000_000,
    seed: int = 0,
    progress: Callable[[str], object] = lambda name: None,
) -> BudgetReport:
    """Find how few queries give a table's records away, exactly and approximately.

    Use it to choose a query budget: any budget that it reports is unsafe, and a smaller one may
    be too. It simulates two servers in memory. One answers plain queries, and the other is
    `Database.from_records(records, noise=noise)`.

    Args:
        records: The owner's records, of shape (count, dim).
        mode: What a plain reply holds: every score in order ("labelled"), every score in a fresh
            order ("shuffled"), or one unnamed record's score ("mixture").
        noise: The deviation of Gaussian noise on each score.
        cap: The largest entry that a plain query may have.
        grid: Round the records to multiples of this. By default their own grid is found.
        tolerance: The relative error within which a record counts as recovered.
        max_queries: Where one attempt gives up.
        seed: Seeds the queries, the noise and any sample of the records.
        progress: Called with each method's name as it starts.

    Returns:
        A report to print or plot.

    >>> records = np.random.default_rng(0).integers(2, size=(50, 40))
    >>> audit_budget(records).plain_cheapest.queries
    1
    """
    if not 0 <= tolerance < 1:
        raise ValueError(f"`tolerance` must be a relative error in [0, 1), not {tolerance}.")
    require_count(max_queries, "max_queries")
    rng = np.random.default_rng(require_count(seed, "seed", 0))
    rows = as_matrix(records, "records", None)
    count, dim = rows.shape
    if dim > _MOST_COLUMNS:
        raise ValueError(f"The audit takes at most {_MOST_COLUMNS:,} columns, not {dim:,}.")
    if mode != "labelled" and rows.size > _MOST_UNLABELLED_ENTRIES:
        raise ValueError(
            f"Only mode 'labelled' takes over {_MOST_UNLABELLED_ENTRIES:,} entries; "
            f"these records have {rows.size:,}."
        )
    # Labelled replies treat each record alone, so a sample stands for them all.
    sample = _sample(rng, rows, min(max(2e9 // dim**2, 32), 10_000))
    asked = sample if mode == "labelled" else rows
    plain = Oracle(asked, mode, noise=noise, grid=grid, cap=cap, seed=seed)
    lattice = LatticeOracle(sample, noise, grid, seed)
    prior = plain.prior
    if cap is not None:
        # Queries at the cap are unit queries under less noise.
        plain.prior = dataclasses.replace(prior, noise=prior.noise / cap, cap=1)

    def follow(strategy: Strategy, oracle: Oracle) -> Finding:
        progress(strategy.name)
        server = copy.copy(oracle)
        server.records = _sample(rng, oracle.records, strategy.most_records)

        def run(effort: int) -> Attempt:
            server.queries, server.budget = 0, max_queries
            return attempt(server, strategy.method, effort, tolerance)

        efforts = [] if strategy.obstacle else strategy.efforts
        attempts = _until_recovered(run, efforts, strategy.stride)
        return Finding(strategy.name, len(server.records), tuple(attempts), strategy.obstacle)

    budgets = [each for each in _BUDGETS if each < dim]
    typical = _sample(rng, rows, sample_size(dim)).astype(float)
    served = count if mode == "labelled" else prior.count
    # Noise is measured in grid steps, so off any grid the paper's bound has no limit.
    has_bound = prior.on_grid or not noise
    bound = paper_bound(prior.sparsity, served, dim, prior.noise) if has_bound else math.inf
    return BudgetReport(
        count=count,
        dim=dim,
        mode=mode,
        grid=plain.step if prior.on_grid else None,
        tolerance=tolerance,
        paper_bound=bound,
        plain=tuple(follow(each, plain) for each in strategies(plain.prior, max_queries)),
        lattice=tuple(follow(each, lattice) for each in strategies(lattice.prior, max_queries)),
        approximate=dict(zip(budgets, rebuilt_cosines(typical, budgets), strict=True)),
        slots_by_hand=slots_for_exact(typical),
        reply_bytes=lattice.reply_bytes(count),
        content_bytes=lattice.content_bytes(count),
    )


def _until_recovered(
    run: Callable[[int], Attempt], efforts: list[int], stride: int
) -> list[Attempt]:
    """Attempts by rising effort, up to the first success. The last of each `stride` goes first."""
    attempts: list[Attempt] = []
    for start in range(0, len(efforts), stride):
        *cheaper, dearest = efforts[start : start + stride]
        if (last := run(dearest)).recovered:
            attempts += _until_recovered(run, cheaper, 1)
            return attempts if attempts and attempts[-1].recovered else [*attempts, last]
        attempts.append(last)
    return attempts


def _sample(rng: np.random.Generator, rows: np.ndarray, most: float) -> np.ndarray:
    if len(rows) <= most:
        return rows
    # Zero records would fall to any method, and prove nothing.
    filled = np.flatnonzero(rows.any(axis=1))
    return rows[np.sort(rng.permutation(filled)[: int(most)])] if len(filled) else rows[:1]
