import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import splinterjax as sj

_RNG = np.random.default_rng(0)
ITEMS = [b"", b"\xff" * 700, b"\x00" * 701, b"\x00\x80" * 350, "naïve ✓".encode(), b""]
ITEMS += [_RNG.bytes(length) for length in _RNG.integers(0, 200, 1195)]


class Watched:
    def __init__(self, table, tamper=lambda reply: reply):
        self.table, self.info, self.seen, self.tamper = table, table.info, [], tamper

    def respond(self, key, splinters):
        self.seen.append(splinters)
        return self.tamper(sj.respond(key, self.table, splinters))


@pytest.fixture(scope="module")
def table():
    return sj.ItemTable.from_items([*ITEMS[:4], "naïve ✓", *ITEMS[5:]])


def test_every_index_in_one_batch(key, table):
    assert table.info.grid.rows > 1 < table.info.grid.per_row
    assert len(table.info.grid.slices(len(ITEMS))) > 1
    assert sj.retrieve(key, range(len(ITEMS)), table) == ITEMS


@given(st.integers(0, len(ITEMS) - 1), st.binary(min_size=32, max_size=32))
def test_one_index(table, index, seed):
    assert sj.retrieve(sj.secret_key(seed), index, table) == ITEMS[index]


@pytest.mark.parametrize("item", [b"", b"\xff" * 5001])
def test_a_table_of_one_item(item, key):
    assert sj.retrieve(key, [0], sj.ItemTable.from_items([item])) == [item]


def test_the_result_has_the_shape_of_the_indices(key, table):
    assert sj.retrieve(key, jax.numpy.array([[1]]), table) == [[ITEMS[1]]]
    assert sj.retrieve(key, [], table) == []


def test_the_server_cannot_tell_indices_apart_even_under_one_key(key, table):
    server = Watched(table)
    for index in (0, 1, len(ITEMS) - 1, 0):
        sj.retrieve(key, index, server)

    def is_uniform(words):
        counts = np.bincount(words.view(np.uint8).ravel(), minlength=256)
        return stats.chisquare(counts).pvalue > 1e-4

    first, same_row, last, repeat = (np.asarray(each.bodies) for each in server.seen)
    assert all(map(is_uniform, (first, last, first - same_row, first - last)))
    assert not is_uniform(first - repeat)
    assert first.nbytes + 32 == table.info.traffic().up


def test_a_damaged_reply_is_refused(key, table):
    short = Watched(table, lambda reply: jax.tree.map(lambda leaf: leaf[..., :-1], reply))
    with pytest.raises(ValueError, match=r"reply\.masks"):
        sj.retrieve(key, 0, short)
    with pytest.raises(ValueError, match="other splinters"):
        sj.retrieve(key, 0, Watched(table, lambda reply: jax.tree.map(np.zeros_like, reply)))


@pytest.mark.parametrize("index", [-1, len(ITEMS), 2**32, 2**63])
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
