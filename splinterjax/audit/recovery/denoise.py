"""From repeats of one query to its scores: the means of an equal mixture of Gaussians."""

import itertools
import math

import numpy as np
from scipy.special import ndtr

from splinterjax.audit.inputs import as_matrix
from splinterjax.audit.recovery.oracle import Client
from splinterjax.core.checks import require_count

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
    starts = np.quantile(replies, (np.arange(count) + 0.5) / count, axis=1, method="lower").T
    pairs = zip(replies, np.round(starts), strict=True)
    return np.sort([_climb(row, start, shifts, noise) for row, start in pairs])


def _climb(replies: np.ndarray, start: np.ndarray, shifts: np.ndarray, noise: float) -> np.ndarray:
    """Take the best joint shift of the means, or move of one mean to anywhere, until none helps."""
    grid = np.unique(np.unique(np.round(replies))[:, None] + [-1, 0, 1])
    # Replies are counted in bins of width σ/4. `chances` has each bin's under each possible mean.
    bins, counts = np.unique(np.floor(replies * 4 / noise), return_counts=True)
    distance = np.abs((bins + 0.5) / 4 - grid[:, None] / noise)
    chances = np.maximum(ndtr(0.125 - distance) - ndtr(-0.125 - distance), 1e-300)

    anywhere, moved = np.arange(len(grid))[:, None, None], np.eye(len(start), dtype=bool)
    places, best = np.searchsorted(grid, start), -np.inf
    while True:
        jumps = np.where(moved, anywhere, places).reshape(-1, len(start))
        options = np.vstack([places + shifts, jumps]).clip(0, len(grid) - 1)
        scores = np.log(sum(chances[column] for column in options.T)) @ counts
        if not scores.max() > best + 1e-9:
            return grid[places]
        places, best = options[scores.argmax()], scores.max()


def minimum_distance(replies: np.ndarray, count: int, noise: float, means: range) -> np.ndarray:
    """Scheffé's estimator of `count` sorted means among `means`, from one batch of replies.

    It picks the mixture closest to the replies on every set where one candidate is likelier
    than another. Its cost is cubic in the candidates, so it is only a reference.
    """
    if math.comb(len(means) + count - 1, count) > 300:
        raise ValueError("Minimum distance compares at most 300 mixtures; use grid_likelihood.")
    choices = np.array(list(itertools.combinations_with_replacement(means, count)))
    edges = np.arange(means[0] - 6 * noise, means[-1] + 6 * noise, noise / 4)
    below = ndtr((edges - choices[..., None]) / noise).mean(axis=1)
    chances = np.diff(below, prepend=0, append=1)
    seen = np.bincount(np.searchsorted(edges, replies), minlength=len(edges) + 1) / len(replies)
    sets = (chances[:, None] >= chances).reshape(-1, len(seen))
    return choices[np.abs((chances - seen) @ sets.T).max(axis=1).argmin()]
