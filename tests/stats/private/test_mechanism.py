"""The three things that the guarantee rests on: the accounting, the sensitivity and the noise."""

import jax
import numpy as np
import pytest
from dp_accounting import get_sigma_gaussian
from scipy import stats

from splinterjax.kernels.linalg.exact_sums import to_digits, to_floats
from splinterjax.stats.private import rounds
from splinterjax.stats.private.mechanism import release, signal_for
from splinterjax.stats.private.region import Region


@pytest.mark.parametrize("epsilon", [0.01, 1, 4, 50])
@pytest.mark.parametrize("delta", [1e-12, 1e-6, 0.1])
def test_the_noise_is_that_of_dp_accounting(epsilon, delta):
    assert signal_for(epsilon, delta) ** -0.5 == pytest.approx(get_sigma_gaussian(epsilon, delta))


@pytest.mark.parametrize("covariance", ["full", "diag", "tied", "spherical"])
def test_no_row_moves_any_of_the_sums_by_more_than_one(rng, covariance):
    shape = (3, 5, 5) if covariance in ("full", "tied") else (3, 5)
    whiteners = rng.standard_normal(shape) * 10.0 ** rng.integers(-2, 7, shape)
    means, radii, ones = rng.uniform(-1, 1, (3, 5)), rng.uniform(3, 30, (3, 5)), np.ones(5)
    region = Region(-ones, ones, False)
    whitening = rounds.Whitening(
        region, ones, np.log([0.5, 0.3, 0.2]), means, None, whiteners, radii
    )
    rows = np.vstack([rng.uniform(-1, 1, (200, 5)), means, 1e30 * np.eye(5), [[np.nan] * 5]])
    of_one = jax.vmap(rounds.RowSums(covariance), (None, 0, None), 1)
    for digits in jax.jit(of_one)(whitening, rows[:, :, None], np.ones(1, bool)):
        moved = np.linalg.norm(to_floats(digits, np.float32).reshape(len(rows), -1), axis=1)
        assert 0.9 < moved.max() <= 1 + 1e-5
        assert moved[-1] == 0
    assert sum(rounds.signal_shares(covariance, 5, 0.3)) == pytest.approx(1)


def test_a_release_is_gaussian_on_a_grid_that_the_sum_does_not_move(key):
    means = np.float32([0.1, -1000.7])
    exact = to_digits(means[:, None] + np.zeros(10**5, "f4"))
    noisy = np.float64(jax.jit(release)(key, exact, np.float32(5)))
    assert (noisy * 4 == np.round(noisy * 4)).all()
    for values, mean in zip(noisy, means, strict=True):
        edges = np.r_[-np.inf, np.round(mean) + np.arange(-16.125, 16, 0.25), np.inf]
        expected = len(values) * np.diff(stats.norm(mean, 5).cdf(edges))
        assert stats.chisquare(np.histogram(values, edges)[0], expected).pvalue > 1e-3


def test_one_row_moves_a_release_of_millions_by_one_and_nothing_is_divided(key):
    """A GPU's division is approximate, so a grid that came from one would be no power of two."""
    counts = [to_digits(np.full(1000, 16e6 + more, "f4")) for more in (0, 1)]
    before, after = (jax.jit(release)(key, each, np.float32(17.3)) for each in counts)
    np.testing.assert_array_equal(after - before, 1)
    program = jax.jit(release).trace(key, counts[0], np.float32(17.3)).jaxpr
    assert "div" not in {equation.primitive.name for equation in program.eqns}
