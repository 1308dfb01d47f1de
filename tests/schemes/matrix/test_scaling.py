"""Inverses and solutions in any units, judged in the units where the matrix is well scaled."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_wine

import splinterjax as sj
from benchmarks.accuracy.inverse import allowance, exact_inverse, relative_error, with_spectrum

N = 13
KEYS = jax.random.split(sj.secret_key(bytes(32)), 10)


@jax.jit
def under_many_keys(keys, matrix, rhs):
    def one(key):
        splinters, secret = sj.splint_matrix(key, matrix)
        reply = sj.respond(key, sj.Inverter(), splinters)
        solution, transposed = jax.vjp(lambda rhs: secret.solve(reply, rhs), rhs[0])
        return sj.unsplint(secret, reply), solution, *transposed(rhs[1]), splinters.large

    return jax.lax.map(one, keys)


def assert_right_in_units(natural, rows, columns):
    """`natural` is the matrix before its rows and columns took these units."""
    rows, columns = rows[:, None], columns[:, None]
    matrix, ones = np.float32(rows * natural * columns.T), np.ones((len(natural), 1))
    exact = exact_inverse(matrix / rows / columns.T)
    results = under_many_keys(KEYS, matrix, np.float32([rows, columns]))
    for inverse, solution, transposed in zip(*map(np.float64, results[:3]), strict=True):
        assert relative_error(columns * inverse * rows.T, exact) < allowance(np.float32(natural))
        assert relative_error(columns * solution, exact @ ones) < allowance(np.float32(natural))
        assert relative_error(rows * transposed, exact.T @ ones) < allowance(np.float32(natural))


def test_a_variance_of_a_billion_beside_one_of_a_hundred():
    matrix = np.array([[9e8, 1.08e5], [1.08e5, 144]])
    for key in KEYS:
        inverse = sj.inverse(key, matrix, sj.Inverter())
        np.testing.assert_allclose(inverse, np.linalg.inv(matrix), rtol=5e-6)


def test_the_wine_covariance():
    matrix = np.cov(load_wine().data.T)
    deviations = np.sqrt(np.diag(matrix))
    assert_right_in_units(matrix / np.outer(deviations, deviations), deviations, deviations)


@given(st.integers(0, 2**32), st.sampled_from([0, 1, 3, 8]), st.integers(-8, 8))
def test_units_and_order_change_nothing(seed, decades, shift):
    rng = np.random.default_rng(seed)
    first, second = 10 ** (shift + rng.uniform(-decades, decades, (2, N)))
    covariance, ones = np.cov(rng.standard_normal((N, 3 * N))), np.ones(N)
    banded = 3 * np.eye(N) - np.eye(N, k=1) - np.eye(N, k=-1)
    blocks = covariance * np.equal.outer(np.arange(N) % 3, np.arange(N) % 3)
    order, other = rng.permutation(N), rng.permutation(N)
    assert_right_in_units(with_spectrum(np.geomspace(1, 100, N), rng), first, second)
    for symmetric in (covariance, banded, blocks, np.eye(N)):
        assert_right_in_units(symmetric[order][:, order], first, first)
    for sparse in (banded, np.linalg.cholesky(covariance)):
        assert_right_in_units(sparse[order][:, other], first, ones)
        assert_right_in_units(sparse[order][:, other], ones, second)


@pytest.mark.parametrize(("condition", "refused"), [(3e5, False), (1e9, True)])
def test_the_key_does_not_decide_what_is_accepted(rng, condition, refused):
    rows, columns = 10 ** rng.uniform(-5, 5, (2, N, 1))
    matrix = rows * with_spectrum(np.geomspace(1, condition, N), rng) * columns.T
    results = under_many_keys(KEYS, np.float32(matrix), np.float32([rows, columns]))
    assert all((np.isnan(result) == refused).all() for result in results[:3])


def test_a_matrix_that_cannot_be_balanced_is_sent_finite_and_refused(rng):
    matrix = rng.standard_normal((N, N)) * 10 ** rng.uniform(-5, 5, (N, 1))
    matrix[1:, 1:] = 0
    inverse, *_, sent = under_many_keys(KEYS, np.float32(matrix), np.ones((2, N, 1), "f4"))
    assert np.isnan(inverse).all()
    assert np.isfinite(sent).all()


@pytest.mark.parametrize(("spread", "seen"), [(30, 30), (1e4, 1)])
def test_the_server_sees_the_spectrum_after_scaling(spread, seen):
    matrix = np.diag(np.geomspace(1, spread, N, dtype="f4"))
    sent = under_many_keys(KEYS, matrix, np.ones((2, N, 1), "f4"))[-1]
    np.testing.assert_allclose(np.linalg.cond(sent), seen, rtol=0.02)
