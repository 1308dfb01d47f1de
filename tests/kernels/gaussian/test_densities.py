"""The log density's gradient comes from moments. These hold it against autodiff of the formula."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from splinterjax.kernels.gaussian import densities, formulas
from splinterjax.kernels.gaussian.formulas import Whitened
from tests.mixtures import moments


def problem(rng, k, dim, n, is_diagonal=False):
    """A mixture whose first weight is zero, rows near it, and weights of both signs for them."""
    weights, means, covariances = moments(rng, k, dim, 1 / dim)
    whiteners = np.tril(np.linalg.inv(np.linalg.cholesky(covariances)))
    whiteners = rng.uniform(0.9, 1.1, (k, dim)) if is_diagonal else whiteners
    mixture = Whitened(weights * (np.arange(k) > 0), means, whiteners, rng.standard_normal(k))
    return jax.tree.map(np.float32, (mixture, rng.standard_normal((n, dim)), rng.normal(1, 1, n)))


def weighted(log_density, mixture, rows, weights):
    whiteners = mixture.whiteners if mixture.is_diagonal else jnp.tril(mixture.whiteners)
    return jnp.sum(weights * log_density(mixture._replace(whiteners=whiteners), rows))


def assert_agree(transform, given, tolerance=1e-4):
    found = jax.jit(transform(partial(weighted, densities.log_density)))(*given)
    with jax.enable_x64(True):
        exact = jax.jit(transform(partial(weighted, formulas.log_density)))
        expected = jax.device_get(exact(*jax.tree.map(np.float64, given)))
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert np.isfinite(theirs).all()
        np.testing.assert_allclose(ours, theirs, atol=tolerance * np.abs(theirs).max())


@pytest.mark.parametrize(
    ("k", "dim", "n", "is_diagonal"),
    [(3, 4, 9001, False), (2, 81, 700, False), (3, 2, 50, True), (4, 21, 4500, True)],
)
def test_the_gradient_in_the_parameters(rng, k, dim, n, is_diagonal):
    assert_agree(jax.value_and_grad, problem(rng, k, dim, n, is_diagonal))


def test_a_thin_component_keeps_its_digits(rng):
    mixture, rows, weights = problem(rng, 2, 2, 500)
    factor = np.array([[1, 0], [1, 1e-4]])
    whiteners = np.float32([np.linalg.inv(factor)] * 2)
    mixture = Whitened(np.float32([0.5, 0.5]), 0 * mixture.means, whiteners)
    assert_agree(jax.grad, (mixture, np.float32(2 * rows @ factor.T), weights), tolerance=1e-3)


def test_a_mixture_on_an_explicit_mesh_takes_rows_that_are_on_none(rng):
    mixture, rows, weights = problem(rng, 3, 4, 9001)
    mesh = jax.make_mesh((1,), ("d",), (jax.sharding.AxisType.Explicit,))
    both = jax.jit(jax.value_and_grad(partial(weighted, densities.log_density)))
    placed = jax.device_put(mixture, jax.NamedSharding(mesh, jax.P()))
    found, expected = (both(each, rows, weights) for each in (placed, mixture))
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-5), found, expected)


def in_batches(function):
    def total(mixture, rows, weights):
        parts = rows.reshape(2, -1, 2), weights.reshape(2, -1)
        return jax.vmap(function, (None, 0, 0))(mixture, *parts).sum()

    return jax.grad(total)


def in_a_loop(function):
    def total(mixture, *rest):
        return jax.lax.map(lambda _: jax.checkpoint(function)(mixture, *rest), jnp.arange(2)).sum()

    return jax.grad(total)


TRANSFORMS = {
    "rows too": lambda f: jax.grad(f, (0, 1)),
    "rows alone": lambda f: jax.grad(f, 1),
    "forward": jax.jacfwd,
    "forward over reverse": jax.hessian,
    "reverse over reverse": lambda f: jax.jacrev(jax.grad(f), (0, 1, 2)),
    "reverse over forward": lambda f: jax.jacrev(jax.jacfwd(f)),
    "in batches": in_batches,
    "in a loop": in_a_loop,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_other_derivatives(rng, name):
    assert_agree(TRANSFORMS[name], problem(rng, 3, 2, 20))
