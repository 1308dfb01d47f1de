import contextlib
import dataclasses
import itertools

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import splinterjax as sj
from splinterjax.schemes.lookup import oprf
from splinterjax.schemes.lookup.entries import name_of, padded_length, unpack_row, unseal
from splinterjax.schemes.lookup.messages import LookupInfo, to_array
from splinterjax.schemes.messages import ContentError, Limits
from splinterjax.servers import items as item_tables
from splinterjax.servers.entries import Entries
from splinterjax.tasks.lookup import ask_prf, fetch_rows
from tests.watching import Watched, damaging

_RNG = np.random.default_rng(0)
ITEMS = [b"", b"\xff" * 700, b"\x00" * 701, b"\x00\x80" * 350, "naïve ✓".encode(), b"\x80"]
ITEMS += [_RNG.bytes(length) for length in _RNG.integers(0, 300, 1995)]
SERVER_KEY = sj.secret_key(b"s" * 32)


@pytest.fixture(scope="module")
def table():
    return sj.ItemTable.from_items([*ITEMS[:4], "naïve ✓", *ITEMS[5:]], SERVER_KEY)


def test_a_large_batch_downloads_the_table_and_one_item_does_not(key, table):
    for indices in (range(len(ITEMS)), [7]):
        server = Watched(table)
        assert sj.retrieve(key, indices, server) == [ITEMS[index] for index in indices]
        assert len(server.splinters()) == (len(indices) == 1)
        assert server.bytes == table.info.traffic(len(indices)).total
        assert sum(request.slots for request in server.seen) == len(indices)


def test_rows_are_fetched_in_slices_that_fit_the_limits(key, table):
    server = Watched(table)
    server.limits = Limits(body=table.info.grid.size, batch=1)
    assert sj.retrieve(key, range(9), server) == ITEMS[:9]
    assert len(server.splinters()) == 9


def test_a_batch_of_rows_fetched_privately(key, table, monkeypatch):
    monkeypatch.setattr(LookupInfo, "downloads", lambda *_: False)
    for count in (29, 30):
        assert sj.retrieve(key, [*range(count), 2], table) == [*ITEMS[:count], ITEMS[2]]


def every_entry(key, table):
    """What any client can have for nothing."""
    rows = sj.respond(key, table, table.info.rows(None)).data
    return [entry for row in rows for entry in unpack_row(row.tobytes()).values()]


def opened(entries, keys):
    found = set()
    for entry, key in itertools.product(entries, keys):
        with contextlib.suppress(ValueError):
            found.add(unseal(entry, key))
    return found


def test_one_slot_opens_one_item_where_a_plain_table_gives_all_for_none(key):
    texts = [f"text number {number}".encode() for number in range(300)]
    plain, sealed = (sj.ItemTable.from_items(texts, public=public) for public in (True, False))
    assert opened(every_entry(key, plain), [None]) == set(texts)
    entries = every_entry(key, sealed)
    assert b"text" not in b"".join(entries)
    assert opened(entries, ask_prf(key, sealed, sealed.info, [name_of(7)])) == {texts[7]}

    # One element that mixes two indices opens neither.
    one, sodium = (1).to_bytes(32, "little"), oprf._sodium()
    mixed = sodium.crypto_core_ristretto255_add(*(oprf.blind(one, name_of(i)) for i in (7, 8)))
    answer = sj.respond(key, sealed, sealed.info.elements(to_array([mixed]))).data.tobytes()
    assert not opened(entries, [oprf.finalize(one, name_of(i), answer) for i in (7, 8)])


def test_slots_paid_for_one_table_open_no_rebuilt_one_even_under_the_same_key(key):
    old, new = (sj.ItemTable.from_items(["a", last], SERVER_KEY) for last in "bc")
    paid = ask_prf(key, old, old.info, [name_of(0), name_of(1)])
    assert opened(every_entry(key, old), paid) == {b"a", b"b"}
    assert not opened(every_entry(key, new), paid)
    outdated = Watched(new)
    outdated.info = old.info
    with pytest.raises(ValueError, match="`info` of another table"):
        sj.retrieve(key, 0, outdated)


@pytest.mark.parametrize("is_salted", [True, False])
def test_old_slots_open_nothing_added_to_a_table_rebuilt_alike(is_salted, key, monkeypatch):
    if not is_salted:
        monkeypatch.setattr(item_tables.secrets, "token_bytes", bytes)
    old, new = (sj.ItemTable.from_items(["a"], SERVER_KEY).add([last]) for last in ("b", "new"))
    paid = ask_prf(key, old, old.info, [name_of(1)])
    assert opened(every_entry(key, old), paid) == {b"b"}
    assert opened(every_entry(key, new), paid) == (set() if is_salted else {b"new"})
    assert old.origin == new.origin != sj.ItemTable.from_items(["a"]).origin


def test_old_slots_open_a_copy_but_not_a_rekeyed_one(key):
    first = sj.ItemTable.from_items(["a", None])
    paid = ask_prf(key, first, first.info, [name_of(0), name_of(2)])
    assert opened(every_entry(key, first.add(["c"])), paid) == {b"a", b"c"}
    assert not opened(every_entry(key, second := first.rekeyed().add(["c"])), paid)
    assert sj.retrieve(key, range(3), second) == [b"a", None, b"c"]


def spoiling(table, below, how):
    """A dishonest server whose receipts are right, but which spoils the items under an index."""
    entries, count = table.entries.read(), table.info.count
    if how == "count":
        return dataclasses.replace(table, entries=dataclasses.replace(table.entries, count=below))
    rows = table.entries.rows().copy()
    if how == "row":
        rows[:below, 4] = 0xC1  # which starts no value in MessagePack
        spoiled = Entries.from_rows("items", rows, count)
    else:
        spoiled = Entries.lay_out("items", entries | dict.fromkeys(range(below), bytes(32)), count)
    return dataclasses.replace(table, entries=spoiled)


def checking_before_paying(key, index, server):
    """A client that looks at its row before it sends the PRF's request."""
    info, names = server.info, [name_of(index)]
    if index >= info.count:
        raise ContentError
    (row,) = fetch_rows(key, server, info, [index], names).values()
    if not any(unpack_row(row)[index // info.grid.rows]):
        raise ContentError
    ask_prf(key, server, info, names)


@pytest.mark.parametrize("how", ["row", "entry", "count"])
def test_a_server_that_spoils_replies_learns_nothing_from_what_follows(how):
    table, secret = sj.ItemTable.from_items([bytes(300)] * 64), 5
    dishonest = [spoiling(table, below, how) for below in range(1, 8)]

    def traffic(client, index):
        servers = list(map(Watched, dishonest))
        for server in servers:
            with contextlib.suppress(ContentError):
                client(sj.secret_key(), index, server)
        return [(len(server.seen), server.bytes) for server in servers]

    def suspects_left(client):
        seen = traffic(client, secret)
        return [index for index in range(8) if traffic(client, index) == seen]

    assert suspects_left(checking_before_paying) == [secret]
    assert suspects_left(sj.retrieve) == list(range(8))
    with pytest.raises(ContentError):
        sj.retrieve(sj.secret_key(), secret, spoiling(table, secret + (how != "count"), how))


def test_the_messages_depend_only_on_the_size_of_the_batch(key, table, monkeypatch):
    monkeypatch.setattr(LookupInfo, "downloads", lambda *_: False)
    table, rows, shapes = table.remove([9]), table.info.grid.rows, set()
    for indices in ([1, 2, 3], [7, 7, 7], [-1, -1, 9], [0, rows, 2 * rows]):
        server = Watched(table)
        expected = [None if index in (-1, 9) else ITEMS[index] for index in indices]
        assert sj.retrieve(key, indices, server) == expected
        assert sum(request.slots for request in server.seen) == 3
        shapes.add(repr(jax.tree.map(np.shape, server.seen)))
    assert len(shapes) == 1


def test_the_indices_of_nearest_go_straight_in_when_too_few_records_are_left(key):
    database = sj.Database.from_records(np.eye(2)).remove([0])
    indices = sj.nearest(key, [1.0, 1.0], database, k=2)[0]
    assert sj.retrieve(key, indices, sj.ItemTable.from_items(["a", "b"])) == [b"b", None]


def test_rows_show_lengths_only_roughly(key):
    table = sj.ItemTable.from_items(["", "no", "yes", "fifteen letters"])
    assert len(set(map(len, every_entry(key, table)))) == 1
    assert all(n < padded_length(n) <= max(16, n + 8, n * 9 / 8) for n in range(5000))
    assert len({padded_length(n) for n in range(1024, 2048)}) == 8


@given(st.integers(0, len(ITEMS) - 1), st.binary(min_size=32, max_size=32))
def test_one_index(table, index, seed):
    assert sj.retrieve(sj.secret_key(seed), index, table) == ITEMS[index]


@pytest.mark.parametrize("item", [b"", b"\xff" * 5001])
def test_a_table_of_one_item(item, key):
    for public in (False, True):
        assert sj.retrieve(key, [0], sj.ItemTable.from_items([item], public=public)) == [item]


def test_the_items_of_a_one_column_frame_are_its_values(key):
    frame = pd.DataFrame({"text": ["a", "b"]})
    for items in (frame, frame.convert_dtypes(), frame["text"]):
        assert sj.retrieve(key, [0, 1], sj.ItemTable.from_items(items)) == [b"a", b"b"]
    with pytest.raises(TypeError, match="Item 1"):
        sj.ItemTable.from_items(pd.DataFrame({"text": ["a", None]}).convert_dtypes())
    with pytest.raises(ValueError, match="masked"):
        sj.ItemTable.from_items(np.ma.array(["a", "b"], mask=[0, 1]))
    with pytest.raises(ValueError, match="masked"):
        sj.retrieve(key, np.ma.array([0, 1], mask=[0, 1]), sj.ItemTable.from_items(frame))


def test_the_result_has_the_shape_of_the_indices(key, table):
    assert sj.retrieve(key, jax.numpy.array([[1]]), table) == [[ITEMS[1]]]
    assert sj.retrieve(key, [], table) == []


def test_the_server_cannot_tell_indices_apart_even_under_one_key(key, table):
    server = Watched(table)
    for index in (0, table.info.grid.rows, len(ITEMS) - 1, 0):
        sj.retrieve(key, index, server)

    def is_uniform(words):
        counts = np.bincount(words.view(np.uint8).ravel(), minlength=256)
        return stats.chisquare(counts).pvalue > 1e-4

    first, same_row, last, repeat = (np.asarray(each.bodies) for each in server.splinters())
    assert all(map(is_uniform, (first, last, first - same_row, first - last)))
    assert not is_uniform(first - repeat)
    assert len({request.elements.tobytes() for request in server.seen[1::2]}) == 3


def test_a_damaged_reply_is_refused(key, table):
    short = Watched(table, lambda reply: dataclasses.replace(reply, masks=reply.masks[1:]))
    with pytest.raises(ValueError, match=r"`reply\."):
        sj.retrieve(key, 0, short)
    plain = sj.ItemTable.from_items(["pay 100"], public=True)
    for server, turn, leaf in [(table, 0, 0), (table, 0, 1), (table, 1, 0), (plain, 0, 0)]:
        with pytest.raises(ValueError, match="damaged"):
            sj.retrieve(key, 0, Watched(server, damaging(turn, leaf, 5)))


@pytest.mark.parametrize("index", [-2, len(ITEMS), 2**32, 2**63])
def test_an_index_out_of_range(index, key, table):
    with pytest.raises(ValueError, match="position 0 is out of range"):
        sj.retrieve(key, [index], table)


def test_bad_arguments(key, table):
    for call, message in [
        (lambda: sj.retrieve(key, [1.0], table), "must be integers"),
        (lambda: sj.retrieve(key, [True], table), "must be integers"),
        (lambda: sj.retrieve(jax.random.key(0), [1], table), "secret_key"),
        (lambda: jax.jit(lambda i: sj.retrieve(key, i, table))(0), "outside jit"),
        (lambda: sj.inner_products(key, [1.0], table), "DatabaseInfo"),
        (lambda: sj.ItemTable.from_items("text"), "in a list"),
        (lambda: sj.ItemTable.from_items([b"", 3]), "Item 1 must be bytes or text"),
    ]:
        with pytest.raises(TypeError, match=message):
            call()
    with pytest.raises(ValueError, match="at least one"):
        sj.ItemTable.from_items([])
