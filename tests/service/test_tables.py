"""Tables that change while they are served, and that outlive their server."""

import jax
import numpy as np
import pytest

import splinterjax as sj
from benchmarks.faults import updates
from splinterjax.service.server import journal

RECORDS = np.random.default_rng(1).normal(size=(4, 3)).astype(np.float32)
QUERY, NEW = np.float32([1, 2, 3]), np.float32([[2, 4, 6]])


@pytest.fixture(scope="module")
def held():
    return sj.Database.from_records(RECORDS), sj.ItemTable.from_items(list("abcd"))


def connect(running):
    name = f"user{len(running.state.tokens())}"
    return sj.connect(running.url, token=running.state.create_token(name))


def everything(key, server):
    scores = np.asarray(sj.inner_products(key, QUERY, server))
    return scores.round(2).tolist(), sj.retrieve(key, range(len(scores)), server)


def test_clients_carry_on_through_changes_and_restarts(held, tmp_path, key):
    with sj.serve(held, tmp_path, budget=99) as running:
        server = connect(running)
        compiled = jax.jit(lambda key: sj.inner_products(key, QUERY, server))
        np.testing.assert_allclose(compiled(key), RECORDS @ QUERY, atol=1e-3)
        assert running.add(NEW, ["new" * 99]) == range(4, 5)
        running.remove([1])
        expected = np.where([0, 1, 0, 0, 0], -np.inf, np.r_[RECORDS, NEW] @ QUERY)
        np.testing.assert_allclose(compiled(key), expected[:4], atol=1e-3)
        assert server.remaining() == 98
        scores, items = everything(key, server)
        np.testing.assert_allclose(scores, expected, atol=0.01)
        assert items == [b"a", None, b"c", b"d", b"new" * 99]
    port, left = int(running.url.rpartition(":")[2]), (97, 94)
    with sj.serve(held, tmp_path, budget=99, port=port):
        assert everything(key, server) == (scores, items)
        assert (server.remaining(), server.remaining("items")) == left
    with pytest.raises(ValueError, match=r"has been changed.*--rebuild"):
        sj.serve(held[0], tmp_path, budget=99)
    with sj.serve(held, tmp_path, budget=99, port=port, rebuild=True) as running:
        with pytest.raises(ValueError, match="Connect again"):
            sj.retrieve(key, 1, server)
        assert sj.retrieve(key, 1, connect(running)) == b"b"
    assert len(list(tmp_path.glob("tables/*"))) == 1


def test_a_change_gives_a_free_retry_no_fresh_noise(tmp_path, key):
    with sj.serve(sj.Database.from_records(RECORDS, noise=1.0), tmp_path, budget=9) as running:
        server = connect(running)
        splinters, secret = sj.splint(key, QUERY, server.info)
        before = sj.unsplint(secret, sj.respond(key, server, splinters))
        running.add(NEW)
        running.remove([3])
        after = sj.unsplint(secret, sj.respond(key, server, splinters))
        np.testing.assert_allclose(after[:3], before[:3], atol=0.02)
        assert server.remaining() == 8


def test_what_is_removed_leaves_the_state_folder(tmp_path):
    def stored():
        return b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())

    table = sj.ItemTable.from_items(["first secret", "kept"], public=True)
    with sj.serve(table, tmp_path, public=True) as running:
        running.add(items=["second secret"])
        assert stored().count(b" secret") >= 2
        running.remove([0, 2])
    assert (b" secret" in stored(), b"kept" in stored()) == (False, True)


def test_two_servers_of_one_table_both_follow_it(tmp_path, key):
    table = sj.ItemTable.from_items(["a"])
    with sj.serve(table, tmp_path, budget=9) as slow:
        with sj.serve(table, tmp_path, budget=9) as quick:
            quick.add(items=["b"])
        slow.add(items=["c"])
        assert sj.retrieve(key, [0, 1, 2], connect(slow)) == [b"a", b"b", b"c"]


def test_a_bad_change_is_refused_whole(held, tmp_path):
    layer = sj.Database.from_records(RECORDS, bias=np.ones(4))
    with sj.serve({"": held, "layer": layer}, tmp_path, budget=9) as running:
        for change, cause in [
            (lambda: running.add(NEW), "has items"),
            (lambda: running.add(NEW, ["one", "two"]), "1 records and 2 items"),
            (lambda: running.add(NEW[:, :2], ["short"]), r"shape \(records, 3\)"),
            (lambda: running.add(NEW * np.nan, ["nan"]), "Record 0 holds NaN"),
            (lambda: running.remove([0, 4]), "out of range"),
            (lambda: running.remove([0], "other"), "no table named 'other'"),
            (lambda: running.add(NEW, collection="layer"), "cannot be changed"),
        ]:
            with pytest.raises(ValueError, match=cause):
                change()
        assert journal.require_table(running.state, "").version == 0


def test_a_damaged_table_is_named(tmp_path):
    table = sj.ItemTable.from_items(["a"])
    with sj.serve(table, tmp_path, budget=9) as running:
        running.add(items=["b"])
    (path,) = tmp_path.glob("tables/*")
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match=f"{path.name}.*--rebuild"):
        sj.serve(table, tmp_path, budget=9)


def test_searches_are_right_and_charged_once_through_updates_and_a_kill(tmp_path):
    assert updates.run(tmp_path, clients=4, updates=20, records=50, pause=0.02)["searches"] >= 4
