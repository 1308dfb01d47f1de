"""The three steps, with replies that are honest, wrong and malformed."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import splinterjax as sj
from benchmarks.accuracy.inverse import allowance, matrices, relative_error, with_spectrum
from splinterjax.schemes.matrix import MatrixReply, MatrixSplinters, woodbury
from splinterjax.schemes.matrix.messages import inverted_size
from splinterjax.schemes.matrix.verification import PROBES, Operator, probes_from, verify

N = 257
REFUSAL = "singular to float32 precision, or the server's reply is wrong"


def exchange(key, matrix):
    splinters, secret = sj.splint_matrix(key, np.float32(matrix))
    return secret, sj.respond(key, sj.Inverter(), splinters)


def assert_refused(secret, reply, large):
    wrong = dataclasses.replace(reply, large=np.float32(large))
    with pytest.raises(ValueError, match=REFUSAL):
        sj.unsplint(secret, wrong)
    with pytest.raises(ValueError, match=REFUSAL):
        secret.solve(wrong, jnp.ones((N, 1)))


def test_every_kind_of_matrix_is_within_its_allowance(key, rng):
    for kind, original in matrices(N, rng).items():
        for scale in (1e-30, 1e-6, 1, 1e6, 1e20):
            matrix = np.float32(scale * original)
            secret, reply = exchange(key, matrix)
            exact = np.linalg.inv(np.float64(matrix))
            error = relative_error(np.asarray(sj.unsplint(secret, reply)), exact)
            assert error < allowance(matrix), (kind, scale)
            rhs = np.float32(matrix @ rng.standard_normal((N, 1)))
            error = relative_error(np.asarray(secret.solve(reply, rhs)), exact @ rhs)
            assert error < allowance(matrix), (kind, scale)


@pytest.mark.parametrize("condition", [1, 1e2, 1e4])
def test_a_reply_that_is_off_by_twice_the_allowance_is_caught(key, rng, condition):
    matrix = np.float32(with_spectrum(np.geomspace(1, condition, N), rng))
    secret, reply = exchange(key, matrix)
    honest = np.float64(reply.large)
    left, _, right = np.linalg.svd(honest)
    one_entry = np.zeros((N, N))
    one_entry[5, 7] = 1
    errors = [rng.standard_normal((N, N)), one_entry, honest, np.ones((N, N))]
    errors += [np.outer(left[:, i], right[j]) for i in (0, -1) for j in (0, -1)]
    for error in errors:
        size = 2 * allowance(matrix) * np.linalg.norm(honest) / np.linalg.norm(error)
        assert_refused(secret, reply, honest + size * error)


def test_many_equal_entries_do_not_make_the_check_fail(rng):
    @jax.jit
    def passes(matrix, inverse, normals):
        return verify(Operator.of(matrix), Operator.of(inverse), probes_from(normals))[0]

    matrix = np.eye(1100, dtype="f4") + 1e-3
    inverse = np.linalg.inv(matrix)
    assert all(passes(matrix, inverse, each) for each in rng.standard_normal((10, 1100, PROBES)))


def test_lazy_replies_are_caught(key, rng):
    matrix = with_spectrum(np.r_[np.ones(N - 1), 1e-3], rng)
    secret, reply = exchange(key, matrix)
    truncated = np.linalg.pinv(np.float64(secret.splinters.large), rtol=1e-2)
    stale = exchange(key, 2 * matrix)[1].large
    for large in (truncated, stale, reply.large.T, 0 * stale, np.nan * stale, np.inf * stale):
        assert_refused(secret, reply, large)


@pytest.mark.parametrize("rank", [0, 1, N - 1])
def test_a_singular_matrix_is_refused_even_with_its_pseudo_inverse(key, rng, rank):
    for matrix in (np.diag(np.arange(N) < rank), with_spectrum(np.arange(N) < rank, rng)):
        secret, reply = exchange(key, matrix)
        assert_refused(secret, reply, reply.large)
        assert_refused(secret, reply, np.linalg.pinv(np.float64(secret.splinters.large), rtol=1e-5))


def test_malformed_messages_are_named(key):
    secret, reply = exchange(key, np.eye(N))
    assert repr(secret) == "MatrixSecret(<hidden>)"
    with pytest.raises(TypeError, match="must answer these splinters"):
        sj.unsplint(secret, secret.splinters)
    for large in (reply.large[1:], np.float16(reply.large)):
        with pytest.raises(ValueError, match="`reply` is wrong"):
            sj.unsplint(secret, MatrixReply(large, reply.small))

    with pytest.raises(TypeError, match="cannot answer MatrixReply"):
        sj.respond(key, sj.Inverter(), reply)
    for shapes in [((3, 4), (2, 2)), ((3,), (2, 2)), ((2, 2), (3, 3)), ((5, 3, 3), (2, 2))]:
        with pytest.raises(ValueError, match="must have shapes"):
            sj.respond(key, sj.Inverter(), MatrixSplinters(*map(np.ones, shapes)))
    for dtype, message in [(np.int32, "must both be float32"), (np.float64, "jax_enable_x64")]:
        with pytest.raises(TypeError, match=message):
            sj.respond(key, sj.Inverter(), MatrixSplinters(*np.ones((2, 2, 2), dtype)))


def test_a_secret_takes_the_same_right_hand_sides_as_solve(key):
    splinters, secret = sj.splint_matrix(key, [[2.0, 1.0], [1.0, 1.0]])
    reply = sj.respond(key, sj.Inverter(), splinters)
    np.testing.assert_allclose(secret.solve(reply, [4, 3]), [1, 2], atol=1e-5)
    for rhs, message in [([[4, 3]], "`rhs` must have shape"), ([4, np.nan], "`rhs` holds NaN")]:
        with pytest.raises(ValueError, match=message):
            secret.solve(reply, rhs)


def test_woodbury_matches_numpy(rng):
    large, small = np.float32(with_spectrum(np.linspace(1, 2, 9), rng)), np.eye(6, dtype="f4") / 9
    u, v = rng.standard_normal((9, 6), np.float32), rng.standard_normal((6, 9), np.float32)
    reply = MatrixReply(np.linalg.inv(large), np.linalg.inv(small))
    result = jax.jit(woodbury)(MatrixSplinters(large, small), reply, u, v)
    assert relative_error(result, np.linalg.inv(np.float64(large + u @ small @ v))) < 1e-5


def test_every_matrix_size_shares_one_of_a_few_programs():
    assert len({inverted_size(n) for n in range(1, 4097)}) == 21
    assert all(n <= inverted_size(n) <= max(256, 1.25 * n) for n in range(1, 4097))
