"""The three things that the guarantee rests on: the accounting, the sensitivity and the noise."""

import jax
import numpy as np
import pytest
from dp_accounting import GaussianDpEvent, get_sigma_gaussian
from dp_accounting.pld import PLDAccountant
from scipy import stats

from splinterjax.kernels.linalg.group_sums import LongSum
from splinterjax.stats.private import rounds
from splinterjax.stats.private.fit import schedule
from splinterjax.stats.private.mechanism import release, signal_for


@pytest.mark.parametrize("epsilon", [0.01, 1, 4, 50])
@pytest.mark.parametrize("delta", [1e-12, 1e-6, 0.1])
def test_the_noise_is_that_of_dp_accounting(epsilon, delta):
    assert signal_for(epsilon, delta) ** -0.5 == pytest.approx(get_sigma_gaussian(epsilon, delta))


@pytest.mark.parametrize(("classes", "components"), [(1, 8), (77, 1)])
def test_the_rounds_compose_to_the_whole_budget(classes, components):
    accountant = PLDAccountant(value_discretization_interval=5e-4)
    for share in schedule(classes, components)[1]:
        accountant.compose(GaussianDpEvent((share * signal_for(1, 1e-6)) ** -0.5))
    assert accountant.get_epsilon(1e-6) == pytest.approx(1, rel=2e-3)


@pytest.mark.parametrize("covariance", ["full", "diag", "tied", "spherical"])
def test_no_row_moves_the_sums_by_more_than_the_sensitivity(rng, covariance):
    shape = (3, 5, 5) if covariance in ("full", "tied") else (3, 5)
    whiteners = rng.standard_normal(shape) * 10.0 ** rng.integers(-2, 7, shape)
    frame = rounds.Frame(np.log([0.5, 0.3, 0.2]), rng.uniform(-1, 1, (3, 5)), None, whiteners)
    rows = np.vstack([rng.uniform(-1, 1, (200, 5)), frame.means, np.eye(5), [[np.nan] * 5]])
    of_one = jax.vmap(lambda row: rounds.row_sums(covariance, frame, row, np.ones(1, bool)))
    pairs = zip(jax.jit(of_one)(rows[:, None]), rounds.noise_for_unit_signal(covariance, 5))  # noqa: B905
    moved = np.linalg.norm(
        np.hstack([x.reshape(len(rows), -1) / unit for x, unit in pairs]), axis=1
    )
    assert 0.95 < moved.max() <= 1 + 1e-5
    assert moved[-1] == 0


def test_a_release_is_gaussian_on_a_grid_that_the_sum_does_not_move(key):
    total, rest = np.float32([[0.1], [1000.7]]) + np.zeros(10**5, "f4"), np.float32([[0], [-0.5]])
    noisy = np.float64(jax.jit(release)(key, LongSum(total, rest + 0 * total), np.float32(3)))
    assert (noisy * 4 == np.round(noisy * 4)).all()
    for values, mean in zip(noisy, (0.1, 1000.2), strict=True):
        edges = np.r_[-np.inf, np.round(mean) + np.arange(-10.125, 10, 0.25), np.inf]
        expected = len(values) * np.diff(stats.norm(mean, 3).cdf(edges))
        assert stats.chisquare(np.histogram(values, edges)[0], expected).pvalue > 1e-3
