import jax
import jax.numpy as jnp
import numpy as np
import pytest

from splinterjax.kernels.linalg.sums import mean_cubes, mean_square


@pytest.mark.parametrize(
    ("tuned", "plain", "shape"),
    [
        (mean_square, lambda x: jnp.einsum("ak,bk->ab", x, x) / 7, (4, 7)),
        (
            mean_cubes,
            lambda x: jnp.einsum("tak,tbk,tck->tabc", *x.swapaxes(0, 1)) / 7,
            (2, 3, 4, 7),
        ),
    ],
)
def test_values_and_gradients_are_the_formulas(tuned, plain, shape, rng):
    x = jnp.asarray(rng.normal(size=shape))
    (found, back), (wanted, plain_back) = jax.vjp(tuned, x), jax.vjp(plain, x)
    slopes = jnp.asarray(rng.normal(size=wanted.shape))
    np.testing.assert_allclose(found, wanted, atol=1e-5)
    np.testing.assert_allclose(back(slopes)[0], plain_back(slopes)[0], atol=1e-5)
