import jax
import numpy as np

from splinterjax.kernels.linalg.distances import distance_statistic, plain_squared_statistics


def test_tiles_give_the_statistics_of_the_whole_matrices(rng):
    def mixed(squared):
        return squared @ np.float32([1, -2, 3])

    x, y = (rng.standard_normal((601, dim), np.float32) for dim in (3, 40))
    found = jax.jit(distance_statistic, static_argnums=0)(mixed, x, y)
    np.testing.assert_allclose(found, mixed(plain_squared_statistics(x, y)), rtol=1e-4)
