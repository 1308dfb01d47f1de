import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import splinterjax as sj
from tests.mixtures import mixture, moments
from tests.references import gaussians as reference


def test_log_prob_matches_scipy_over_many_tiles(rng):
    weights, means, covariances = moments(rng, 5, 7)
    x = 2 * rng.standard_normal((3, 4001, 7))
    densities = [stats.multivariate_normal(*m).pdf(x) for m in zip(means, covariances, strict=True)]
    found = sj.Mixture.from_moments(weights, means, covariances).log_prob(x)
    np.testing.assert_allclose(found, np.log(np.tensordot(weights, densities, 1)), rtol=1e-5)


def test_a_zero_weight_has_the_right_density_and_gradient():
    f = sj.Mixture.from_moments([0, 0.5, 0.5], [[0], [1], [2]], np.ones((3, 1, 1)))
    value, slopes = jax.value_and_grad(lambda f: f.log_prob([0.3]))(f)
    assert value == pytest.approx(-1.5938, abs=1e-4)
    expected = stats.norm.pdf(0.3, [0, 1, 2]) / np.exp(value) - 1  # the weights are rescaled
    np.testing.assert_allclose(slopes.weights, expected, 1e-5)
    assert np.isfinite(slopes.means).all()
    assert np.isfinite(slopes.covariances).all()


@pytest.mark.parametrize("components", [3, 70])
def test_samples_follow_the_mixture(rng, key, components):
    f = mixture(rng, components, 3, spread=2)
    draws, expected = f.sample(key, 20_001), reference.sample(reference.to_numpy(f), rng, 20_000)
    for statistic in (lambda x: x @ [1, -2, 0.5], lambda x: x[:, 0] * x[:, 2]):
        assert stats.ks_2samp(statistic(np.asarray(draws)), statistic(expected)).pvalue > 0.001


def test_sampling_needs_little_more_than_its_output():
    f = jax.eval_shape(lambda: sj.random_mixture(jax.random.key(0), 32, 1000))
    compiled = jax.jit(lambda f: f.sample(jax.random.key(0), 10**5)).lower(f).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 6 * 32 * 4 * 10**5


@pytest.mark.parametrize(
    ("part", "value", "message"),
    [
        (2, [[1, 2], [2, 1]], "covariance of component 1"),
        (2, [[1, 1], [1, 1]], "covariance of component 1"),
        (2, [[1, 0], [0.5, 1]], "covariance of component 1 is not symmetric"),
        (1, [0, np.nan], "mean of component 1"),
        (0, -0.1, "weight of component 1"),
    ],
)
def test_bad_moments_are_named_or_nan(rng, part, value, message):
    given = moments(rng, 3, 2)
    given[part][1] = value
    with pytest.raises(ValueError, match=message):
        sj.Mixture.from_moments(*given)
    assert np.isnan(jax.jit(sj.Mixture.from_moments)(*given).log_prob([0, 0]))


def test_wrong_shapes_name_the_mend(rng):
    f = mixture(rng, 3, 2)
    with pytest.raises(ValueError, match=r"\(k, dim, dim\), not \(2,\), \(2, 1\), \(2,\)"):
        sj.Mixture.from_moments([1, 1], [[0], [1]], [1, 1])
    with pytest.raises(ValueError, match=r"`x` must have shape \(..., 2\)"):
        f.log_prob(np.zeros(3))
    with pytest.raises(ValueError, match=r"jax\.vmap"):
        jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), f).marginal(0)


@pytest.mark.parametrize("dim", [1, 40])
def test_random_mixtures_overlap_and_have_tiny_weights(key, dim):
    f = reference.to_numpy(sj.random_mixture(key, dim, 8))
    assert f.weights.sum() == pytest.approx(1)
    assert f.weights.min() < 0.01
    assert 0.1 < np.median(reference.kl_table(f, f)) < 3
