import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits

import splinterjax as sj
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
