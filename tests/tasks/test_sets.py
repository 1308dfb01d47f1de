import dataclasses
import itertools

import jax
import numpy as np
import pytest

import splinterjax as sj
from splinterjax.schemes.lookup import entries, oprf
from splinterjax.schemes.lookup.grid import choose_grid
from splinterjax.schemes.lookup.members import digests
from splinterjax.schemes.lookup.messages import ItemSetInfo
from splinterjax.schemes.lookup.rows import splint_rows
from splinterjax.schemes.messages import ContentError, Limits
from splinterjax.servers.entries import Entries
from splinterjax.tasks.lookup import ask_prf
from tests.watching import Watched, damaging

SERVER_KEY = sj.secret_key(b"s" * 32)
MEMBERS = range(0, 20_000, 2)


@pytest.fixture(scope="module")
def evens():
    return sj.ItemSet.from_items(SERVER_KEY, MEMBERS)


@pytest.fixture(scope="module")
def ten():
    return sj.ItemSet.from_items(SERVER_KEY, [*range(10), *np.arange(10.0)])


@pytest.fixture
def few_are_fetched_privately(monkeypatch):
    """As they would be from a set too large for a test."""
    monkeypatch.setattr(ItemSetInfo, "downloads", lambda _, items: items > 2)


@pytest.mark.usefixtures("few_are_fetched_privately")
@pytest.mark.parametrize("items", [[4], [5], range(3000)])
def test_buckets_come_privately_or_all_together(items, key, evens):
    server = Watched(evens)
    assert sj.contains(key, items, server).tolist() == [item in MEMBERS for item in items]
    assert len(server.splinters()) == (len(items) == 1)
    assert [request.slots for request in server.seen] == [len(items), 0]
    assert server.bytes == evens.info.traffic(len(items)).total


@pytest.mark.usefixtures("few_are_fetched_privately")
def test_polling_a_changing_set_under_one_key_does_not_show_the_item(key, evens):
    """Equal requests would tell the server which of its functions put the item in one row."""
    secret, grid, seeds, unbound, rows = 77, evens.info.grid, [], [], []
    for edit in range(40):
        scalar = oprf.derive_key(bytes(32), bytes([edit]))
        edited = dataclasses.replace(evens, scalar=np.frombuffer(scalar, np.uint8))
        sj.contains(key, [secret], server := Watched(edited))
        seeds += [np.asarray(each.seed).tobytes() for each in server.splinters()]
        outputs = ask_prf(key, edited, edited.info, digests(range(100), "candidates"))
        rows.append(entries.locate(outputs, evens.info.count)[0] % grid.rows)
        # What a client would send if its splinters were bound to the row alone.
        plain, _ = splint_rows(key, grid, [rows[-1][secret]])
        unbound.append(np.asarray(plain.seed).tobytes())

    def suspects(seeds):
        equal = np.array([[first == second for first in seeds] for second in seeds])
        return [
            n
            for n, own in enumerate(np.transpose(rows))
            if (equal == np.equal.outer(own, own)).all()
        ]

    assert suspects(unbound) == [secret]
    assert len(set(seeds)) == 40


def test_outdated_info_and_damaged_replies_are_errors(key, ten):
    outdated = Watched(sj.ItemSet.from_items(SERVER_KEY, range(1, 11)))
    outdated.info = ten.info
    with pytest.raises(ValueError, match="`info` of another table"):
        sj.contains(key, [3], outdated)
    for turn, place in itertools.product((0, 1), range(0, 50, 7)):
        with pytest.raises(ValueError, match="damaged"):
            sj.contains(key, [3], Watched(ten, damaging(turn, 0, place)))


def test_spoiled_buckets_stop_no_later_request(key, evens):
    """With one row in each request, a client that stopped at a bad one would show which it was."""
    rows = evens.entries.rows().copy()
    rows[::2, 4] = 0xC1  # which starts no value in MessagePack
    spoiled = dataclasses.replace(
        evens, entries=Entries.from_rows("members", rows, evens.info.count)
    )
    seen, outcomes = set(), set()
    for items in np.arange(24).reshape(-1, 2):
        server = Watched(spoiled)
        server.limits = Limits(body=evens.info.grid.size, batch=1)
        try:
            outcomes.add(sj.contains(key, items, server).shape)
        except ContentError:
            outcomes.add("refused")
        seen.add((len(server.seen), server.bytes))
    assert outcomes == {(2,), "refused"}
    assert len(seen) == 1


def test_many_more_queries_than_members(key, ten):
    assert np.flatnonzero(sj.contains(key, np.arange(10_000), ten)).tolist() == list(range(10))


def test_duplicates_and_empty_sides(key, ten):
    assert ten.info.grid.size <= 8 + 10 * entries.FINGERPRINT_BYTES
    assert sj.contains(key, [3, "3", 3.0, [3]], ten).tolist() == [True, False, True, False]
    assert sj.contains(key, [], ten).shape == (0,)
    assert not sj.contains(key, [0, ""], sj.ItemSet.from_items(SERVER_KEY, [])).any()


def test_false_positives_are_rarer_than_one_in_a_billion(evens):
    assert len(MEMBERS) / evens.info.count <= entries.MEAN_BUCKET
    assert entries.MEAN_BUCKET / 256**entries.FINGERPRINT_BYTES <= 1e-9


def test_traffic_at_a_million_members(rng):
    """Against 3.9 bytes a member and 70 an item, which a Golomb-coded set takes."""
    sizes = rng.multinomial(10**6, np.full(977, 1 / 977)) * entries.FINGERPRINT_BYTES
    info = ItemSetInfo(choose_grid("members", np.arange(977), sizes), 977, "")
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
        held = sj.respond(key, item_set, item_set.info.rows(None)).data
        outputs = [oprf.evaluate(scalar, each) for each in digests(range(10), "x")]
        fingerprints = entries.locate(outputs, 1)[1]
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
            sj.respond(key, ten, ten.info.elements(np.zeros(shape, dtype)))
