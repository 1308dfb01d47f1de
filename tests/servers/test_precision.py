"""Passes follow the records, so that neighbours are as right as they are in the clear."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

import splinterjax as sj
from splinterjax.kernels.runtime.float64 import to_bits
from splinterjax.schemes.lattice.encoding import Encoding
from splinterjax.schemes.messages import OutdatedError
from splinterjax.servers.precision import judge

CITIES = np.array([[40.7, -74.0], [51.5, -0.1], [35.7, 139.7]])


def around_cities(rng):
    return CITIES[rng.integers(3, size=400)] + rng.uniform(-0.1, 0.1, (400, 2))


def assert_ordered(key, queries, records, metric="l2", database=None):
    """The five best are those of float64 brute force, but for a few that are marked as ties."""
    database = database or sj.Database.from_records(records, metric)
    indices, scores, ties = map(np.asarray, sj.nearest(key, queries, database, 5, return_ties=True))
    exact = (
        -cdist(queries, records, "sqeuclidean")
        if metric == "l2"
        else 1 - cdist(queries, records, "cosine")
    )
    assert np.all((indices == np.argsort(-exact)[:, :5]) | ties)
    assert ties.mean() < 0.02
    return database, scores, np.take_along_axis(exact, indices, axis=1)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_points_around_three_cities_find_themselves(dtype, key, rng):
    points = around_cities(rng).astype(dtype)
    database, scores, exact = assert_ordered(key, points, points)
    np.testing.assert_allclose(scores, exact, rtol=1e-6, atol=2e-9)
    assert database.info.passes == 3
    assert sj.splint(key, points, database.info)[0].slots == 1200


@given(
    st.integers(0, 2**32), st.integers(-12, 12), st.sampled_from([0, 1e3, -1.7e7]), st.booleans()
)
def test_units_offsets_and_the_order_of_columns_change_no_neighbour(seed, power, offset, swap):
    rng = np.random.default_rng(seed)
    points = (around_cities(rng) + offset * np.array([1, 0]))[:, :: -1 if swap else 1] * 10.0**power
    queries = points + rng.normal(size=points.shape) * 10.0 ** (power - 2)
    assert_ordered(sj.secret_key(rng.bytes(32)), queries, points)


def test_a_table_with_one_huge_column(key, rng):
    records, queries = (
        np.column_stack([rng.integers(4, size=400) * 1e4, rng.normal(size=400)]) for _ in "ab"
    )
    assert_ordered(key, queries, records)
    with pytest.raises(ValueError, match="Rescale column 0"):
        sj.Database.from_records(records * [1e6, 1], "l2")
    coarse = sj.Database.from_records(records * [1e6, 1], "l2", passes=3)
    assert sj.nearest(key, queries * [1e6, 1], coarse, 5, return_ties=True)[2].mean() > 0.7


def test_cosines_of_rows_with_a_large_offset(key, rng):
    records, queries = rng.normal(4300, 30, (2, 400, 3))
    database, *_ = assert_ordered(key, queries, records, "cosine")
    assert database.info.passes > 1
    assert sj.nearest(key, records, database, 5)[1].max() == 1


def test_equal_records_are_marked_as_ties(key, rng):
    records = around_cities(rng)
    records[:5] = records[0]
    indices, _, ties = sj.nearest(
        key, records, sj.Database.from_records(records, "l2"), 7, return_ties=True
    )
    assert sorted(indices[0, :5].tolist()) == [0, 1, 2, 3, 4]
    assert ties[0].tolist() == [True] * 5 + [False] * 2


def test_embeddings_and_noisy_tables_take_one_pass(rng):
    embeddings = rng.normal(size=(20, 383))[rng.integers(20, size=2049)] + 0.3 * rng.normal(
        size=(2049, 383)
    )
    # Repeated texts give equal rows, or rows that differ by their rounding.
    embeddings[:200] = embeddings[200:400] * (1 + 1e-7 * rng.normal(size=(200, 383)))
    assert sj.Database.from_records(np.float32(embeddings), "cosine").info.passes == 1
    assert sj.Database.from_records(around_cities(rng), "l2", noise=1e-3).info.passes == 1


def test_added_records_bring_the_passes_that_they_need(key, rng):
    points = np.vstack([CITIES, around_cities(rng)[3:]])
    first = sj.Database.from_records(CITIES, "l2")
    grown = first.add(points[3:])
    assert (first.info.passes, grown.info.passes) == (1, 3)
    assert_ordered(key, points, points, database=grown)
    with pytest.raises(OutdatedError):
        grown.info.reply_like(first.info.examples()[0])


def assert_group_is_right(key, records, group, database, metric="l2"):
    """Each of the group finds the five that brute force does, equally distant ones aside."""
    indices, _ = sj.nearest(key, records[group], database, 5)
    exact = cdist(records[group], records, "sqeuclidean" if metric == "l2" else "cosine")
    found = np.take_along_axis(exact, np.asarray(indices), axis=1)
    assert np.isclose(found, np.sort(exact)[:, :5], rtol=1e-5, atol=1e-12).mean() > 0.98


def with_group(kind, records, group, rng):
    if kind == "fill value":
        records[group, 3] = -9999
    elif kind == "far cluster":
        records[group] += 1000
    elif kind == "tight cluster":
        records[group] = records[0] + 1e-3 * records[group]
    else:
        records[group[::2]] = records[group[1::2]] + 2e-3 * rng.normal(
            size=records[group[::2]].shape
        )
    return records


GROUPS = ["fill value", "far cluster", "tight cluster", "near copies"]


@pytest.mark.parametrize("kind", GROUPS)
@pytest.mark.parametrize("is_added", [False, True])
def test_any_small_group_finds_its_neighbours(kind, is_added, key, rng):
    group = np.arange(1980, 2000)
    records = with_group(kind, rng.standard_normal((2000, 128), np.float32), group, rng)
    database = sj.Database.from_records(records[: 1980 if is_added else None], "l2")
    for first in range(database.info.count, 2000, 5):
        assert first > 1980 or database.info.passes == 1
        database = database.add(records[first : first + 5])
    assert_group_is_right(key, records, group, database)


@pytest.mark.parametrize("kind", [None, *GROUPS])
def test_one_record_in_a_hundred_is_noticed_in_a_table_too_long_to_search(kind, rng):
    records = rng.normal(size=(60_000, 200))
    if kind:
        records = with_group(kind, records, rng.permutation(60_000)[:600], rng)
    encoding = Encoding(to_bits(np.zeros(200)), to_bits(np.float64(8)), "l2", 1, 0.0)
    exponents = np.frexp(np.linalg.norm(records, axis=1))[1]
    precision = judge(encoding, lambda rows, columns: records[:, columns][rows], exponents)
    assert (precision.passes > 1, precision.is_hopeless) == (bool(kind), False)


@pytest.mark.parametrize("metric", ["dot", "cosine", "l2"])
def test_exact_copies_do_not_raise_the_price(metric, rng):
    records = rng.standard_normal((1900, 128), np.float32)
    records[:, 0] = 0
    records[:300] = records[300:330].repeat(10, axis=0)
    database = sj.Database.from_records(records, metric)
    assert database.info.passes == database.add(records[-100:]).info.passes == 1


def test_passes_and_the_centre_follow_the_records_that_are_left(key, rng):
    near, far = rng.standard_normal((2, 2000, 128), np.float32)
    both = sj.Database.from_records(near, "l2").add(far[:600] + 1000)
    assert both.info.passes > 1
    assert both.remove(np.r_[:100, 2000:2600]).info.passes == 1
    moved = both.update(far.astype(float) + 1e9, removed=np.arange(2600))
    assert moved.info.passes == 1
    indices, _ = sj.nearest(key, far[:20].astype(float) + 1e9, moved, 1)
    assert indices[:, 0].tolist() == list(range(2600, 2620))


def test_a_group_that_no_precision_can_order_is_refused(rng):
    records = rng.standard_normal((2000, 128), np.float32)
    records[:40, 3] = 1e12
    with pytest.raises(ValueError, match="Rescale column 3"):
        sj.Database.from_records(records, "l2")


@pytest.mark.parametrize("start", ["one record", "other records", "none left"])
def test_records_that_all_lie_far_from_the_centre_get_a_new_one(start, key, rng):
    # From the old centre, these differ by too little to be told from copies.
    records, others = 1.7e9 + 100 * rng.normal(size=(100, 8)), rng.normal(size=(100, 8))
    if start == "one record":
        database = sj.Database.from_records(records[:1], "l2").add(records[1:])
    elif start == "other records":
        database = sj.Database.from_records(others, "l2").update(records, np.arange(100))
    else:
        database = sj.Database.from_records(others, "l2").remove(np.arange(100)).add(records)
    indices, _ = sj.nearest(key, records[:16], database, 1)
    assert (np.asarray(indices)[:, 0] % 100).tolist() == list(range(16))


def test_records_near_the_centre_keep_their_digits_when_far_ones_are_added(rng):
    records = rng.normal(size=(100, 8))
    database = sj.Database.from_records(records[:30], "l2").add(1.7e9 + records[30:])
    np.testing.assert_allclose(database.live_records()[1][:30], records[:30], atol=1e-7)
