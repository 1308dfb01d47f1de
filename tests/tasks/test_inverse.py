import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sklearn.datasets import load_breast_cancer

import splinterjax as sj
from benchmarks.accuracy.inverse import allowance, exact_inverse, relative_error, with_spectrum
from splinterjax.schemes.matrix import MatrixReply
from splinterjax.schemes.messages import ContentError
from tests.watching import Watched

SERVER = sj.Inverter()
KEY = sj.secret_key(bytes(32))


class Remote:
    """Answers through a host callback, as a server on another machine does."""

    info = SERVER.info

    def __init__(self):
        self.requests = []

    def respond(self, key, splinters):
        def answer(large, small):
            self.requests.append(large)
            return np.linalg.inv(large), np.linalg.inv(small)

        leaves = splinters.large, splinters.small
        shapes = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves]
        return MatrixReply(*jax.pure_callback(answer, shapes, *leaves))


def test_a_nearly_singular_diagonal_plus_all_ones(key):
    matrix = np.diag([1e-8, 1]) + 1
    np.testing.assert_allclose(sj.inverse(key, matrix, SERVER), [[2, -1], [-1, 1]], rtol=1e-5)


def test_one_by_one(key):
    np.testing.assert_allclose(sj.inverse(key, [[-4]], SERVER), [[-0.25]], rtol=1e-6)


@given(arrays(np.int8, (2, 2), elements=st.integers(-3, 3)), st.integers(-20, 20))
def test_integer_matrices_are_inverted_or_called_singular(entries, exponent):
    (a, b), (c, d) = entries.tolist()
    matrix = np.float32(entries * 10.0**exponent)
    if a * d == b * c:
        with pytest.raises(ValueError, match="The matrix is singular"):
            sj.inverse(KEY, matrix, SERVER)
    else:
        exact = np.array([[d, -b], [-c, a]]) / (a * d - b * c) / 10.0**exponent
        error = relative_error(np.asarray(sj.inverse(KEY, matrix, SERVER)), exact)
        assert error < allowance(matrix)


def test_many_keys_under_jit_and_vmap(key, rng):
    run = jax.jit(jax.vmap(lambda key, matrix: sj.inverse(key, matrix, SERVER), (0, None)))
    keys = jax.random.split(key, 200)
    for condition in (1, 1e3, 1e5):
        matrix = np.float32(with_spectrum(condition ** (np.arange(31) % 2), rng))
        exact = exact_inverse(matrix)
        errors = [relative_error(each, exact) for each in np.asarray(run(keys, matrix))]
        assert np.max(errors) < allowance(matrix)
    for spoiled in (np.ones_like(matrix), np.where(np.eye(31), np.nan, matrix)):
        assert np.isnan(run(keys, spoiled)).all()


@pytest.mark.usefixtures("x64")
def test_float64_handles_a_covariance_of_mixed_units(key):
    covariance = np.cov(load_breast_cancer().data.T)
    assert np.linalg.cond(covariance) > 1e11
    inverse = sj.inverse(key, covariance, SERVER)
    assert inverse.dtype == np.float64
    assert relative_error(inverse, exact_inverse(covariance)) < allowance(covariance)
    solution = sj.solve(key, covariance, np.float32(covariance.sum(axis=1)), SERVER)
    exact = np.linalg.solve(covariance, np.float32(covariance.sum(axis=1)))
    assert relative_error(solution, exact) < allowance(covariance)
    solution = sj.solve(key, covariance, covariance.sum(axis=1), SERVER)
    assert relative_error(solution, np.ones(30)) < allowance(covariance)


@pytest.mark.usefixtures("x64")
def test_float32_stays_float32(key):
    matrix = np.eye(2, dtype=np.float32)
    inverse = jax.eval_shape(sj.inverse, key, matrix, SERVER)
    solution = jax.eval_shape(sj.solve, key, matrix, np.arange(2), SERVER)
    assert inverse.dtype == solution.dtype == np.float32


def test_batches_broadcast_as_in_numpy(key, rng):
    batch = rng.standard_normal((3, 1, 2, 2)) + 3 * np.eye(2)
    np.testing.assert_allclose(sj.inverse(key, batch, SERVER), np.linalg.inv(batch), atol=1e-5)
    for shape in [(2,), (5, 1, 4, 2, 3)]:
        rhs = rng.standard_normal(shape)
        expected = np.linalg.solve(batch, rhs)
        np.testing.assert_allclose(sj.solve(key, batch, rhs, SERVER), expected, atol=1e-5)
    batch[2] = 1
    with pytest.raises(ValueError, match=r"Matrix \[2, 0\] is singular"):
        sj.inverse(key, batch, SERVER)
    batch[1, 0, 0, 0] = np.inf
    with pytest.raises(ValueError, match=r"Matrix \[1, 0\] holds NaN or infinity"):
        sj.inverse(key, batch, SERVER)


def test_each_column_is_accurate_on_its_own_scale(key):
    scales = np.array([[0, 1e-25, 1, 1e25]])
    solution = sj.solve(key, [[2, 1], [1, 1]], [[4], [3]] * scales, SERVER)
    np.testing.assert_allclose(solution, [[1], [2]] * scales, rtol=1e-5)


def test_gradients_match_and_ask_nothing_more(key, rng):
    matrix = np.float32(rng.standard_normal((67, 67)) / 8 + 3 * np.eye(67))
    rhs, server = rng.standard_normal(67, np.float32), Remote()

    def loss(inverse, solve, matrix, rhs):
        return jnp.sin(inverse(matrix)).sum() + jnp.sin(solve(matrix, rhs)).sum()

    def gradient(*methods):
        return jax.jit(jax.grad(lambda *data: loss(*methods, *data), (0, 1)))(matrix, rhs)

    ours = gradient(lambda m: sj.inverse(key, m, server), lambda m, b: sj.solve(key, m, b, server))
    for got, expected in zip(ours, gradient(jnp.linalg.inv, jnp.linalg.solve), strict=True):
        assert relative_error(got, expected) < 1e-5
    assert len(server.requests) in (1, 2)  # XLA may merge the two equal requests


@pytest.mark.parametrize("size", [0, 1e-7, 1e-5, 1e-3, np.nan])
def test_no_reply_causes_another_request(size, key):
    """Whether a reply passes depends on private values, so a retry would show something of them."""
    for task in (sj.inverse, lambda key, matrix, server: sj.solve(key, matrix, [1, 1], server)):
        server = Watched(SERVER, lambda reply: MatrixReply(reply.large + size, reply.small))
        with contextlib.nullcontext() if size < 1e-6 else contextlib.suppress(ContentError):
            task(key, [[2.0, 1.0], [1.0, 1.0]], server)
        assert len(server.seen) == 1


def test_second_derivatives(key):
    def curvature(inverse):
        return jax.jit(jax.hessian(lambda m: inverse(m)[0, 1]))(jnp.array([[2.0, 1], [0, 1]]))

    ours = curvature(lambda matrix: sj.inverse(key, matrix, SERVER))
    np.testing.assert_allclose(ours, curvature(jnp.linalg.inv), atol=1e-5)


def test_the_client_does_no_cubic_work_and_keeps_full_precision(key):
    def total(matrix):
        return sj.solve(key, matrix, matrix[0], Remote()).sum()

    def both(matrix):
        return sj.inverse(key, matrix, Remote()), jax.grad(total)(matrix)

    text = jax.jit(both).lower(jax.ShapeDtypeStruct((3001, 3001), np.float32)).as_text()
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products
    assert all("HIGHEST" in line and line.count("3001x3001") <= 1 for line in products)
    assert set(re.findall(r"lapack_.*?: \(tensor<(\w+)>", text)) == {"4x4xf32", "16x16xf32"}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"key": jax.random.key(0)}, TypeError, "secret_key"),
        ({"matrix": np.ones((2, 3))}, ValueError, "must be square"),
        ({"matrix": np.ones(2)}, ValueError, "must be square"),
        ({"matrix": np.ones((0, 0))}, ValueError, "n ≥ 1"),
        ({"matrix": 1j * np.eye(2)}, TypeError, "real numbers"),
        ({"matrix": [[1, np.nan], [0, 1]]}, ValueError, "The matrix holds NaN"),
        ({"rhs": np.ones(3)}, ValueError, r"`rhs` must have shape \(2,\)"),
        ({"rhs": 1.0}, ValueError, "`rhs` must have shape"),
        ({"matrix": np.ones((3, 2, 2)), "rhs": np.ones((4, 2, 1))}, ValueError, "broadcast"),
        ({"rhs": [1, np.inf]}, ValueError, "`rhs` holds NaN"),
        ({"server": "a name"}, TypeError, "Expected a server"),
    ],
)
def test_bad_input_is_named(key, changes, error, message):
    with pytest.raises(error, match=message):
        sj.solve(**{"key": key, "matrix": np.eye(2), "rhs": [1, 1], "server": SERVER} | changes)
