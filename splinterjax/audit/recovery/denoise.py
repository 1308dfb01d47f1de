"""From repeats of one query to its scores: the means of an equal mixture of Gaussians."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import ndtr

from splinterjax.audit.inputs import as_matrix
from splinterjax.audit.recovery.decode import in_float64
from splinterjax.audit.recovery.oracle import Client
from splinterjax.core.checks import require_count
from splinterjax.kernels.linalg.dense import map_loops

_CHUNK = 8
_MOST_MEANS = 10  # each step tries 3^count shifts


def denoise(client: Client, queries: np.ndarray, batch: int) -> np.ndarray:
    """Each query's sorted scores, from at most `batch` repeats; NaN where some stayed unseen."""
    prior = client.prior
    if not len(queries):
        return np.empty((0, prior.count))
    if prior.noise:
        return grid_likelihood(client.ask(queries, batch), prior.count, prior.noise)
    if prior.mode == "shuffled":
        return np.sort(client.ask(queries))
    return np.array([_collect(client, query, batch) for query in queries])


def _collect(client: Client, query: np.ndarray, batch: int) -> list[float]:
    count = client.prior.count
    seen: set[float] = set()
    while len(seen) < count and batch:
        repeats = min(max(count - len(seen), count // 8), batch)
        seen.update(client.ask(query[None], repeats)[0].tolist())
        batch -= repeats
    return sorted(seen) if len(seen) == count else [np.nan] * count


def _histogram(replies: np.ndarray, means: np.ndarray, noise: float) -> tuple[np.ndarray, ...]:
    """Counts in the occupied bins of width σ/4, and each bin's probability under each mean."""
    bins, counts = np.unique(np.floor(replies * 4 / noise), return_counts=True)
    distance = np.abs((bins + 0.5) / 4 - means[:, None] / noise)
    return counts, np.maximum(ndtr(0.125 - distance) - ndtr(-0.125 - distance), 1e-300)


def grid_likelihood(replies: np.ndarray, count: int, noise: float) -> np.ndarray:
    """For each row of replies, the likeliest `count` sorted integer means, by local search.

    >>> replies = np.random.default_rng(0).normal(np.tile([-1, 2], (1, 100)))
    >>> grid_likelihood(replies, 2, 1.0)
    array([[-1.,  2.]])
    """
    replies = as_matrix(replies, "replies")
    if not (require_count(count, "count") <= _MOST_MEANS and noise > 0):
        raise ValueError(
            f"`count` must be at most {_MOST_MEANS} and `noise` positive, not {count} and {noise}."
        )
    reach = 2 if noise > 2 and count <= 5 else 1
    shifts = np.array(list(itertools.product(range(-reach, reach + 1), repeat=count)))
    starts = np.round(
        np.quantile(replies, (np.arange(count) + 0.5) / count, axis=1, method="lower")
    )
    grids = [np.unique(np.unique(np.round(row))[:, None] + [-1, 0, 1]) for row in replies]
    histograms = [_histogram(*pair, noise) for pair in zip(replies, grids, strict=True)]

    # Round every size up, so that few programs are compiled.
    sizes = [
        (len(replies), _CHUNK),
        *zip(np.max([p.shape for _, p in histograms], 0), (32, 64), strict=True),
    ]
    rows, width, bins = (size + -size % multiple for size, multiple in sizes)
    counts, chances = np.zeros((rows, bins)), np.full((rows, width, bins), 1e-300)
    places = np.zeros((rows, count), int)
    for row, (filled, chance) in enumerate(histograms):
        counts[row, : len(filled)], chances[row, : len(chance), : len(filled)] = filled, chance
        places[row] = np.searchsorted(grids[row], starts[:, row])
    chunks = zip(*(np.split(a, rows // _CHUNK) for a in (counts, chances, places)), strict=True)
    places = np.concatenate([in_float64(_climb, chunk, shifts) for chunk in chunks])
    return np.sort([grid.take(at, mode="clip") for grid, at in zip(grids, places, strict=False)])


@jax.jit
def _climb(batch: tuple[Array, Array, Array], shifts: Array) -> Array:
    """Take the best joint shift of the means, or move of one mean to anywhere, until none helps."""

    def climb(problem: tuple[Array, Array, Array]) -> Array:
        counts, chances, start = problem
        anywhere, moved = jnp.arange(len(chances)), jnp.eye(len(start), dtype=bool)

        def step(state: Any) -> Any:
            places, score, _ = state
            jumps = jnp.where(moved[None], anywhere[:, None, None], places[None, None])
            options = jnp.concatenate([places[None] + shifts, jumps.reshape(-1, len(start))])
            options = options.clip(0, len(chances) - 1)
            scores = jnp.log(sum(chances[column] for column in options.T)) @ counts
            return options[scores.argmax()], scores.max(), scores.max() > score + 1e-9

        initial = (start, jnp.array(-jnp.inf), jnp.array(True))
        return jax.lax.while_loop(lambda state: state[2], step, initial)[0]

    return map_loops(climb, batch)


def minimum_distance(replies: np.ndarray, count: int, noise: float, means: range) -> np.ndarray:
    """Scheffé's estimator of `count` sorted means among `means`, from one batch of replies.

    It picks the mixture closest to the replies on every set where one candidate is likelier
    than another. Its cost is cubic in the candidates, so it is only a reference.
    """
    choices = np.array(
        list(itertools.islice(itertools.combinations_with_replacement(means, count), 301))
    )
    if len(choices) > 300:
        raise ValueError("Minimum distance compares at most 300 mixtures; use grid_likelihood.")
    edges = np.arange(means[0] - 6 * noise, means[-1] + 6 * noise, noise / 4)
    below = ndtr((edges - choices[..., None]) / noise).mean(axis=1)
    chances = np.diff(below, prepend=0, append=1)
    seen = np.bincount(np.searchsorted(edges, replies), minlength=len(edges) + 1) / len(replies)
    sets = (chances[:, None] >= chances).reshape(-1, len(seen))
    return choices[np.abs((chances - seen) @ sets.T).max(axis=1).argmin()]
