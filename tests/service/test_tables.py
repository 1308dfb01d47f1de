"""Tables that change while they are served, and that outlive their server."""

import threading

import jax
import numpy as np
import pytest

import splinterjax as sj
from benchmarks.faults import model, updates
from splinterjax.servers.disclosure import describe_exposure
from splinterjax.service.server.store.prepared import Prepared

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
        assert server.remaining() == 97
        scores, items = everything(key, server)
        np.testing.assert_allclose(scores, expected, atol=0.01)
        assert items == [b"a", None, b"c", b"d", b"new" * 99]
    port, left = int(running.url.rpartition(":")[2]), (96, 94)
    with sj.serve(held, tmp_path, budget=99, port=port):
        assert everything(key, server) == (scores, items)
        assert (server.remaining(), server.remaining("items")) == left
    with pytest.raises(ValueError, match=r"has been changed.*`rebuild`"):
        sj.serve(held[0], tmp_path, budget=99)
    with sj.serve(held, tmp_path, budget=99, port=port, rebuild=True) as running:
        with pytest.raises(ValueError, match="Connect again"):
            sj.retrieve(key, 1, server)
        assert sj.retrieve(key, 1, connect(running)) == b"b"
    assert len(list(tmp_path.glob("tables/*"))) == 1


def test_a_second_server_on_one_folder_is_refused(held, tmp_path, key):
    with sj.serve(held, tmp_path, budget=9) as running:
        with pytest.raises(ValueError, match="Another server is running"):
            sj.serve(sj.Records(items=["other"]), tmp_path, budget=9, rebuild=True)
        running.remove([1])
        assert sj.retrieve(key, [0, 1], connect(running)) == [b"a", None]
    sj.serve(held, tmp_path, budget=9).stop()


def test_waiting_changes_are_applied_as_one(held, tmp_path, key, monkeypatch):
    calls, update = [], sj.Database.update
    with sj.serve(held, tmp_path, budget=9) as running:
        monkeypatch.setattr(sj.Database, "update", lambda *given: calls.append(1) or update(*given))
        for number in range(3):
            running.add(NEW * (number + 1), [f"new {number}"])
        for index in (0, 4, 6):
            running.remove([index])
        scores, items = everything(key, connect(running))
    assert (len(calls), items) == (1, [None, b"b", b"c", b"d", None, b"new 1", None])
    expected = [-np.inf, *RECORDS[1:] @ QUERY, -np.inf, 56, -np.inf]
    np.testing.assert_allclose(scores, expected, atol=0.01)


def test_a_table_can_be_emptied_and_filled_again(held, tmp_path, key):
    with sj.serve(held, tmp_path, budget=99) as running:
        running.remove(range(4))
        assert everything(key, connect(running)) == ([-np.inf] * 4, [None] * 4)
    with sj.serve(None, tmp_path, resume=True, budget=99) as running:
        running.add(NEW, ["new"])
        assert everything(key, connect(running)) == ([-np.inf] * 4 + [28], [None] * 4 + [b"new"])


def test_other_options_keep_the_changes_the_indices_and_the_items_key(tmp_path, key):
    records = sj.Records(RECORDS, list("abcd"))
    with sj.serve(records, tmp_path, budget=99, metric="cosine") as running:
        running.add(NEW, ["new"])
        running.remove([1])
        identity = connect(running).info.identity
    live = np.where([[0], [1], [0], [0], [0]], np.nan, np.r_[RECORDS, NEW])
    dots, distances = live @ QUERY, -np.sum((live - QUERY[None]) ** 2, axis=1)
    for given, options, expected in [
        (records, {"budget": 99}, dots),
        (None, {"budget": 99, "resume": True, "metric": "l2"}, distances),
        (None, {"budget": 99, "resume": True, "gradients": True}, distances),
        (None, {"public": True, "resume": True}, distances),
        (records, {"budget": 99}, dots),
    ]:
        with sj.serve(given, tmp_path, **options) as running:
            scores, items = everything(key, server := connect(running))
            np.testing.assert_allclose(scores, np.nan_to_num(expected, nan=-np.inf), atol=0.01)
            assert items == [b"a", None, b"c", b"d", b"new"]
            assert [info.public for info in server.info] == ["public" in options] * 2
            identity = None if "public" in options else identity
            assert identity in (None, server.info.identity)
    with pytest.raises(ValueError, match="passes"):
        sj.serve(None, tmp_path, budget=99, resume=True, passes=9)
    assert len(list(tmp_path.glob("tables/*"))) == 1


def test_items_that_differ_only_in_what_was_added_are_another_table(held, tmp_path, key):
    for item in (b"x", b"y"):
        with sj.serve(held[1].add([item]), tmp_path, budget=9) as running:
            assert sj.retrieve(key, 4, connect(running)) == item


def test_a_rebuilt_table_opens_to_no_key_that_was_bought_before(held, tmp_path):
    identities = set()
    for _ in range(2):
        with sj.serve(held[1], tmp_path, budget=9, rebuild=True) as running:
            running.add(items=["at the same index each time"])
            identities.add(connect(running).info.identity)
    assert len(identities) == 2


def test_a_damaged_file_is_prepared_again_with_its_changes(tmp_path, key, caplog):
    table = sj.ItemTable.from_items(["a"])
    with sj.serve(table, tmp_path, budget=9) as running:
        running.add(items=["b"])
    (path,) = tmp_path.glob("tables/*")
    path.write_bytes(path.read_bytes()[:-1])
    with sj.serve(table, tmp_path, budget=9) as running:
        assert sj.retrieve(key, [0, 1], connect(running)) == [b"a", b"b"]
    assert path.name in caplog.text


def test_a_save_that_runs_out_of_memory_is_tried_again(tmp_path, monkeypatch):
    failures, saved = [MemoryError()], threading.Event()

    def save(prepared, path, usual=Prepared.save):
        if failures:
            raise failures.pop()
        usual(prepared, path)
        saved.set()

    monkeypatch.setattr("splinterjax.service.server.running._SAVE_SECONDS", 0.01)
    with sj.serve(sj.Records(items=["a", "b"]), tmp_path, budget=9) as running:
        monkeypatch.setattr(Prepared, "save", save)
        running.remove([0])
        assert saved.wait(60)


def test_the_owner_is_told_what_the_budget_gives_away(held, tmp_path, caplog):
    sj.serve(held, tmp_path, budget=2).stop()
    assert describe_exposure(held[0], 2) in caplog.text


def test_the_table_follows_a_dictionary_through_restarts_kills_and_a_second_writer(tmp_path):
    assert model.run(tmp_path, steps=len(model.STEPS)).keys() >= model.STEPS.keys()


def test_searches_are_right_and_charged_once_through_updates_and_a_kill(tmp_path):
    assert updates.run(tmp_path, clients=4, updates=20, records=50, pause=0.02)["searches"] >= 4
