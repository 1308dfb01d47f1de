import jax
import numpy as np
import pytest

import splinterjax as sj
from splinterjax.schemes import oprf, sets
from splinterjax.schemes.entries import choose_grid
from splinterjax.schemes.members import digests

SERVER_KEY = sj.secret_key(b"s" * 32)
MEMBERS = range(0, 80_000, 2)


class Watched:
    def __init__(self, item_set):
        self.item_set, self.info, self.seen, self.bytes = item_set, item_set.info, [], 0

    def respond(self, key, splinters):
        reply = sj.respond(key, self.item_set, splinters)
        self.seen.append(splinters)
        self.bytes += sum(leaf.nbytes for leaf in jax.tree.leaves((splinters, reply)))
        return reply


@pytest.fixture(scope="module")
def evens():
    return sj.ItemSet.from_items(SERVER_KEY, MEMBERS)


@pytest.fixture(scope="module")
def ten():
    return sj.ItemSet.from_items(SERVER_KEY, [*range(10), *np.arange(10.0)])


@pytest.mark.parametrize(
    ("items", "second"),
    [([4], "LatticeSplinters"), ([5], "LatticeSplinters"), (range(3000), "AllBucketsRequest")],
)
def test_buckets_come_by_the_cheaper_way(items, second, key, evens):
    server = Watched(evens)
    assert sj.contains(key, items, server).tolist() == [item in MEMBERS for item in items]
    assert [type(each).__name__ for each in server.seen] == ["SetElements", second]
    assert server.seen[0].slots == len(items)
    assert server.bytes == evens.info.traffic(len(items)).total


def test_a_batch_of_buckets_fetched_privately(key, evens, monkeypatch):
    monkeypatch.setattr(sets.ItemSetInfo, "downloads", lambda *_: False)
    items = [*range(100), 2, 2]
    assert sj.contains(key, items, evens).tolist() == [item in MEMBERS for item in items]


def test_many_more_queries_than_members(key, ten):
    assert np.flatnonzero(sj.contains(key, np.arange(10_000), ten)).tolist() == list(range(10))


def test_duplicates_and_empty_sides(key, ten):
    assert 2 * ten.info.grid.words == 4 + 10 * sets.FINGERPRINT_BYTES
    assert sj.contains(key, [3, "3", 3.0, [3]], ten).tolist() == [True, False, True, False]
    assert sj.contains(key, [], ten).shape == (0,)
    assert not sj.contains(key, [0, ""], sj.ItemSet.from_items(SERVER_KEY, [])).any()


def test_false_positives_are_rarer_than_one_in_a_billion(evens):
    assert len(MEMBERS) / evens.info.grid.count <= sets.MEAN_BUCKET
    assert sets.MEAN_BUCKET / 256**sets.FINGERPRINT_BYTES <= 1e-9


def test_traffic_at_a_million_members(rng):
    """Against 3.9 bytes a member and 70 an item, which a Golomb-coded set takes."""
    sizes = rng.multinomial(10**6, np.full(977, 1 / 977)) * sets.FINGERPRINT_BYTES
    info = sets.ItemSetInfo(choose_grid("buckets", sizes))
    assert info.traffic(1).total <= 3.9e6 / 4
    for items in (2, 7, 8, 20, 50, 100, 1000, 10**5):
        assert info.traffic(items).total <= 2 * (3.9e6 + 70 * items)


def test_the_server_sees_unrelated_points_even_for_equal_items(key, ten):
    server = Watched(ten)
    for items in ([1, 1, 2], [1, 1, 3]):
        sj.contains(key, items, server)
    points = np.concatenate([each.elements for each in server.seen[::2]])
    assert len(np.unique(points, axis=0)) == 6
    one = (1).to_bytes(32, "little")
    assert not any(oprf.blind(one, digest) in points.tobytes() for digest in digests([1, 2], "x"))


def test_fingerprints_are_useless_without_the_servers_key(key, ten):
    def matches(scalar, item_set):
        held = sj.respond(key, item_set, sets.AllBucketsRequest()).words
        outputs = b"".join(oprf.evaluate(scalar, each) for each in digests(range(10), "x"))
        fingerprints = sets.locate(outputs, 1)[1]
        return sum(bytes(each) in np.asarray(held).tobytes() for each in fingerprints)

    assert matches(ten.scalar.tobytes(), ten) == 10
    assert matches((1).to_bytes(32, "little"), ten) == 0
    assert matches(ten.scalar.tobytes(), sj.ItemSet.from_items(key, range(10))) == 0
    # Under the same server key, a changed set has a new function.
    assert matches(ten.scalar.tobytes(), sj.ItemSet.from_items(SERVER_KEY, range(1, 11))) == 0
    assert jax.tree.leaves(ten.info) == []


def test_bad_keys_and_messages(key, ten):
    with pytest.raises(TypeError, match="secret_key"):
        sj.ItemSet.from_items(jax.random.key(0), [1])
    with pytest.raises(TypeError, match="secret_key"):
        sj.contains(jax.random.key(0), [1], ten)
    with pytest.raises(TypeError, match="cannot answer"):
        sj.respond(key, ten, b"")
    for shape, dtype, message in [
        ((2, 31), np.uint8, "splinters.elements"),
        ((32,), np.uint8, "splinters.elements"),
        ((), np.uint8, "splinters.elements"),
        ((2, 32), np.float32, "splinters.elements"),
        ((2, 32), np.uint8, "identity"),
    ]:
        with pytest.raises(ValueError, match=message):
            sj.respond(key, ten, sets.SetElements(np.zeros(shape, dtype)))
