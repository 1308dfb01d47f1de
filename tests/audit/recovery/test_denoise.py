import itertools

import numpy as np
import pytest
from scipy import special

from splinterjax.audit.recovery import grid_likelihood, minimum_distance


def draw(rng, means, noise, batch):
    picks = rng.integers(means.shape[1], size=(len(means), batch))
    return rng.normal(np.take_along_axis(means, picks, axis=1), noise)


@pytest.mark.parametrize(
    ("count", "noise", "batch"),
    [(2, 0.5, 32), (2, 1, 128), (2, 4, 4096), (3, 1, 256), (5, 1, 1024)],
)
def test_crowded_means_are_found_exactly(rng, count, noise, batch):
    means = np.sort(rng.integers(-2, 3, (100, count)))
    found = grid_likelihood(draw(rng, means, noise, batch), count, noise)
    assert (found == means).all(axis=1).mean() >= 0.9


def test_distant_and_repeated_means_are_found(rng):
    means = np.array([[-(10**9), 7, 7], [-40, 0, 10**6]])
    assert (grid_likelihood(draw(rng, means, 1, 256), 3, 1) == means).all()


def test_local_search_agrees_with_exhaustive_likelihood_on_short_batches(rng):
    replies = draw(rng, rng.integers(-2, 3, (100, 2)), 1, 12)
    pairs = np.array(list(itertools.combinations_with_replacement(range(-6, 7), 2)))
    squares = (replies[:, None, :, None] - pairs[:, None]) ** 2
    best = pairs[special.logsumexp(-squares / 2, axis=3).sum(axis=2).argmax(axis=1)]
    # Binning the replies decides a few near ties otherwise.
    assert (grid_likelihood(replies, 2, 1) == best).all(axis=1).mean() >= 0.9


def test_minimum_distance_finds_crowded_means(rng):
    means = np.sort(rng.integers(-2, 3, (100, 2)))
    found = [minimum_distance(row, 2, 1, range(-2, 3)) for row in draw(rng, means, 1, 128)]
    assert (found == means).all(axis=1).mean() >= 0.9
    with pytest.raises(ValueError, match="at most 300"):
        minimum_distance(np.zeros(4), 5, 1, range(1000))
