"""Which methods suit a server, and the efforts at which to try each, cheapest first."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from splinterjax.audit.recovery.algebraic import fourier, vandermonde
from splinterjax.audit.recovery.aligned import sum_alignment, sum_and_difference, triplets
from splinterjax.audit.recovery.attempts import Method, scaled
from splinterjax.audit.recovery.bounds import row_count
from splinterjax.audit.recovery.joint import joint_fit
from splinterjax.audit.recovery.labelled import least_squares, packing, sparse_recovery
from splinterjax.audit.recovery.oracle import Prior

_SLOW = "too slow to simulate at this size"


class Strategy(NamedTuple):
    """A method and its efforts, or the obstacle to trying it. Some take only a sample.

    Where more effort only helps, `stride` efforts at a time are passed over until one succeeds.
    """

    name: str
    method: Method
    efforts: list[int]
    obstacle: str | None = None
    most_records: float = math.inf
    stride: int = 1


def strategies(prior: Prior, most_queries: int) -> Iterator[Strategy]:
    """Every method for this kind of reply. The limits on size keep each to seconds."""
    suited = _labelled if prior.mode == "labelled" else _unlabelled
    yield from suited(prior, most_queries)
    if prior.noise and prior.cap is None:
        for each in suited(dataclasses.replace(prior, noise=0.0), most_queries):
            if not each.obstacle and each.method not in (packing, vandermonde):
                yield each._replace(name=f"{each.name}, scaled", method=scaled(each.method))


def _ladder(low: float, high: float, ratio: float = 2) -> list[int]:
    """Whole numbers from `low` up to `high`, each about `ratio` times the last."""
    rungs = math.floor(math.log(high / low, ratio)) + 1 if high >= low else 0
    return sorted({math.ceil(low * ratio**rung) for rung in range(rungs)})


def _first(*obstacles: tuple[object, str]) -> str | None:
    """The reason of the first obstacle that stands, if any does."""
    return next((reason for stands, reason in obstacles if stands), None)


def _labelled(prior: Prior, most_queries: int) -> Iterator[Strategy]:
    dim, sparsity = prior.dim, prior.sparsity
    most_digits = int(50 / math.log2(max(prior.high - prior.low, 1) + 1)) if prior.on_grid else 0
    digits = {-(-dim // count): count for count in range(min(most_digits, dim), 1, -1)}
    yield Strategy("packing", packing, [*digits.values()], None if digits else "no coarse grid")

    most_rows = min(4 * dim if prior.noise else dim, 1e7 / sparsity**2, 1e7 / dim)
    rows = _ladder(max(2 * sparsity, row_count(sparsity, dim) / 4), most_rows, 1.15)
    obstacle = _first((3 * sparsity > dim, "the records are dense"), (not rows, _SLOW))
    most_records = min(max(200 // sparsity, 4), 32)
    yield Strategy("sparse recovery", sparse_recovery, rows, obstacle, most_records)

    order = 1 << (dim - 1).bit_length()
    repeats = _ladder(1, most_queries // order, 1.3) if prior.noise else []
    queries = {-(-dim * part // 4) for part in range(1, 5)} | {order * count for count in repeats}
    yield Strategy("least squares", least_squares, sorted(queries), stride=4 if repeats else 1)


def _unlabelled(prior: Prior, most_queries: int) -> Iterator[Strategy]:
    count, dim, sparsity = prior.count, prior.dim, prior.sparsity
    mixture, rows = prior.mode == "mixture", row_count(sparsity, dim)
    off_grid, capped = (not prior.on_grid, "no grid"), (prior.cap, "queries are capped")
    if prior.noise:
        fewest = max(prior.noise**2, 1) * (2 * count if mixture else 1)
        batches = _ladder(fewest, most_queries / rows)
    else:
        batches = [math.ceil(count * math.log(1000 * count)) if mixture else 1]
        reads = [2 * sparsity + 1, dim] if 2 * sparsity + 1 < min(dim, 64) else [dim]
        slow = count * dim * (dim + count) > 3e8 and mixture
        yield Strategy("Fourier rows", fourier, reads, _first((slow, _SLOW)))
        slow = dim * sparsity > 5000 or count > 32
        yield Strategy("Algorithm 1", vandermonde, batches, _first(off_grid, capped, (slow, _SLOW)))

    shared = off_grid, (not batches, "too noisy to denoise"), (rows**2 * dim > 1e9, _SLOW)
    many = count > 6 or prior.noise > 8, _SLOW
    yield Strategy("sum alignment", sum_alignment, batches, _first(*shared, many))
    if count == 2:
        yield Strategy("Algorithm 2", sum_and_difference, batches, _first(*shared, many))
    method = functools.partial(triplets, spread=max(10, count**3 // 12))
    obstacle = _first(*shared, capped, many if prior.noise else (count > 32, _SLOW))
    yield Strategy("Algorithm 3", method, batches, obstacle)

    scores = 1 if mixture else count
    most_scores = min(3e7 / count / (dim + min(2 * sparsity, dim) ** 2), 2**15)
    queries = _ladder(4 * count * sparsity / scores, most_scores / scores)
    yield Strategy("joint fit", joint_fit, queries, _first((count > 8 or not queries, _SLOW)))
