"""A diagonal mixture must agree with the same mixture written in full, in float64 NumPy."""

from functools import partial

import jax
import numpy as np
import pytest
from scipy import stats

import splinterjax as sj
from splinterjax.stats.em.moments import em_loss
from tests.references import gaussians as reference

KEY = jax.random.key(0)


def diagonal(rng, k, dim, far=0.0):
    means = 0.3 * rng.standard_normal((k, dim))
    means[0] += far
    variances = np.exp(0.3 * rng.standard_normal((k, dim)))
    return sj.Mixture.from_moments(rng.dirichlet(np.full(k, 5)), means, variances)


# Spelt out; and by products, where one distant component must be taken by itself.
@pytest.mark.parametrize(("dim", "far"), [(3, 1e4), (24, 1e4)])
def test_densities_draws_and_distances(rng, dim, far):
    f, g = diagonal(rng, 4, dim, far), diagonal(rng, 4, dim, far)
    exact = reference.to_numpy(f), reference.to_numpy(g)
    assert f.covariances.shape == (4, dim)
    rows = f.sample(KEY, 9001)
    expected = reference.log_prob(exact[0], np.float64(rows))
    np.testing.assert_allclose(f.log_prob(rows), expected, atol=1e-4)
    others = reference.log_prob(exact[0], reference.sample(exact[0], rng, 9001))
    assert stats.ks_2samp(expected, others).pvalue > 0.001
    distance = reference.total_variation(*exact, rng, 20_000)
    assert sj.total_variation(KEY, f, g).estimate == pytest.approx(distance, abs=0.015)

    found = _em_slopes(g, rows), _density_slopes(g, rows)
    shares = reference.responsibilities(exact[1], np.float64(rows))[:, :, None]
    offsets = np.float64(rows)[:, None] - exact[1].means
    variances = np.float64(g.covariances)
    for slopes in found:
        np.testing.assert_allclose(slopes.means, -(shares * offsets / variances).mean(0), atol=1e-4)
        expected = (shares * (1 - offsets**2 / variances) / (2 * variances)).mean(axis=0)
        np.testing.assert_allclose(slopes.covariances, expected, atol=1e-4)


_em_slopes = jax.jit(jax.grad(em_loss))
_density_slopes = jax.jit(jax.grad(lambda f, rows: -f.log_prob(rows).mean()))


@pytest.mark.parametrize("name", ["kl_symmetric", "kl_surrogate"])
def test_divergences_and_their_gradients(rng, name):
    f, g = diagonal(rng, 3, 5), diagonal(rng, 4, 5)
    theirs = partial(getattr(reference, name), reference.to_numpy(f))
    value, slopes = jax.jit(jax.value_and_grad(getattr(sj, name), 1))(f, g)
    assert value == pytest.approx(theirs(reference.to_numpy(g)), abs=1e-4)
    exact, change = jax.tree.map(np.float64, g), diagonal(rng, 4, 5)
    ends = (
        jax.tree.map(lambda a, b, h=h: a + h * np.float64(b), exact, change) for h in (1e-6, -1e-6)
    )
    expected = np.subtract(*(theirs(reference.to_numpy(end)) for end in ends)) / 2e-6
    found = sum(map(np.vdot, jax.tree.leaves(slopes), jax.tree.leaves(change)))
    assert found == pytest.approx(expected, abs=1e-3)


def test_a_diagonal_mixture_against_a_full_one(rng):
    f = diagonal(rng, 3, 5)
    assert f.as_full().covariances.shape == (3, 5, 5)
    assert abs(sj.kl_symmetric(f, f.as_full())) < 1e-5
    assert sj.total_variation(KEY, f.as_full(), f).bound < 0.001


def test_nothing_grows_as_the_square_of_the_width():
    def everything(f):
        slopes = jax.grad(sj.kl_symmetric, 1)(f, f)
        return slopes, sj.total_variation(KEY, f, f, draws=64), em_loss(f, f.sample(KEY, 64))

    shapes = (4,), (4, 1009), (4, 1009)
    f = sj.Mixture(*(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes))
    assert "1009x1009" not in jax.jit(everything).lower(f).as_text()


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="an accelerator takes larger tiles")
def test_a_batch_of_wide_certificates_holds_the_draws_of_few():
    shapes = (4,), (4, 384), (4, 384)
    f = sj.Mixture(*(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes))
    many = jax.vmap(lambda key, f: sj.total_variation(key, f, f, draws=2048), (0, None))
    compiled = jax.jit(many).lower(jax.random.split(KEY, 64), f).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * 2048 * 384 * 4
