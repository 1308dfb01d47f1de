from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import splinterjax as sj
from splinterjax.kernels.linalg.covariances import (
    factor_and_whitener,
    inverse_and_logdet,
    logdet_plus_mahalanobis,
)
from tests.mixtures import moments


# The last is large enough for two pivots in each pass, and leaves one over.
@pytest.mark.parametrize(("count", "dim"), [(6, 1), (6, 7), (6, 23), (6, 70), (900, 9)])
def test_every_part_matches_numpy(rng, count, dim):
    matrices = moments(rng, count, dim)[2].reshape(2, -1, dim, dim)
    factor, whitener = factor_and_whitener(jnp.asarray(matrices))
    inverse, logdet = inverse_and_logdet(jnp.asarray(matrices))
    expected = np.linalg.cholesky(matrices)
    np.testing.assert_allclose(factor, expected, atol=1e-5)
    np.testing.assert_allclose(whitener, np.linalg.inv(expected), atol=1e-4)
    np.testing.assert_allclose(inverse, np.linalg.inv(matrices), atol=1e-4)
    np.testing.assert_allclose(logdet, np.linalg.slogdet(matrices)[1], atol=1e-4)


@pytest.mark.parametrize(("count", "dim"), [(5003, 9), (1001, 27), (2, 150), (1, 300)])
def test_logdet_of_many_or_large_matrices_in_any_units(rng, count, dim):
    scales = 10.0 ** rng.uniform(-6, 6, (count, dim, 1))
    matrices = moments(rng, count, dim)[2] * scales * scales.mT
    expected = np.linalg.slogdet(matrices)[1]
    np.testing.assert_allclose(jax.vmap(sj.logdet)(matrices), expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(
    ("count", "dim"), [(3, 5), (3, 28), (40, 5), (40, 30), (1001, 5), (1001, 16)]
)
def test_the_bordered_value_matches_numpy_and_the_derivative_s_own(rng, count, dim):
    _, offsets, matrices = moments(rng, count, dim)
    offsets[0] = 0
    squares = np.sum(np.linalg.solve(matrices, offsets[..., None])[..., 0] * offsets, axis=1)
    inputs = jnp.asarray(matrices), jnp.asarray(offsets)
    with_derivative = jax.jit(partial(jax.jvp, logdet_plus_mahalanobis))(inputs, inputs)[0]
    for value in (jax.jit(logdet_plus_mahalanobis)(*inputs), with_derivative):
        expected = np.linalg.slogdet(matrices)[1] + squares
        np.testing.assert_allclose(value, expected, rtol=1e-4, atol=1e-4)


def test_one_bad_matrix_among_many_spoils_no_other(rng):
    matrices = moments(rng, 1001, 27)[2]
    matrices[5, 3, 3], matrices[900, 26, 26] = 0, -1
    assert np.isnan(jax.jit(sj.logdet)(matrices)).nonzero()[0].tolist() == [5, 900]


@pytest.mark.parametrize("dim", [9, 40])
def test_a_bad_matrix_spoils_no_other_inverse_or_logdet(rng, dim):
    matrices = moments(rng, 900, dim)[2]
    matrices[5, 3, 3], matrices[800, -1, -1] = -1, -1
    for logdets in (jax.jit(sj.logdet)(matrices), inverse_and_logdet(jnp.asarray(matrices))[1]):
        assert np.isnan(logdets).nonzero()[0].tolist() == [5, 800]


def test_derivatives_match_finite_differences(rng, x64):
    def parts(roots):
        matrices = roots @ roots.mT
        return sj.logdet(matrices), factor_and_whitener(matrices), inverse_and_logdet(matrices)

    check_grads(jax.jit(parts), (rng.standard_normal((2, 3, 9)),), order=2, modes=["rev"], eps=1e-6)


def test_two_large_batches_in_one_program_do_not_hang(rng):
    matrices = jnp.asarray(moments(rng, 50_000, 8)[2])
    difference = jax.jit(lambda a, b: sj.logdet(a).mean() - sj.logdet(b).mean())
    assert difference(2 * matrices, matrices) == pytest.approx(8 * np.log(2), rel=1e-4)


def test_a_matrix_that_is_not_positive_definite_is_named_or_nan():
    matrices = jnp.array([np.eye(2), [[1, 2], [2, 1]], -np.eye(2), np.zeros((2, 2))])
    with pytest.raises(ValueError, match=r"Matrix 1 .* not positive definite"):
        sj.logdet(matrices)
    np.testing.assert_array_equal(jax.jit(sj.logdet)(matrices), [0, np.nan, np.nan, np.nan])
