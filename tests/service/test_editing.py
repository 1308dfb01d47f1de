"""What the owner adds is checked, what is removed is erased, and what is left can be exported."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import splinterjax as sj
from splinterjax.service.server import editing
from splinterjax.service.server.records import as_id
from splinterjax.service.server.store import inputs
from splinterjax.service.server.store.journal import read_journal

VECTORS = pd.DataFrame(np.random.default_rng(1).normal(size=(4, 3)), columns=["a", "b", "c"])
NEW = np.float32([[2, 4, 6]])


def stored(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def exported(table, folder):
    table.export(folder / "out.parquet")
    return pd.read_parquet(folder / "out.parquet")


@pytest.fixture
def table(tmp_path):
    records = sj.Records(VECTORS, list("wxyz"), ids=[7, "007", "1.10", 2**60 + 1])
    with sj.serve(records, tmp_path / "state", budget=9):
        yield sj.StoredTable(tmp_path / "state")


@pytest.mark.parametrize("spelling", [7, 7.0, np.float32(7), "7.0", " 7", "+7.", b"7"])
def test_a_whole_number_is_one_id_however_it_is_written(spelling):
    assert as_id(spelling) == "7"


def test_other_ids_stay_apart_and_a_rounded_one_is_refused():
    ids = ["7", "007", "1.1", "1.10", "1e3", "1000", "-7", "a", "A", 2**60, 2**60 + 1]
    assert len(set(map(as_id, ids))) == len(ids)
    with pytest.raises(ValueError, match="lost digits"):
        as_id(float(2**60))


def test_an_id_is_replaced_and_removed_by_value(table, tmp_path):
    assert table.add(NEW, ["new"], ids=["7.0"]) == range(4, 5)
    assert exported(table, tmp_path)["text"].tolist() == ["x", "y", "z", "new"]
    assert table.remove(ids=" 7") == table.remove([1, 1, 0]) == 1
    assert exported(table, tmp_path)["id"].tolist() == ["1.10", str(2**60 + 1)]
    with pytest.raises(ValueError, match="No record has the ID '007'"):
        table.remove(ids=["1.10", "007"])


def test_a_record_is_not_replaced_by_one_that_lacks_its_text(table, tmp_path):
    with pytest.raises(ValueError, match="has items"):
        table.add(NEW, ids=[7])
    assert exported(table, tmp_path)["text"].tolist() == list("wxyz")


def test_nor_is_one_whose_text_came_from_a_file_of_items(tmp_path):
    (path := tmp_path / "table.csv").write_text("id,x\na,1\n")
    (items := tmp_path / "items.txt").write_text("its text\n")
    sj.serve(sj.RecordFile(path, items, id_column="id"), tmp_path / "state", budget=9).stop()
    table = sj.StoredTable(tmp_path / "state")
    with pytest.raises(ValueError, match="no column 'text'"):
        table.add(sj.RecordFile(path))
    assert table.add(sj.RecordFile(path, items)) == range(1, 2)


def test_a_change_past_the_room_for_items_is_undone(table, tmp_path):
    sj.State(tmp_path / "state").execute("UPDATE tables SET room = 0")
    with pytest.raises(ValueError, match="at most 2 GiB"):
        table.add(NEW, ["far longer than the text that it replaces"], ids=[7])
    assert exported(table, tmp_path)["text"].tolist() == list("wxyz")
    assert table.add(NEW, ["v"], ids=[7]) == range(4, 5)


def test_columns_are_matched_by_name_or_refused(table, tmp_path):
    table.add(pd.DataFrame(NEW, columns=["C", "B", "A"]), ["named"], ids=["n"])
    table.add(NEW, ["nameless"], ids=["p"])
    with pytest.raises(ValueError, match="columns b, c, price, and the table has a, b, c"):
        table.add(pd.DataFrame(NEW, columns=["b", "c", "price"]), ["other"], ids=["o"])
    rows = exported(table, tmp_path)[["a", "b", "c"]]
    assert rows.to_numpy().tolist() == [*VECTORS.to_numpy().tolist(), [6, 4, 2], [2, 4, 6]]


def test_a_bad_change_is_refused_whole(tmp_path):
    held = {
        "": sj.Records(VECTORS, list("wxyz")),
        "layer": sj.Database.from_records(VECTORS, bias=np.ones(4)),
        "tiny": sj.Database.from_records(1e-9 * VECTORS, "l2"),
    }
    with sj.serve(held, tmp_path, budget=9) as running:
        for change, cause in [
            (lambda: running.add(NEW), "has items"),
            (lambda: running.add(NEW, ["one"], ids=[1]), "has no IDs"),
            (lambda: running.add(NEW, ["one", "two"]), "1 records and 2 items"),
            (lambda: running.add(NEW[:, :2], ["short"]), r"shape \(records, 3\)"),
            (lambda: running.add(NEW * np.nan, ["nan"]), "Record 0 holds NaN"),
            (lambda: running.add(np.r_[1e-9 * NEW, 1e12 * NEW], collection="tiny"), "Record 1"),
            (lambda: running.remove([0, 4]), "out of range"),
            (lambda: running.remove([0], "other"), "no table named 'other'"),
            (lambda: running.add(NEW, collection="layer"), "cannot be changed"),
        ]:
            with pytest.raises(ValueError, match=cause):
                change()
        assert [read_journal(running.state, name).version for name in held] == [0] * 3


def test_what_is_removed_leaves_the_folder_with_or_without_a_server(tmp_path):
    """Public items are not encrypted, so any copy of one shows."""
    rng, texts = np.random.default_rng(0), [f"<text {n}>".ljust(200) for n in range(3000)]
    records = sj.Records(items=texts, ids=[f"<id {n}>" for n in range(3000)])
    with sj.serve(records, tmp_path, public=True) as running:
        running.add(items=["<added>"], ids=["<its id>"])
        assert b"<added>" in stored(tmp_path)
        running.remove(ids=["<its id>"])
        assert not any(part in stored(tmp_path) for part in (b"<added>", b"<its id>"))
        for part in np.array_split(rng.permutation(2900), 30):
            running.remove(part)
    sj.StoredTable(tmp_path).remove([2900])
    left = stored(tmp_path)
    for mark in ("text", "id"):
        assert [n for n in range(3000) if f"<{mark} {n}>".encode() in left] == [*range(2901, 3000)]
    assert len(left) < 3000 * 200 / 2


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_an_export_is_private_and_can_be_served_again(table, tmp_path, name):
    table.remove([0])
    path = tmp_path / name
    assert table.export(path) == 3
    assert not path.stat().st_mode & 0o77
    again = sj.RecordFile(path, id_column="id", text_column="text").read()
    assert (again.ids, again.items) == (["007", "1.10", str(2**60 + 1)], [b"x", b"y", b"z"])
    np.testing.assert_array_equal(again.vectors, VECTORS[1:])


def test_a_built_table_is_exported_with_its_indices(tmp_path):
    held = sj.Database.from_records(VECTORS).remove([1]), sj.ItemTable.from_items(list("wxyz"))
    with sj.serve(held, tmp_path / "state", budget=9) as running:
        rows = exported(running, tmp_path)
        assert (rows["index"].tolist(), rows["text"].tolist()) == ([0, 2, 3], ["w", "y", "z"])
        np.testing.assert_allclose(np.stack(rows["vector"]), VECTORS.iloc[[0, 2, 3]], atol=1e-8)
        running.remove([0, 2, 3])
        assert exported(running, tmp_path).shape == (0, 3)


def test_a_built_table_keeps_float32_as_it_was_and_the_digits_of_float64(tmp_path):
    narrow, wide = np.float32([[0.1, 0.2, 0.3]]), np.array([[0.1, 0.2, 0.3]])
    database = sj.Database.from_records(np.r_[narrow, wide])
    with sj.serve(database, tmp_path / "state", budget=9) as running:
        first, second = exported(running, tmp_path)["vector"]
    np.testing.assert_array_equal(first, narrow[0])
    np.testing.assert_allclose(second, wide[0], rtol=0, atol=2e-9)


def test_a_change_during_a_build_is_refused_and_not_lost(tmp_path, monkeypatch):
    sj.serve(sj.Records(items=["old"]), tmp_path, budget=9).stop()
    table, building, may_finish = sj.StoredTable(tmp_path), threading.Event(), threading.Event()

    def slowly(*arguments, usual=inputs._numbered):
        building.set()
        assert may_finish.wait(60)
        return usual(*arguments)

    monkeypatch.setattr(inputs, "_numbered", slowly)
    with ThreadPoolExecutor(2) as pool:
        started = pool.submit(sj.serve, sj.Records(items=["new"]), tmp_path, budget=9)
        assert building.wait(60)
        with monkeypatch.context() as patch:
            patch.setattr(editing, "_WAIT_SECONDS", 0)
            with pytest.raises(TimeoutError, match="Nothing was changed"):
                table.add(items=["impatient"])
        waiting = pool.submit(table.remove, [0])
        may_finish.set()
        with started.result() as running:
            with pytest.raises(ValueError, match="built anew"):
                waiting.result()
            assert exported(running, tmp_path)["text"].tolist() == ["new"]
