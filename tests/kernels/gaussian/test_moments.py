import jax
import numpy as np
import pytest

from splinterjax.kernels.gaussian.formulas import Whitened
from splinterjax.kernels.gaussian.moments import row_moments
from tests.mixtures import moments
from tests.references import gaussians as reference


# Overlapping components; separate ones, whose shares are sparse; and one so far that it cancels.
@pytest.mark.parametrize(("spread", "far"), [(0, 0), (1, 0), (1, 1e5)])
def test_wide_rows_give_the_sums_of_float64(rng, spread, far):
    weights, means, covariances = moments(rng, 3, 90, spread)
    means[0] += far
    f = reference.Mixture64(
        weights, np.float32(means), covariances if spread else covariances[[0] * 3]
    )
    rows, counts = np.float32(reference.sample(f, rng, 4700)), rng.integers(3, size=4700)
    rows = rng.permutation(rows)
    whitened = Whitened(weights, f.means, np.tril(np.linalg.inv(np.linalg.cholesky(f.covariances))))
    sums = jax.jit(row_moments)(whitened, rows, np.float32(counts))
    shares = reference.responsibilities(f, np.float64(rows)).T * counts
    offsets = np.float64(rows) - f.means[:, None]
    both = np.concatenate([offsets, np.ones((3, 4700, 1))], axis=2) * shares[:, :, None]
    np.testing.assert_allclose(sums.scatter, both.mT @ offsets, atol=0.05)
    np.testing.assert_allclose(sums.totals, shares.sum(axis=1), rtol=1e-4)
    expected = counts @ reference.log_prob(f, np.float64(rows)), counts.sum()
    np.testing.assert_allclose((sums.log_likelihood, sums.weight), expected, rtol=1e-5)
