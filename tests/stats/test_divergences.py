from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate

import splinterjax as sj
from splinterjax.stats.variation import log_growth, upper_confidence
from tests.mixtures import mixture, moments
from tests.references import gaussians as reference

FORMS = [
    *((name, {}) for name in ("kl_lower", "kl_upper", "kl_average", "kl_symmetric", "kl_coupled")),
    ("kl_surrogate", {"kind": "dcor"}),
    ("kl_surrogate", {"kind": "dcov"}),
]
seeds = st.integers(0, 2**32).map(np.random.default_rng)


def both_forms(name, options):
    return (partial(getattr(module, name), **options) for module in (sj, reference))


def assert_matches(name, options, f, g):
    ours, theirs = both_forms(name, options)
    expected = theirs(reference.to_numpy(f), reference.to_numpy(g))
    assert ours(f, g) == pytest.approx(expected, rel=1e-4, abs=1e-4)


@pytest.mark.parametrize(("name", "options"), FORMS)
@given(seeds, st.sampled_from([0.1, 1, 10]))
def test_values_match_float64(name, options, rng, spread):
    assert_matches(name, options, mixture(rng, 3, 5, spread), mixture(rng, 4, 5, spread))


@pytest.mark.parametrize(("components", "dim"), [(1, 1), (4, 64), (70, 14)])
def test_extreme_sizes(rng, components, dim):
    assert_matches("kl_symmetric", {}, mixture(rng, components, dim), mixture(rng, 2, dim))


@pytest.mark.parametrize(("name", "options"), FORMS)
def test_gradients_match_finite_differences_of_the_reference(rng, name, options):
    ours, theirs = both_forms(name, options)
    pair = mixture(rng, 3, 5), mixture(rng, 4, 5)
    direction = [reference.Mixture64(*moments(rng, k, 5)) for k in (3, 4)]
    slopes = map(reference.to_numpy, jax.grad(ours, (0, 1))(*pair))
    found = sum(map(np.vdot, jax.tree.leaves(list(slopes)), jax.tree.leaves(direction)))

    def moved(step):
        start = list(map(reference.to_numpy, pair))
        return theirs(*jax.tree.map(lambda a, b: a + step * b, start, direction))

    assert found == pytest.approx((moved(1e-6) - moved(-1e-6)) / 2e-6, rel=1e-3, abs=1e-3)


def test_a_tiled_batch_agrees_with_single_calls(rng):
    f, decoys = mixture(rng, 3, 5), [mixture(rng, 4, 5) for _ in range(3)]
    batch = jax.tree.map(lambda *x: jnp.tile(jnp.stack(x), (301,) + (1,) * x[0].ndim), *decoys)
    values, slopes = jax.vmap(jax.value_and_grad(sj.kl_average, 1), (None, 0))(f, batch)
    summed = jax.grad(lambda g: jax.vmap(sj.kl_average, (None, 0))(f, g).sum())(batch)
    value, slope = jax.value_and_grad(sj.kl_average, 1)(f, decoys[2])
    assert values[-1] == pytest.approx(float(value), rel=1e-5)
    for found in (slopes, summed):
        np.testing.assert_allclose(found.covariances[-1], slope.covariances, atol=1e-4)


def test_second_derivatives():
    def kl(mean):
        f, g = (
            sj.Mixture(jnp.ones(1), m * jnp.ones((1, 1)), jnp.ones((1, 1, 1))) for m in (0, mean)
        )
        return sj.kl_average(f, g)  # (m²/2 + m²/4)/2

    assert jax.grad(jax.grad(kl))(0.7) == pytest.approx(0.75)


def test_bounds_hold_against_quadrature(key):
    f, g = (
        sj.Mixture.from_moments(weights, [[-1], [1]], [[[0.01]], [[0.25]]])
        for weights in ([0.3, 0.7], [0.1, 0.9])
    )
    x = np.linspace(-6, 6, 100_001)
    log_f, log_g = (reference.log_prob(reference.to_numpy(m), x[:, None]) for m in (f, g))
    kl = integrate.simpson(np.exp(log_f) * (log_f - log_g), x=x)
    assert kl == pytest.approx(0.1532, abs=1e-4)
    assert sj.kl_lower(f, g) < kl < sj.kl_upper(f, g)
    assert kl < sj.kl_coupled(f, g) < kl + 0.001
    tv = integrate.simpson(np.abs(np.exp(log_f) - np.exp(log_g)), x=x) / 2
    estimate, bound = sj.total_variation(key, f, g)
    assert estimate == pytest.approx(tv, abs=0.007)
    assert tv < bound < tv + 0.02


@given(seeds)
def test_bounds_hold_against_monte_carlo(rng):
    f, g = mixture(rng, 3, 5), mixture(rng, 4, 5)
    exact = reference.to_numpy(f), reference.to_numpy(g)
    x = reference.sample(exact[0], rng, 20_000)
    ratios = reference.log_prob(exact[0], x) - reference.log_prob(exact[1], x)
    margin = 4 * ratios.std() / np.sqrt(len(x))
    assert sj.kl_lower(f, g) < ratios.mean() + margin
    assert min(sj.kl_upper(f, g), sj.kl_coupled(f, g)) > ratios.mean() - margin
    estimate, bound = sj.total_variation(jax.random.key(1), f, g)
    assert estimate == pytest.approx(reference.total_variation(*exact, rng), abs=0.012)
    assert estimate < bound < estimate + 0.03


def test_a_zero_weight_changes_nothing(rng):
    f, (weights, means, covariances) = mixture(rng, 3, 5), moments(rng, 4, 5)
    weights[0] = 0
    g = sj.Mixture.from_moments(weights, means, covariances)
    without = reference.Mixture64(weights[1:] / weights.sum(), means[1:], covariances[1:])
    for name in ("kl_symmetric", "kl_coupled"):
        ours, theirs = both_forms(name, {})
        assert ours(f, g) == pytest.approx(theirs(reference.to_numpy(f), without), rel=1e-4)
        assert all(np.isfinite(x).all() for x in jax.tree.leaves(jax.grad(ours, (0, 1))(f, g)))


@pytest.mark.parametrize("mean", [0.01, 0.3])
def test_the_confidence_bound_fails_no_more_often_than_stated(rng, mean):
    values = (rng.random((2000, 300)) < mean).astype(np.float32)
    bounds = jax.vmap(lambda x: upper_confidence(log_growth(x), len(x), 0.05))(values)
    assert np.mean(bounds < mean) < 0.05
    assert np.mean(values.mean(axis=1) < mean) > 0.3


def test_total_variation_has_the_gradient_of_the_closed_form(key):
    def estimate(weight, shift):
        means, unit = jnp.array([[0.0], [50.0]]), jnp.ones((2, 1, 1))
        f = sj.Mixture(jnp.stack([weight, 1 - weight]), means, unit)
        g = sj.Mixture(jnp.array([1.0, 0.0]), means + shift, unit)
        return sj.total_variation(key, f, g, draws=2**19).estimate

    # TV = 1 − wΦ(−t) − Φ(t − s), where the densities cross at −t.
    weight, shift = 0.6, 1.0
    t = -(shift / 2 + np.log(weight) / shift)
    expected = -jax.scipy.stats.norm.cdf(t), jax.scipy.stats.norm.pdf(t + shift)
    np.testing.assert_allclose(jax.grad(estimate, (0, 1))(weight, shift), expected, atol=0.007)


def test_a_decoy_of_nan_is_never_certified(rng):
    f, g = mixture(rng, 3, 5), jax.tree.map(lambda leaf: leaf * np.nan, mixture(rng, 4, 5))
    assert np.isnan(sj.total_variation(jax.random.key(1), f, g)).all()


def test_bad_arguments(rng):
    with pytest.raises(ValueError, match="`g` must have dimension 5"):
        sj.kl_average(mixture(rng, 3, 5), mixture(rng, 3, 2))
    with pytest.raises(ValueError, match="'dcor', 'dcov'"):
        sj.kl_surrogate(mixture(rng, 3, 5), mixture(rng, 3, 5), kind="mmd")
