"""Each operation against the plain expression in its docstring."""

import jax
import numpy as np
import pytest

from splinterjax.kernels.linalg import dense


@pytest.mark.parametrize(("n", "k"), [(64, 4), (67, 5)])
def test_products(rng, monkeypatch, n, k):
    monkeypatch.setattr(dense, "tile_length", lambda *_, **__: 32)
    monkeypatch.setattr(dense, "_MIN_TILE_WIDTH", 32)
    (a, b, c), thin = rng.standard_normal((3, n, n)), rng.standard_normal((n, k))

    @jax.jit
    def ours(a, b, c, thin):
        return (
            dense.multiply_sides(a, b, c),
            dense.thin_product(a, thin),
            dense.transposed_product(a, thin),
            dense.minus_product(a, thin, thin.T),
            dense.nan_unless(a[0, 0] == a[0, 0], b),
            dense.nan_unless(a[0, 0] == a[0, 1], b),
        )

    plain = a @ b @ c.T, a @ thin, a.T @ thin, a - thin @ thin.T, b, b * np.nan
    for got, expected in zip(ours(a, b, c, thin), plain, strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-3)


def test_factorisations_of_a_batch(rng):
    batch = rng.standard_normal((5, 3, 3)) + 3 * np.eye(3)
    inverses, (q, r) = jax.jit(jax.vmap(lambda one: (dense.invert(one), dense.qr(one))))(batch)
    np.testing.assert_allclose(inverses, np.linalg.inv(batch), atol=1e-5)
    np.testing.assert_allclose([q, r], np.linalg.qr(batch), atol=1e-5)
    np.testing.assert_allclose(dense.map_loops(dense.invert, batch), inverses, atol=1e-5)
