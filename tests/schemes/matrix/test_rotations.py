import jax
import numpy as np
import pytest
from scipy import stats

from splinterjax.schemes.matrix import rotations
from splinterjax.schemes.matrix.rotations import normals_needed, rotate, rotation_from


def draw(rng, n):
    normals = rng.standard_normal(normals_needed(n), np.float32)
    return jax.jit(rotation_from, static_argnums=1)(normals, n)


@jax.jit
def dense(rotation):
    return rotation @ jax.numpy.eye(rotation.n)


@pytest.mark.parametrize("n", [1, 63, 64, 67])
def test_is_orthogonal_and_transposes(rng, n):
    rotation = draw(rng, n)
    matrix = np.asarray(dense(rotation))
    np.testing.assert_allclose(matrix @ matrix.T, np.eye(n), atol=3e-6)
    transposed = dense(jax.jit(rotations.Rotation.transpose)(rotation))
    np.testing.assert_allclose(transposed, matrix.T, atol=3e-6)


@pytest.mark.parametrize("n", [64, 67])
def test_tiles_give_the_dense_product(rng, monkeypatch, n):
    monkeypatch.setattr(rotations, "tile_length", lambda *_: 32)
    monkeypatch.setattr(rotations, "_MIN_TILE_WIDTH", 32)
    left, right, matrix = draw(rng, n), draw(rng, n), rng.standard_normal((n, n))
    expected = np.asarray(dense(left)) @ matrix @ np.asarray(dense(right))
    result = jax.jit(lambda *operands: rotate(*operands))(left, matrix, right)
    np.testing.assert_allclose(result, expected, atol=1e-5)


def test_a_small_rotation_is_uniform(rng):
    normals = rng.standard_normal((2000, normals_needed(3)), np.float32)
    ours = np.asarray(jax.jit(jax.vmap(lambda draws: rotation_from(draws, 3).blocks))(normals))
    ours, haar = ours.reshape(-1, 3, 3), stats.ortho_group.rvs(3, 2000, random_state=rng)
    for entry in ours.reshape(-1, 9).T:  # Archimedes: a coordinate on the sphere is uniform
        assert stats.kstest(entry, stats.uniform(-1, 2).cdf).pvalue > 1e-3
    assert stats.ks_2samp(ours.trace(0, 1, 2), haar.trace(0, 1, 2)).pvalue > 1e-3
    assert abs(np.linalg.det(ours).mean()) < 0.1
