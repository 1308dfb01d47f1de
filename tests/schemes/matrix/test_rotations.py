import math

import jax
import numpy as np
import pytest
from scipy import stats

from splinterjax.schemes.matrix import rotations
from splinterjax.schemes.matrix.rotations import Rotation, advantage, normals_needed, rotation_from


def draw(rng, n, count, then):
    normals = rng.standard_normal((count, normals_needed(n)), np.float32)
    return jax.device_get(jax.jit(jax.vmap(lambda draws: then(rotation_from(draws, n))))(normals))


def dense(rotation):
    return rotation @ jax.numpy.eye(rotation.orders.shape[-1])


@pytest.mark.parametrize("n", [1, 63, 64, 79])
def test_is_orthogonal_and_transposes(rng, n):
    (matrix,), (transposed,) = draw(rng, n, 1, lambda one: (dense(one), dense(one.transpose())))
    np.testing.assert_allclose(matrix @ matrix.T, np.eye(n), atol=3e-6)
    np.testing.assert_allclose(transposed, matrix.T, atol=3e-6)


def test_a_small_rotation_is_uniform(rng):
    ours, haar = draw(rng, 3, 2000, dense), stats.ortho_group.rvs(3, 2000, random_state=rng)
    for entry in ours.reshape(-1, 9).T:  # Archimedes: a coordinate on the sphere is uniform
        assert stats.kstest(entry, stats.uniform(-1, 2).cdf).pvalue > 1e-3
    assert stats.ks_2samp(ours.trace(0, 1, 2), haar.trace(0, 1, 2)).pvalue > 1e-3
    assert abs(np.linalg.det(ours).mean()) < 0.1


def test_the_bound_is_met_at_every_size():
    for n in [*range(64, 9000), 10**5, 10**6 + 15]:
        assert advantage(n, rotations._layout(n)[0]) <= 1e-3


@pytest.mark.parametrize(("n", "rounds"), [(79, 4), (256, 3)])
def test_the_bound_predicts_the_bias_of_fewer_rounds(rng, n, rounds):
    def fourth_powers(whole):
        # The uniformly random block, and those after it.
        first = len(whole.blocks) // 2
        shuffles, blocks = slice(first, first + rounds + 1), slice(first, first + rounds)
        part = Rotation(whole.orders[shuffles], whole.signs[shuffles], whole.blocks[blocks])
        return (dense(part) ** 4).sum()

    bias = draw(rng, n, 300, fourth_powers).mean() - 3 * n / (n + 2)
    haar = np.sum(stats.ortho_group.rvs(79, 300, random_state=rng) ** 4, axis=(1, 2))
    both_sides = math.sqrt(2) * bias / (haar.std() * 79 / n)
    assert advantage(n, rounds) / 20 < both_sides < advantage(n, rounds)
