import numpy as np
from scipy import stats

from splinterjax.audit.leaks import rotation_test
from splinterjax.schemes.matrix import MatrixSplinters


def test_four_rounds_of_uniform_blocks_of_32_are_caught(key, rng):
    """Those were the rotations of 0.2.0. The whole audit's test shows that today's pass."""

    def rotated(matrix):
        for blocks in stats.ortho_group.rvs(32, 32, random_state=rng).reshape(4, 8, 32, 32):
            matrix = (blocks @ rng.permutation(matrix).reshape(8, 32, -1)).reshape(matrix.shape)
        return rng.permutation(matrix)

    def weak_inverse(key, matrices, server):
        large = np.float32([rotated(rotated(matrix).T) for matrix in matrices])
        server.respond(key, MatrixSplinters(large, None))

    test = rotation_test(key, weak_inverse)
    assert test.broken
    assert 0.6 < test.score < 0.75
