"""Synthetic rows from a run's certified decoys."""

from collections.abc import Iterator

import jax
import numpy as np

from splinterjax.cli.run_folder import mixture_of, moments_of
from splinterjax.decoys.runs import Run, Schema
from splinterjax.stats.mixture import Mixture

_BLOCK_CELLS = 2**22
_MOST_POOLED = 16


def _pooled(decoys: Mixture, rng: np.random.Generator) -> Mixture:
    """An even blend of a few decoys. It is within τ of the target, since each of them is."""
    moments = {name: np.asarray(values) for name, values in moments_of(decoys).items()}
    count = np.clip(_BLOCK_CELLS // moments["covariances"][0].size, 1, _MOST_POOLED)
    chosen = rng.permutation(len(moments["weights"]))[:count]
    moments = {name: np.concatenate(values[chosen]) for name, values in moments.items()}
    return mixture_of(moments | {"weights": moments["weights"] / len(chosen)})


def draw_rows(
    run: Run, schema: Schema, count: int, seed: int | None
) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
    """Blocks of rows in the table's form, with their labels if it has classes."""
    rng = np.random.default_rng(seed)
    source = _pooled(run.decoys, rng)
    whole = np.array([column.whole for column in schema.columns])
    # A missing bound becomes NaN, which fmax and fmin pass over.
    lower, upper = np.array([(column.lower, column.upper) for column in schema.columns], float).T
    lower, upper = np.where(whole, np.ceil(lower), lower), np.where(whole, np.floor(upper), upper)
    length = min(count, max(1, _BLOCK_CELLS // (source.dim + source.components)))
    for start in range(0, count, length):
        draws = source.sample(jax.random.key(rng.integers(2**31)), length)
        labels = None
        if schema.classes:
            # The target's odds at each draw keep rows and labels together within τ of its own.
            odds = np.cumsum(run.target.responsibilities(draws), axis=1, dtype=float)
            components = (odds < rng.random((length, 1)) * odds[:, -1:]).sum(axis=1)
            labels = np.array(schema.classes)[components[: count - start]]
        rows = np.array(draws)[: count - start]
        rows[:, whole] = np.rint(rows[:, whole])
        yield np.fmin(np.fmax(rows, lower), upper).astype(rows.dtype), labels
