"""A mixture as a distribution, against SciPy, scikit-learn, NumPyro and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.mixture import GaussianMixture

import splinterjax as sj
from tests.mixtures import moments
from tests.references import gaussians as reference

KEY = jax.random.key(0)


@pytest.fixture(params=["matrices", "variances", "factors", "deviations"])
def f(request, rng):
    weights, means, covariances = moments(rng, 3, 4)
    variances = np.diagonal(covariances, axis1=1, axis2=2)
    if request.param in ("matrices", "variances"):
        spreads = covariances if request.param == "matrices" else variances
        return sj.Mixture.from_moments(weights, means, spreads)
    factors = np.linalg.cholesky(covariances) if request.param == "factors" else np.sqrt(variances)
    return sj.Mixture.from_factors(np.log(weights) + 3, means, factors)


def test_other_libraries_agree(f, rng):
    rows, exact = rng.standard_normal((50, 4)), reference.to_numpy(f)
    expected, model = reference.log_prob(exact, rows), f.to_sklearn()
    with jax.numpy_rank_promotion("allow"):
        from_numpyro = jax.jit(lambda f: f.to_numpyro().log_prob(rows))(f)
    for found in (f.log_prob(rows), model.score_samples(rows), from_numpyro):
        np.testing.assert_allclose(found, expected, rtol=1e-5)
    np.testing.assert_allclose(f.responsibilities(rows), model.predict_proba(rows), atol=1e-5)
    assert f.bic(rows) == pytest.approx(model.bic(rows), rel=1e-5)
    draws = model.set_params(random_state=0).sample(100_000)[0]
    np.testing.assert_allclose(f.mean(), draws.mean(axis=0), atol=0.02)
    np.testing.assert_allclose(f.covariance(), np.cov(draws.T), atol=0.04)


@pytest.mark.parametrize("covariance", ["full", "diag", "tied", "spherical"])
def test_a_model_from_scikit_learn_keeps_its_type_and_bic(rng, covariance):
    rows = rng.standard_normal((50, 4))
    model = GaussianMixture(3, covariance_type=covariance, random_state=0).fit(rows)
    assert sj.Mixture.from_sklearn(model).bic(rows) == pytest.approx(model.bic(rows), rel=1e-4)
    back = sj.Mixture.from_sklearn(model).to_sklearn()
    assert back.covariance_type == covariance
    assert back.bic(rows) == pytest.approx(model.bic(rows), rel=1e-4)
    np.testing.assert_allclose(back.precisions_, model.precisions_, rtol=1e-3, atol=1e-4)


def test_a_marginal_times_a_conditional_is_the_joint(f, rng):
    x, (weights, means, covariances) = rng.standard_normal((1, 4)), reference.to_numpy(f)
    part = reference.Mixture64(weights, means[:, [3, 1]], covariances[:, [3, 1]][:, :, [3, 1]])
    expected = reference.log_prob(part, x[:, [3, 1]])
    marginal, conditional = f.marginal([-1, 1]), f.condition([3, 1], x[0, [3, 1]])
    assert marginal.is_diagonal == conditional.is_diagonal == f.is_diagonal
    found = reference.log_prob(reference.to_numpy(marginal), x[:, [3, 1]])
    assert found == pytest.approx(expected, abs=1e-5)
    found += reference.log_prob(reference.to_numpy(conditional), x[:, [0, 2]])
    assert found == pytest.approx(reference.log_prob(reference.to_numpy(f), x), abs=1e-4)
    for columns in ([4], [1, 1], [], [0.5]):
        with pytest.raises(ValueError, match="`columns` must be distinct"):
            f.marginal(columns)


def test_factors_stay_accurate_where_moments_would_not():
    f = sj.Mixture.from_factors([0.0], [[0.0, 0.0]], [[[1, 0], [1, 3e-4]]])
    assert f.log_prob([0.5, 0.5]) == pytest.approx(6.1489, abs=1e-3)
    assert f.condition(1, 0.5).covariances == pytest.approx(9e-8, rel=1e-2)
    assert np.diff(f.sample(KEY, (40, 50))).std() == pytest.approx(3e-4, rel=0.05)
    assert sj.total_variation(KEY, f, f).bound < 0.001
    faint = sj.Mixture.from_factors([0, -200], [[0], [50]], [[1], [1]])
    assert faint.log_prob([50]) == pytest.approx(-200.919, abs=1e-3)
    for factor in ([[1, 1], [0, 1]], [[1, 0], [1, 0]], [[1, 0], [np.nan, 1]]):
        with pytest.raises(ValueError, match="factor of component 0"):
            sj.Mixture.from_factors([0.0], [[0.0, 0.0]], [factor])
        assert np.isnan(
            jax.jit(sj.Mixture.from_factors)([0.0], [[0.0, 0.0]], [factor]).mean()
        ).all()


def test_an_expectation_has_every_gradient_and_a_draw_says_which_it_lacks():
    def build(weights, means, variance):
        return sj.Mixture.from_moments(weights, means[:, None], jnp.full((2, 1), variance))

    def squared(*parameters):
        return build(*parameters).expectation(KEY, lambda x: x[0] ** 2, 50_000)

    weights, means = jnp.array([0.5, 0.5]), jnp.array([[0.0, 3.0], [0.0, 100.0]])
    slopes = jax.jit(jax.vmap(jax.grad(squared, (0, 1, 2)), (None, 0, None)))(weights, means, 1.0)
    np.testing.assert_allclose(slopes[0], [[-4.5, 4.5], [-5000, 5000]], rtol=0.01)
    np.testing.assert_allclose(slopes[1], means, atol=0.02)
    assert slopes[2][0] == pytest.approx(1, abs=0.03)

    def drawn(*parameters):
        return build(*parameters).sample(KEY, 1000).mean()

    assert jax.grad(drawn, 1)(weights, means[0], 1.0).sum() == pytest.approx(1, abs=1e-4)
    with pytest.raises(TypeError, match=r"Mixture\.expectation.*stop_gradient"):
        jax.grad(drawn)(weights, means[0], 1.0)


def test_a_batch_is_indexed_like_an_array(f):
    batch = jax.tree.map(lambda leaf: np.stack([leaf, 2 * np.asarray(leaf)]), f)
    np.testing.assert_array_equal(batch[-1].means, 2 * f.means)
    assert batch[..., [1, 0, 1]].means.shape == (3, 3, 4)
    assert [each.is_diagonal for each in batch] == [f.is_diagonal] * 2
    with pytest.raises(IndexError):
        batch[0, 0]
    with pytest.raises(TypeError, match="one mixture"):
        f[0]


@pytest.mark.parametrize(
    ("weights", "corner", "message"),
    [([1.5, 1.5], 0, "sum to 1"), ([1.5, -0.5], 0, "zero or more"), ([0.5, 0.5], 0.9, "symmetric")],
)
def test_a_malformed_mixture_gets_no_certificate(weights, corner, message):
    good = sj.Mixture.from_moments([1, 1], np.eye(2), [np.eye(2)] * 2)
    bad = sj.Mixture(np.float32(weights), good.means, np.float32([[[1, 0], [corner, 1]]] * 2))
    for pair in ((good, bad), (bad, good)):
        with pytest.raises(ValueError, match=message):
            sj.total_variation(KEY, *pair)
        assert np.isnan(jax.jit(sj.total_variation)(KEY, *pair)).all()


def test_a_mixture_for_each_point_has_the_density_and_gradient_of_one_for_all(f, rng):
    rows = np.float32(rng.standard_normal((50, 4)))
    batch = jax.tree.map(lambda leaf: np.stack([leaf] * 50), f)
    each = jax.jit(jax.vmap(jax.value_and_grad(sj.Mixture.log_prob)))(batch, rows)
    np.testing.assert_allclose(each[0], reference.log_prob(reference.to_numpy(f), rows), rtol=1e-5)
    together = jax.jit(jax.grad(lambda f: f.log_prob(rows).sum()))(f)
    for found, expected in zip(*map(jax.tree.leaves, (each[1], together)), strict=True):
        np.testing.assert_allclose(found.sum(axis=0), expected, rtol=1e-3, atol=1e-2)
