"""Accuracy and errors. Shapes repeat between tests, since each new one is compiled."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import splinterjax as sj

COUNT, DIM = 2049, 383


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def assert_accurate(scores, queries, records):
    queries, records = np.asarray(queries, float), np.asarray(records, float)
    sizes = np.multiply.outer(np.linalg.norm(queries, axis=-1), np.linalg.norm(records, axis=1))
    assert scores.shape == sizes.shape
    assert np.all(np.abs(np.asarray(scores, float) - queries @ records.T) <= 3e-5 * sizes)


def check(key, queries, records):
    scores = sj.inner_products(key, queries, sj.Database.from_records(records))
    assert_accurate(scores, queries, records)
    return scores


@pytest.fixture(scope="module")
def database():
    return sj.Database.from_records(normal(np.random.default_rng(1), COUNT, DIM))


@pytest.mark.parametrize(
    ("count", "dim", "batch"), [(5, 1, (2, 1)), (COUNT, DIM, (70,)), (20_000, 64, (20,))]
)
def test_size_boundaries(count, dim, batch, key, rng):
    scores = check(key, normal(rng, *batch, dim), normal(rng, count, dim))
    assert scores.dtype == np.float32


def test_many_records_of_few_columns_are_no_less_accurate(key, rng):
    check(key, normal(rng, 2), normal(rng, 100_000, 2))


def test_constant_rows(key, rng):
    check(key, np.full(5000, 0.3), np.repeat(normal(rng, 2047, 1), 5000, axis=1))


@given(st.integers(0, 2**32), st.integers(-20, 20))
def test_norms_of_any_size_side_by_side(seed, power):
    rng = np.random.default_rng(seed)
    records = normal(rng, COUNT, DIM) * np.logspace(-6, 6, COUNT, dtype=np.float32)[:, None]
    check(sj.secret_key(rng.bytes(32)), normal(rng, DIM) * 10.0**power, rng.permutation(records))


def test_entries_whose_squares_leave_float32(key, rng):
    check(key, normal(rng, DIM) * 1e-33, normal(rng, COUNT, DIM) * 5e37)
    check(key, normal(rng, DIM) * 5e37, normal(rng, COUNT, DIM) * 1e-33)


def test_parallel_vectors_do_not_wrap(key, rng):
    query = normal(rng, DIM)
    lengths = np.linspace(-1.002, 1.002, COUNT, dtype=np.float32)
    check(key, query, np.outer(lengths, query / np.linalg.norm(query)))


def test_zeros_score_exactly_zero(key, rng, database):
    assert not sj.inner_products(key, np.zeros(DIM), database).any()
    assert not check(key, normal(rng, DIM), np.eye(COUNT, DIM))[DIM:].any()


def test_an_empty_batch(key, database):
    assert sj.inner_products(key, np.zeros((0, DIM)), database).shape == (0, COUNT)


def test_float64_keeps_its_type_and_range(key, rng, x64):
    queries, records = rng.normal(size=3) * 1e100, rng.normal(size=(4, 3)) * 1e-120
    assert check(key, queries, records).dtype == np.float64


def test_messages_are_the_size_that_info_says(key, database):
    splinters, _ = sj.splint(key, np.ones(DIM), database.info)
    messages = splinters, sj.respond(key, database, splinters)
    sizes = tuple(sum(leaf.nbytes for leaf in jax.tree.leaves(each)) for each in messages)
    assert sizes == database.info.traffic()
    assert splinters.slots == 1


def test_a_database_takes_about_three_times_its_records_and_their_room_to_grow(database):
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(database)) < 3.1 * 4 * (COUNT + 512) * DIM


def test_working_memory_is_a_small_multiple_of_the_reply(key, database):
    splinters = database.info.layout("scores").splinters_like(8192)
    compiled = jax.jit(sj.respond).lower(key, database, splinters).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * database.info.traffic(8192).total


def test_no_fft_on_a_cpu_is_large_enough_to_deadlock(key, database):
    traced = jax.jit(sj.inner_products).trace(key, np.ones((70, DIM)), database)
    program = traced.lower(lowering_platforms=("cpu",)).as_text()
    shapes = re.findall(r"stablehlo.fft.*-> tensor<(\d+)x(\d+)x", program)
    assert 0 < max(int(rows) * int(length) for rows, length in shapes) < 2**15


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_non_finite_query_is_refused(bad, key, database):
    queries = np.ones((70, DIM))
    queries[5, 9] = bad
    with pytest.raises(ValueError, match="Query 5 holds NaN or infinity"):
        sj.splint(key, queries, database.info)


def test_a_reply_to_other_splinters_is_refused(key, database):
    _, secret = sj.splint(key, np.ones(DIM), database.info)
    other, _ = sj.splint(key, np.arange(DIM), database.info)
    reply = sj.respond(key, database, other)
    with pytest.raises(ValueError, match="other splinters"):
        sj.unsplint(secret, reply)
    assert jnp.isnan(jax.jit(sj.unsplint)(secret, reply)).all()
    with pytest.raises(ValueError, match=r"`reply.bodies` must be uint32\[1, 2049\]"):
        sj.unsplint(secret, dataclasses.replace(reply, bodies=reply.bodies[:, 1:]))
    with pytest.raises(TypeError, match="must be LatticeReply"):
        sj.unsplint(secret, other)


@pytest.mark.parametrize("field", ["masks", "bodies", "receipt"])
def test_any_damaged_word_of_a_reply_is_noticed(field, key, rng, database):
    splinters, secret = sj.splint(key, np.ones(DIM), database.info)
    reply = sj.respond(key, database, splinters)
    for place in (0, -1, *rng.integers(getattr(reply, field).size, size=20)):
        words = np.array(getattr(reply, field))
        words.flat[place] ^= np.uint32(1) << rng.integers(32, dtype=np.uint32)
        with pytest.raises(ValueError, match="damaged"):
            sj.unsplint(secret, dataclasses.replace(reply, **{field: words}))
    with pytest.raises(ValueError, match="damaged"):
        sj.unsplint(secret, jax.tree.map(np.zeros_like, reply))


def test_outdated_info_is_noticed(key, rng, database):
    records = normal(np.random.default_rng(1), COUNT, DIM)
    records[-1] *= 8
    splinters, secret = sj.splint(key, np.ones(DIM), database.info)
    for newer in (sj.Database.from_records(records), sj.Database.from_records(records, "cosine")):
        with pytest.raises(ValueError, match="outdated `info`"):
            sj.unsplint(secret, sj.respond(key, newer, splinters))


def test_an_outdated_centre_is_noticed(key):
    older, newer = (sj.Database.from_records(np.eye(2) + shift, "l2") for shift in (0, 8))
    np.testing.assert_array_equal(older.info.exponents, newer.info.exponents)
    splinters, secret = sj.splint(key, np.ones(2), older.info)
    with pytest.raises(ValueError, match="outdated `info`"):
        sj.unsplint(secret, sj.respond(key, newer, splinters))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"queries": 2}, "splinters.bodies"),
        ({"queries": -1}, "at least 0"),
        ({"queries": "1"}, "Python integer"),
        ({"queries": True}, "splinters.queries"),
        ({"count": COUNT + 1}, "splinters.count"),
        ({"count": COUNT - 1}, "splinters.count"),
        ({"dim": DIM - 1}, "splinters.dim"),
        ({"generation": 1}, "outdated"),
        ({"operation": "items"}, "must be one of"),
        ({"operation": "gradients"}, "gradients=True"),
        ({"seed": np.zeros(8, np.float32)}, "splinters.seed"),
        ({"bodies": np.zeros((1, 2, 3072), np.uint32)}, "splinters.bodies"),
        ({"bodies": None}, "splinters.bodies"),
    ],
)
def test_the_server_insists_on_its_own_packing(change, message, key, database):
    splinters, _ = sj.splint(key, np.ones(DIM), database.info)
    with pytest.raises((TypeError, ValueError), match=message):
        sj.respond(key, database, dataclasses.replace(splinters, **change))


def test_noise_has_its_deviation_and_never_wraps(key, rng):
    query = normal(rng, DIM)
    unit = query / np.linalg.norm(query)
    records = np.outer(np.resize(np.float32([1, -1, 0, 1e-6]), COUNT), unit)
    noisy = sj.Database.from_records(records, noise=0.25)
    splinters, secret = sj.splint(key, query, noisy.info)
    first, again, other = (
        sj.unsplint(secret, sj.respond(server_key, noisy, splinters))
        for server_key in (key, key, jax.random.fold_in(key, 1))
    )
    draws = (first - records @ query) / (0.25 * np.linalg.norm(query))
    assert stats.kstest(draws, "norm").pvalue > 1e-3
    assert np.abs(draws).max() < 5
    np.testing.assert_array_equal(first, again)
    assert abs(np.corrcoef(draws, other - records @ query)[0, 1]) < 0.1
