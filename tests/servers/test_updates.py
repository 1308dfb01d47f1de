"""Adding, removing, saving and loading. Segments are made short, so that there are several."""

from pathlib import Path

import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import splinterjax as sj
from splinterjax.core.files import read_tensors, write_tensors
from splinterjax.schemes.lattice import table
from splinterjax.schemes.messages import OutdatedError, size_of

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


def test_a_record_that_the_table_cannot_hold_is_refused(key):
    database = sj.Database.from_records(SMALL * 1e-9, "l2")
    for change in (database.add, database.info.encoding.require_storable):
        with pytest.raises(ValueError, match="Record 1 is too large"):
            change([[0] * 6, [1e12] * 6])
    grown = database.add([[1e7] * 6])
    assert sj.nearest(key, SMALL[7] * 1e-9, grown, 1)[0].tolist() == [7]


def sizes(database):
    in_memory, on_disk = jax.tree.leaves(database), database.to_tensors().values()
    held = [sum(array.nbytes for array in each) for each in (in_memory, on_disk)]
    return np.array([*held, size_of(database.info) + database.info.traffic().total])


@pytest.mark.parametrize("step", [2000, 500])
def test_cost_follows_the_live_records(step, key):
    database = fresh = sj.Database.from_records(RECORDS[:2000], "l2", passes=1)
    for first in range(0, 50 * step, step):
        again = RECORDS[first % 2000 :][:step]
        database = database.update(again, removed=np.arange(first, first + step))
        assert np.all(sizes(database) <= 2 * sizes(fresh))
    assert (database.info.count, database.info.live) == (2000 + 50 * step, 2000)
    indices, _ = sj.nearest(key, QUERY, database, 5)
    assert (indices % 2000).tolist() == np.argsort(-exact(2000))[:5].tolist()
    assert indices.min() >= 50 * step


def test_many_changes_as_one_give_the_same_replies(key, database, monkeypatch):
    singly = database
    for turn in range(4):
        singly = singly.add(RECORDS[FIRST + turn][None]).remove([turn, FIRST])
    transformed, transform = [], table._segment
    monkeypatch.setattr(table, "_segment", lambda *xs: transformed.append(xs[1]) or transform(*xs))
    together = database.update(RECORDS[FIRST : FIRST + 4], [0, 1, 2, 3, 3, FIRST])
    assert sorted(transformed) == [0, 4096]
    splinters, _ = sj.splint(key, QUERY, database.info)
    replies = [sj.respond(key, each, splinters) for each in (singly, together)]
    np.testing.assert_equal(*map(jax.tree.leaves, jax.device_get(replies)))


@pytest.mark.parametrize("metric", ["dot", "l2"])
def test_indices_keep_their_meaning_once_rows_are_reclaimed(metric, key):
    bias = SMALL[:, 0] if metric == "dot" else None
    first = sj.Database.from_records(SMALL, metric, True, True, bias=bias, passes=1)
    database = first.remove(np.arange(5, 35)).add(SMALL[5:7], None if bias is None else bias[5:7])
    database = sj.Database.from_tensors(database.remove([1]).to_tensors())
    live, sources = np.r_[0, 2:5, 35:42], np.r_[0, 2:5, 35:40, 5:7]
    assert (database.info.rows, np.flatnonzero(~database.info.removed).tolist()) == (12, list(live))
    indices, records, shifts = database.live_records()
    np.testing.assert_array_equal(indices, live)
    np.testing.assert_allclose(records, SMALL[sources], atol=1e-7)
    assert shifts is None if bias is None else np.allclose(shifts, bias[sources])
    assert np.flatnonzero(database.records.any(axis=1)).tolist() == list(live)

    def plain(query):
        if metric == "dot":
            return SMALL[sources] @ query + bias[sources]
        return -((SMALL[sources] - query[None]) ** 2).sum(axis=1)

    query, expected = SMALL[9], np.full(42, -np.inf)
    expected[live] = plain(query)
    for scheme in (sj.Lattice(), sj.Statistical()):
        np.testing.assert_allclose(
            sj.inner_products(key, query, database, scheme), expected, atol=1e-3
        )
        found = sj.nearest(key, query, database, 20, scheme)[0]
        assert found.tolist() == [*np.argsort(-expected)[:11], *[-1] * 9]
        with pytest.raises(OutdatedError):
            sj.respond(key, database, sj.splint(key, query, first.info, scheme)[0])
    for ours, theirs in [
        (lambda x: sj.inner_products(key, x, database)[live], plain),
        (lambda x: sj.nearest(key, x, database, 3)[1], lambda x: jax.lax.top_k(plain(x), 3)[0]),
    ]:
        gradients = [jax.grad(lambda x, f=f: (f(x) ** 2).sum())(query) for f in (ours, theirs)]
        np.testing.assert_allclose(*gradients, rtol=1e-3, atol=1e-2)


def test_a_table_can_be_emptied_and_filled_again(key):
    empty = sj.Database.from_records(SMALL, "l2").remove(np.arange(40))
    assert (empty.info.rows, empty.info.live, len(empty.live_records()[1])) == (1, 0, 0)
    assert sj.nearest(key, SMALL[0], empty, 2)[0].tolist() == [-1, -1]
    assert sj.nearest(key, SMALL[1], empty.add(SMALL[:3]), 1)[0].tolist() == [41]


def test_whole_numbers_are_read_back_exactly(rng):
    records = rng.integers(-999, 999, (40, 6)) * rng.integers(2, size=(40, 6))
    for metric, passes in [("dot", 1), ("l2", 1), ("l2", 3)]:
        database = sj.Database.from_records(records, metric, passes=passes)
        np.testing.assert_array_equal(database.live_records()[1], records)


def test_bad_numbers_for_a_rebuilt_table():
    for indices in (np.arange(39), np.arange(40)[::-1], np.arange(40) + 11):
        with pytest.raises(ValueError, match="`indices` must be"):
            sj.Database.from_records(SMALL).renumbered(indices, 50)


def test_a_file_of_format_1_with_many_removals_opens_whole_and_can_be_changed(key):
    """It was saved from SMALL with two passes and gradients, less records 5 to 34."""
    database = sj.load(Path(__file__).with_name("database_1_l2.safetensors"))
    live = np.r_[:5, 35:40]
    assert (database.info.passes, database.info.count, database.info.gradients) == (2, 40, True)
    np.testing.assert_allclose(database.live_records()[1], SMALL[live], atol=1e-12)
    changed = database.remove([0])
    assert changed.info.rows == 9
    assert sj.nearest(key, SMALL[37], changed, 1)[0].tolist() == [37]


def test_a_file_of_format_2_loads(key):
    """It was saved from SMALL, less records 5 to 34, whose rows were reclaimed."""
    database = sj.load(Path(__file__).with_name("database_2.safetensors"))
    expected = np.where(np.isin(np.arange(40), np.r_[5:35]), -np.inf, SMALL @ SMALL[0])
    np.testing.assert_allclose(sj.inner_products(key, SMALL[0], database), expected, atol=1e-4)
