"""What the server can tell from its splinters, beside schemes that are known to leak."""

import jax
import numpy as np
import pytest
from scipy import stats

import splinterjax as sj
from benchmarks.accuracy.inverse import matrices, with_spectrum
from splinterjax.schemes.matrix.rotations import Rotation, rotate

N = 257


def sent(key, matrix):
    return np.asarray(sj.splint_matrix(key, np.float32(matrix))[0].large, np.float64)


def sent_after_two_rounds(key, matrix):
    masks = sj.splint_matrix(key, np.float32(matrix))[1].masks
    p, q = (Rotation(r.orders[:3], r.signs[:3], r.blocks[:2]) for r in (masks.p, masks.q))
    return np.asarray(jax.jit(rotate)(p, np.float32(matrix), q), np.float64)


def likeness(splinter, matrix, dropped=0):
    """The cosine with `matrix` after dropping top singular values, in deviations of chance."""
    left, values, right = np.linalg.svd(splinter)
    rest = left[:, dropped:] * values[dropped:] @ right[dropped:]
    return N * abs(np.vdot(rest, matrix)) / np.linalg.norm(rest) / np.linalg.norm(matrix)


def structure(matrix):
    left, _, right = np.linalg.svd(matrix)
    parts = matrix, left, right, left[:, 0], right[0], left[:, -1], right[-1]
    spreads = [np.std((matrix**2).sum(axis)) / np.sum(matrix**2) for axis in (0, 1)]
    symmetry = np.vdot(matrix, matrix.T) / np.sum(matrix**2)
    return [*(stats.kurtosis(part, axis=None) for part in parts), *spreads, symmetry]


@pytest.mark.parametrize("dropped", [0, 4, 16])
def test_no_correlation_with_the_matrix(key, rng, dropped):
    cases = matrices(N, rng)
    assert max(likeness(sent(key, case), case, dropped) for case in cases.values()) < 4
    low_rank = 1e3 * rng.standard_normal((N, 4)) @ rng.standard_normal((4, N))
    assert likeness(cases["Gaussian"] - low_rank, cases["Gaussian"], dropped=4) > 100


@pytest.mark.parametrize(
    "spectrum", [np.geomspace(1, 0.04, N), np.r_[1, np.linspace(0.04, 0.05, N - 1)]]
)
def test_a_diagonal_matrix_looks_as_under_dense_rotations(key, rng, spectrum):
    haar = [structure(with_spectrum(spectrum, rng)) for _ in range(24)]

    def least_p_value(send):
        seen = [structure(send(each, np.diag(spectrum))) for each in jax.random.split(key, 24)]
        return stats.mannwhitneyu(seen, haar).pvalue.min()

    assert least_p_value(sent) > 1e-3
    assert least_p_value(sent_after_two_rounds) < 1e-6


def test_only_the_ratios_of_singular_values_show(key, rng):
    spectrum = np.geomspace(1, 1e-2, N)
    for scale in (1e-30, 1.37, 1e30):
        splinters, _ = sj.splint_matrix(key, np.float32(scale * with_spectrum(spectrum, rng)))
        values = np.linalg.svdvals(np.float64(splinters.large))
        np.testing.assert_allclose(values, spectrum / np.mean(spectrum**2) ** 0.5, rtol=0.01)
        assert 0.33 < np.linalg.svdvals(splinters.small).min() < 1
        assert [leaf.shape for leaf in jax.tree.leaves(splinters)] == [(N, N), (4, 4)]


def test_a_reused_key_shows_only_equality(key, rng):
    matrix = rng.standard_normal((N, N), np.float32)
    nudged = matrix.copy()
    nudged[3, 5] = np.nextafter(matrix[3, 5], np.float32(9))
    first = sent(key, matrix)
    np.testing.assert_array_equal(sent(key, matrix), first)
    for other in (nudged, -matrix, 2 * matrix):
        assert likeness(sent(key, other), first) < 4
    # Masks that were reused would show the likeness.
    masks = sj.splint_matrix(key, matrix)[1].masks
    assert likeness(np.asarray(jax.jit(rotate)(masks.p, nudged, masks.q)), first) > 100
