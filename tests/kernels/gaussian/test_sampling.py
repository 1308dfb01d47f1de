import jax
import numpy as np
import pytest

from splinterjax.kernels.gaussian.sampling import colour


# By one product, by gathers, and by groups in one tile and in several.
@pytest.mark.parametrize(
    ("k", "dim", "n"), [(3, 5, 301), (30, 5, 301), (5, 41, 301), (5, 41, 1501)]
)
def test_each_row_takes_its_own_component(rng, k, dim, n):
    means, factors, normals = (rng.normal(size=s) for s in ((k, dim), (k, dim, dim), (n, dim)))
    lopsided = rng.choice([0, 1, k - 1], n, p=[0.01, 0.09, 0.9])
    for chosen in (rng.integers(k, size=n), lopsided, np.full(n, 1)):
        expected = means[chosen] + np.einsum("nij,nj->ni", factors[chosen], normals)
        draws, pull_back = jax.vjp(jax.jit(colour), means, factors, chosen, normals)
        np.testing.assert_allclose(draws, expected, atol=1e-4)
        sums = [normals[chosen == component].sum(axis=0) for component in range(k)]
        np.testing.assert_allclose(pull_back(np.ones_like(draws))[1][:, 0], sums, atol=1e-3)
