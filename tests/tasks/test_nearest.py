import dataclasses

import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits

import splinterjax as sj
from splinterjax.schemes.messages import ContentError
from splinterjax.tasks import batches
from splinterjax.tasks import nearest as module
from tests.watching import Watched

DIGITS = load_digits().data
RECORDS, QUERIES = DIGITS[:1500], DIGITS[1500:1532]
EXACT = {
    "dot": lambda x, y: x @ y.T,
    "cosine": lambda x, y: 1 - cdist(x, y, "cosine"),
    "l2": lambda x, y: -cdist(x, y, "sqeuclidean"),
}


def assert_best(found, exact, **tolerance):
    """Ties may fall either way, so indices are judged by their true scores."""
    indices, scores = found
    best = -np.sort(-exact)[..., : indices.shape[-1]]
    np.testing.assert_allclose(
        np.take_along_axis(exact, np.asarray(indices), -1), best, **tolerance
    )
    np.testing.assert_allclose(scores, best, **tolerance)


@pytest.mark.parametrize(("metric", "atol"), [("dot", 0.1), ("cosine", 3e-5), ("l2", 0.1)])
def test_it_agrees_with_exact_search(metric, atol, key):
    found = sj.nearest(key, QUERIES, sj.Database.from_records(RECORDS, metric))
    assert found[0].shape == (32, 10)
    assert_best(found, EXACT[metric](QUERIES, RECORDS), atol=atol)


def test_offsets_and_outliers_do_not_spoil_distances(key):
    records, queries = RECORDS + 1.7e12, QUERIES + 1.7e12
    records[::300, 5] += 7e5
    found = sj.nearest(key, queries, sj.Database.from_records(records, "l2"))
    assert_best(found, EXACT["l2"](queries, records), atol=0.1)


def test_distances_between_far_records_keep_their_digits(key, rng):
    records = rng.normal(size=(1500, 64)) * np.logspace(-6, 6, 1500)[:, None]
    queries = records[750::24] * 1.01
    database = sj.Database.from_records(records, "l2")
    errors = sj.inner_products(key, queries, database) - EXACT["l2"](queries, records)
    sizes = np.add.outer(np.linalg.norm(queries, axis=1), np.linalg.norm(records, axis=1))
    assert np.all(np.abs(errors) <= 2e-4 * sizes**2)
    assert not sj.Database.from_records(RECORDS, "l2").info.offsets.any()


def test_distances_are_never_negative(key):
    indices, scores = sj.nearest(key, RECORDS[:32], sj.Database.from_records(RECORDS, "l2"))
    assert indices[:, 0].tolist() == list(range(32))
    assert scores.max() <= 0


def test_a_large_batch_goes_in_slices(key, monkeypatch):
    monkeypatch.setattr(module, "_SLICE_SCORES", 0)
    database, queries = sj.Database.from_records(RECORDS), DIGITS[1500:1596].reshape(2, 48, 64)
    exact = queries @ RECORDS.T
    assert_best(sj.nearest(key, queries, database), exact, atol=0.1)

    queries = queries.copy()
    queries[1, 2, 0] = np.nan
    with pytest.raises(ValueError, match="Query 50 holds NaN"):
        sj.nearest(key, queries, database)
    indices, scores = map(np.asarray, jax.jit(sj.nearest)(key, queries, database))
    assert (indices[1, 2] == -1).all()
    assert np.isnan(scores[1, 2]).all()
    assert_best((indices[0], scores[0]), exact[0], atol=0.1)
    shapes = jax.eval_shape(sj.nearest, key, np.ones((33, 64)), database)
    assert [each.shape for each in shapes] == [(33, 10)] * 2


@pytest.mark.parametrize(("k", "message"), [(0, "at least 1"), (1501, "at most"), (2.0, "integer")])
def test_a_bad_k(k, message, key):
    with pytest.raises((TypeError, ValueError), match=message):
        sj.nearest(key, QUERIES, sj.Database.from_records(RECORDS), k)


@pytest.mark.parametrize("scheme", [sj.Lattice(), sj.Statistical()])
def test_new_batch_sizes_compile_nothing_and_cost_only_their_queries(scheme, key, caplog):
    server = Watched(sj.Database.from_records(RECORDS, public=True))
    sj.nearest(key, QUERIES[:31], server, scheme=scheme)
    with jax.log_compiles():
        for count in range(17, 31):
            found = sj.nearest(key, QUERIES[:count], server, scheme=scheme)
            assert_best(found, QUERIES[:count] @ RECORDS.T, atol=0.5)
    assert not caplog.records
    if scheme == sj.Lattice():
        assert [each.slots for each in server.seen[1:]] == list(range(17, 31))


def unchanged_slices(key):
    """Which slices look the same to a server, of two calls that differ in their last query."""
    server, queries = Watched(sj.Database.from_records(RECORDS)), DIGITS[1500:1596]
    for last in (0, 1e-12):
        sj.nearest(key, np.vstack([queries[:-1], queries[-1] + last]), server)
    return [np.array_equal(server.seen[n].bodies, server.seen[n + 3].bodies) for n in range(3)]


def test_a_reused_key_does_not_show_which_slices_were_unchanged(key, monkeypatch):
    monkeypatch.setattr(module, "_SLICE_SCORES", 0)
    assert unchanged_slices(key) == [False] * 3
    monkeypatch.setattr(batches, "_bound_to", lambda key, rows: key)
    assert unchanged_slices(key) == [True, True, False]


def test_nor_does_it_under_vmap_or_in_a_gradient(key, monkeypatch):
    monkeypatch.setattr(module, "_SLICE_SCORES", 0)
    database, seeds = sj.Database.from_records(RECORDS[:40], gradients=True), []

    class Server:
        info = database.info

        def respond(self, key, splinters):
            jax.debug.callback(lambda seed: seeds.append(seed.tobytes()), splinters.seed)
            return sj.respond(key, database, splinters)

    @jax.jit
    @jax.grad
    def gradient(queries, weights):
        return weights @ jax.vmap(lambda x: sj.nearest(key, x, Server(), 1)[1][0])(queries)

    queries, weights = np.float32(DIGITS[1500:1564]), np.ones(64, np.float32)
    found = gradient(queries, weights)
    np.testing.assert_allclose(found, RECORDS[(queries @ RECORDS[:40].T).argmax(1)], atol=0.01)
    gradient(queries, weights + np.eye(64, dtype="f4")[-1])
    gradient(queries + np.eye(64, dtype="f4")[:, -1:], weights)
    jax.effects_barrier()
    # Only the forward slices of the two calls with equal queries are equal.
    assert (len(seeds), len(set(seeds))) == (12, 10)


def test_a_query_that_rounding_spoils_stops_no_later_slice(key, monkeypatch):
    monkeypatch.setattr(module, "_SLICE_SCORES", 0)
    server = Watched(sj.Database.from_records(np.eye(2), public=True))
    thin = sj.Mixture(np.ones(1), np.zeros((1, 2)), np.array([[[1, 1 - 1e-6], [1 - 1e-6, 1]]]))
    scheme = sj.Statistical(dataclasses.replace(thin, means=thin.means + 1e4))
    with pytest.raises(ContentError, match="scores of query 40 by"):
        sj.nearest(key, [[1, 1]] * 40 + [[1, -1]] + [[1, 1]] * 55, server, 1, scheme)
    assert len(server.seen) == 3


@pytest.mark.parametrize("scheme", [sj.Lattice(), sj.Statistical()])
def test_a_query_that_overflows_is_refused_before_any_slice_is_sent(scheme, key, monkeypatch):
    monkeypatch.setattr(module, "_SLICE_SCORES", 0)
    server = Watched(sj.Database.from_records(np.eye(2), public=True))
    with pytest.raises(ValueError, match="Query 40 holds NaN or infinity"):
        sj.nearest(key, [[1, 1]] * 40 + [[1e39, 1]], server, 1, scheme)
    assert not server.seen


def test_a_table_that_changes_during_a_call_is_asked_again(key):
    older = sj.Database.from_records(RECORDS[:40])
    newer = older.remove(np.arange(30))
    infos = iter([older.info, newer.info])

    class Server:
        info = property(lambda _: next(infos))
        respond = staticmethod(newer.respond)

    expected = 30 + (RECORDS[30:40] @ QUERIES[0]).argmax()
    assert sj.nearest(key, QUERIES[0], Server(), 1)[0].tolist() == [expected]
