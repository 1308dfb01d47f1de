"""Running one method against an oracle, and judging it against the true records."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np
from scipy.spatial import KDTree

from splinterjax.audit.recovery.oracle import Client, Failure, Oracle
from splinterjax.core.checks import require_count

Method = Callable[[Client, int], np.ndarray]


@dataclasses.dataclass(frozen=True)
class Attempt:
    """One run of a method. It has `records` if it recovered them all, and otherwise a `failure`.

    `error` is the worst record's relative error, or NaN if the method gave up.
    """

    queries: int
    error: float = math.nan
    median_error: float = math.nan
    failure: str | None = None
    records: np.ndarray | None = dataclasses.field(default=None, repr=False)

    @property
    def recovered(self) -> bool:
        """Whether every record was within the tolerance."""
        return self.failure is None


def attempt(oracle: Oracle, method: Method, effort: int, tolerance: float = 0.0) -> Attempt:
    """Run `method` at one effort: its count of queries, of repeats, or of digits to a score.

    >>> from splinterjax.audit.recovery import packing
    >>> attempt(Oracle([[1, 0, 1, 1], [0, 1, 1, 0]]), packing, 4)
    Attempt(queries=1, error=0.0, median_error=0.0, failure=None)
    """
    require_count(effort, "effort")
    before, truth = oracle.queries, oracle.records
    try:
        estimates = method(oracle, effort)
        if not np.isfinite(estimates).all():
            raise Failure("its fit diverged")
    except Failure as failure:
        return Attempt(oracle.queries - before, failure=str(failure))
    if oracle.prior.on_grid:
        estimates = np.round(estimates).clip(oracle.prior.low, oracle.prior.high)
    if oracle.prior.mode != "labelled":
        estimates = estimates[KDTree(estimates).query(truth)[1]]
    errors = np.linalg.norm(estimates - truth, axis=1) / _sizes(truth)
    figures = oracle.queries - before, float(errors.max()), float(np.median(errors))
    if errors.max() <= tolerance:
        return Attempt(*figures, records=estimates * oracle.step)
    return Attempt(*figures, failure=f"its worst relative error was {errors.max():.2g}")


def _sizes(records: np.ndarray) -> np.ndarray:
    """Each record's norm, or its distance from the others if a shared offset makes that smaller."""
    distances = np.linalg.norm(records - np.median(records, axis=0), axis=1)
    sizes = np.linalg.norm(records, axis=1)
    if distances.any():
        sizes = np.minimum(sizes, np.maximum(distances, np.median(distances[distances > 0])))
    return np.where(sizes > 0, sizes, sizes[sizes > 0].min())


def scaled(method: Method) -> Method:
    """`method` with queries so large that the noise is lost in rounding. A cap stops it."""
    return lambda client, effort: method(_Scaled(client), effort)


class _Scaled:
    def __init__(self, client: Client) -> None:
        self.client, self.rng = client, client.rng
        self.prior = dataclasses.replace(client.prior, noise=0.0)

    def ask(self, queries: np.ndarray, repeats: int = 1) -> np.ndarray:
        # Powers of two scale exactly, and the finer one keeps every digit of real-valued scores.
        coarse, fine = 2.0 ** math.frexp(16 * self.client.prior.noise)[1], 2.0**100
        return np.round(self.client.ask(queries * coarse * fine, repeats) / coarse) / fine
