"""Adding, removing, saving and loading. Segments are made short, so that there are several."""

from pathlib import Path

import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import splinterjax as sj
from splinterjax.core.files import read_tensors, write_tensors
from splinterjax.schemes.lattice import table
from splinterjax.schemes.messages import OutdatedError

RECORDS = np.random.default_rng(0).standard_normal((6144, 16), np.float32) + 3
QUERY = RECORDS[5]
FIRST = 4200
SMALL = np.random.default_rng(0).standard_normal((40, 6), np.float32)


@pytest.fixture(autouse=True, scope="module")
def _short_segments():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(table, "_SEGMENT_ROWS", 2048)
        yield


@pytest.fixture(scope="module")
def database(_short_segments):
    return sj.Database.from_records(RECORDS[:FIRST], "l2")


def exact(count, removed=()):
    scores = -cdist(QUERY[None], RECORDS[:count], "sqeuclidean")[0]
    scores[list(removed)] = -np.inf
    return scores


def shared_segments(first, second):
    return [a is b for a, b in zip(first.forward.segments, second.forward.segments, strict=True)]


def test_an_update_rebuilds_only_the_segments_that_it_touches(key, database):
    grown = database.add(RECORDS[FIRST : FIRST + 100])
    smaller = grown.remove([5, 7])
    assert shared_segments(database, grown) == [True, True, False]
    assert shared_segments(grown, smaller) == [False, True, True]
    np.testing.assert_allclose(sj.inner_products(key, QUERY, database), exact(FIRST), atol=2e-3)
    np.testing.assert_allclose(
        sj.inner_products(key, QUERY, smaller), exact(FIRST + 100, [5, 7]), atol=2e-3
    )
    assert np.flatnonzero(smaller.info.removed).tolist() == [5, 7]
    assert smaller.remove([5]) is smaller.remove([]) is smaller.add(RECORDS[:0]) is smaller


def test_random_updates_agree_with_a_list_and_compile_nothing(key, rng, database, caplog):
    removed, older = set(), []
    for turn in range(12):
        with jax.log_compiles(turn > 0):
            older.append((database.info, *sj.splint(key, QUERY, database.info)))
            count = database.info.count
            gone = rng.integers(count, size=3)
            database = database.add(RECORDS[count : count + rng.integers(1, 99)]).remove(gone)
            removed |= set(gone.tolist())
            indices, _ = sj.nearest(key, QUERY, database, k=5)
            assert indices.tolist() == np.argsort(-exact(database.info.count, removed))[:5].tolist()
            # An older `info` is answered for the records that it knew, less those removed since.
            info, splinters, secret = older[rng.integers(len(older))]
            scores = sj.unsplint(secret, sj.respond(key, database, splinters))
            expected = exact(database.info.count, removed)[: info.count]
            np.testing.assert_allclose(scores, expected, atol=2e-3)
    assert not caplog.records


def test_a_table_is_packed_anew_as_it_grows(key):
    first = sj.Database.from_records(RECORDS[:2048], "l2")
    grown = first.add(RECORDS[2048:])
    assert len({each.info.layout("scores").packing(1).width for each in (first, grown)}) == 2
    np.testing.assert_allclose(sj.inner_products(key, QUERY, grown), exact(len(RECORDS)), atol=2e-3)
    splinters, secret = sj.splint(key, QUERY, first.info)
    np.testing.assert_allclose(
        sj.unsplint(secret, sj.respond(key, grown, splinters)), exact(2048), atol=2e-3
    )


def test_a_removed_record_is_never_a_neighbour(key, database):
    indices, scores = sj.nearest(key, QUERY, database.remove(np.arange(2, FIRST)), k=4)
    assert (sorted(indices[:2].tolist()), indices[2:].tolist()) == ([0, 1], [-1, -1])
    assert np.isneginf(scores[2:]).all()


def test_a_saved_database_gives_the_same_replies_and_holds_nothing_removed(key, database, tmp_path):
    def saved(last):
        return database.add(np.vstack([RECORDS[FIRST], last])).remove([FIRST + 1])

    changed, other = saved(RECORDS[0]), saved(RECORDS[1] * 1e4)
    write_tensors(tmp_path / "file", "Database", changed.to_tensors())
    tensors = read_tensors(tmp_path / "file")[1]
    np.testing.assert_equal(tensors, other.to_tensors())
    splinters, _ = sj.splint(key, QUERY, database.info)
    replies = (
        sj.respond(key, each, splinters) for each in (changed, sj.Database.from_tensors(tensors))
    )
    np.testing.assert_equal(*map(jax.tree.leaves, jax.device_get(list(replies))))


def test_a_file_of_format_1_loads(key):
    """It was saved from SMALL with its first column as the bias, less record 3."""
    database = sj.Database.from_tensors(
        read_tensors(Path(__file__).with_name("database_1.safetensors"))[1]
    )
    expected = np.where(np.arange(40) == 3, -np.inf, SMALL @ SMALL[0] + SMALL[:, 0])
    np.testing.assert_allclose(sj.inner_products(key, SMALL[0], database), expected, atol=1e-4)


def test_every_scheme_and_the_gradient_follow_updates(key):
    first = sj.Database.from_records(SMALL[:37], public=True, gradients=True, bias=SMALL[:37, 0])
    database = first.add(SMALL[37:], SMALL[37:, 0]).remove([3])
    is_kept = np.arange(40) != 3
    expected = np.where(is_kept, SMALL @ SMALL[0] + SMALL[:, 0], -np.inf)
    np.testing.assert_allclose(
        sj.inner_products(key, SMALL[0], database, sj.Statistical()), expected, atol=1e-4
    )
    scores, pull_back = jax.vjp(lambda x: sj.inner_products(key, x, database), SMALL[0])
    np.testing.assert_allclose(scores, expected, atol=1e-4)
    np.testing.assert_allclose(
        pull_back(np.ones(40, "f4"))[0], SMALL[is_kept].sum(axis=0), atol=1e-3
    )
    with pytest.raises(OutdatedError):
        database.info.reply_like(first.info.examples()[1])


def test_bad_updates(database):
    for records, bias, message in [
        (np.ones((2, 3)), None, r"shape \(records, 16\)"),
        (np.ones((2, 16)), [1, 2], "exactly when"),
        (np.ones((2, 16)) * [[1], [1e20]], None, "Record 1 is too large"),
        ([[1] * 16, [np.nan] * 16], None, "Record 1 holds NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            database.add(records, bias)
    for indices in ([FIRST], [-1], [0.5], [True]):
        with pytest.raises((TypeError, ValueError), match="`indices` must be"):
            database.remove(indices)
    with pytest.raises(TypeError, match="outside jit"):
        jax.eval_shape(database.add, RECORDS)
