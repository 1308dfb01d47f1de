"""The fit's gradients, against finite differences and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import splinterjax as sj

KEY = jax.random.key(0)


def test_gradients_match_finite_differences(rng, x64):
    # The components overlap, so that one step's own derivative would be far off.
    rows = (rng.standard_normal((2, 200, 2)) + np.tile([[0, 0], [2.5, 1]], (100, 1))) * [1e3, 1e-3]
    weights = rng.uniform(0.5, 1, (2, 200))

    def summary(rows, weights):
        fit = sj.fit_mixture(KEY, rows, 2, weights, max_steps=2000, tol=0, covariance="tied")
        point = jnp.array([500, 2e-3])
        return fit.mixture.log_prob(point) + fit.mixture.weights.max() + fit.log_likelihood

    both = jax.jit(jax.vmap(jax.value_and_grad(summary, (0, 1))))
    changes = rng.standard_normal(rows.shape) * [1e3, 1e-3], rng.standard_normal(weights.shape)
    slopes = both(rows, weights)[1]
    found = (slopes[0] * changes[0]).sum(axis=(1, 2)) + (slopes[1] * changes[1]).sum(axis=1)
    ends = [both(rows + h * changes[0], weights + h * changes[1])[0] for h in (1e-6, -1e-6)]
    np.testing.assert_allclose(found, (ends[0] - ends[1]) / 2e-6, rtol=1e-4)


def test_a_mean_s_gradient_beside_a_component_without_rows(rng):
    rows = np.float32(rng.standard_normal((70_001, 4)))
    init = sj.Mixture.from_moments([1, 0], np.zeros((2, 4)), np.ones((2, 4)))

    def spread(rows, steps=100):
        f = sj.fit_mixture(KEY, rows, 2, init=init, max_steps=steps).mixture
        return f.means[:, 0].sum() + f.covariances[0, 1, 2]

    offsets = rows - rows.mean(axis=0, dtype=float)
    expected = np.column_stack([np.ones(len(rows)), offsets[:, 2], offsets[:, 1], 0 * rows[:, 3]])
    compiled = jax.jit(jax.grad(spread)).lower(rows, 10**6).compile()
    np.testing.assert_allclose(len(rows) * compiled(rows, 10**6), expected, atol=1e-3)
    assert compiled.memory_analysis().temp_size_in_bytes < 20 * rows.nbytes
    with pytest.raises(TypeError, match="no fixed point"):
        jax.grad(spread)(rows, 0)


def test_second_derivatives_match_differences_of_the_gradient(rng, x64):
    rows = rng.standard_normal((200, 2)) + np.tile([[0, 0], [4, 1]], (100, 1))
    init = sj.Mixture.from_moments([1, 1], [[0, 0], [4, 1]], [np.eye(2)] * 2)

    def summary(bends):
        bent = rows + bends[None] * rows**2
        return sj.fit_mixture(KEY, bent, 2, init=init, max_steps=300, tol=0).mixture.log_prob(
            np.ones(2)
        )

    bends, slopes = np.array([0.02, -0.03]), jax.jit(jax.grad(summary))
    expected = [(slopes(bends + h) - slopes(bends - h)) / 2e-5 for h in 1e-5 * np.eye(2)]
    np.testing.assert_allclose(jax.jit(jax.hessian(summary))(bends), expected, rtol=1e-4)
