"""Stored state folders, and above all the one of format 2 that release 0.3.0 wrote.

Its unnamed table was served from notes.csv with "l2". Then "far" was added and "down" removed, and
those were saved. The changes that wait replace "007", add "7.0" beside "7", and remove "west".
"built" came from Python with "cosine", and has one saved addition.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import splinterjax as sj
from splinterjax.service.server.state import Account

TOKEN = "sj_rKiktpPIPOl_ODsYXCVzk-Q_j5Iv-4FbQEb-K-G7moI"
NOTES = {
    1: ("7", "north", [0, 1, 0]),
    2: ("up", "naïve", [0, 0, 1]),
    5: ("far", "added before the save", [5, 0.3, 0]),
    6: ("007", "far east", [2, 0, 0.25]),
    7: ("7.0", "a second seven", [0, 3, 0]),
}
VECTORS, QUERY = np.array([note[2] for note in NOTES.values()]), np.float32([1, 2, 3])


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(Path(__file__).with_name("format_2"), tmp_path / "state")


def assert_whole(running, key, expected):
    server = sj.connect(running.url, token=TOKEN)
    scores = np.asarray(sj.inner_products(key, QUERY, server))
    assert np.flatnonzero(np.isfinite(scores)).tolist() == list(NOTES)
    np.testing.assert_allclose(scores[list(NOTES)], expected, atol=1e-3)
    items = [
        item and tuple(json.loads(item).values()) for item in sj.retrieve(key, range(8), server)
    ]
    assert items == [NOTES.get(index) and NOTES[index][:2] for index in range(8)]
    return server


def test_its_tokens_keep_what_they_have_spent(folder):
    state = sj.State(folder)
    accounts = [state.account(t, name) for t in state.tokens() for name in ("queries", "items")]
    assert accounts == [Account(*a) for a in [(1, None, 2), (2, None, 0), (0, 3, 0), (0, 4, 0)]]
    assert (state.find_token(TOKEN).name, state.tokens()[1].revoked) == ("ada", 1)


def test_it_is_resumed_whole(folder, key):
    for _ in range(2):
        with sj.serve(None, folder, resume=True, budget=99) as running:
            server = assert_whole(running, key, -np.sum((VECTORS - QUERY[None]) ** 2, axis=1))
            # The edition is the one that 0.3.0 gave, so its jobs can go on.
            assert server.catalogue.edition == "b76e35b3095998fedac4b324a109b071"
            assert sj.retrieve(key, [0, 2], server["built"]) == [b"three four", b"zero two"]
            cosines = sj.inner_products(key, [1, 0], server["built"])
            np.testing.assert_allclose(cosines, [0.6, 1, 0], atol=1e-4)


def test_its_own_records_are_known_again_and_others_are_not(folder, key):
    def file(text):
        (path := folder / "given.csv").write_text(text, encoding="utf-8")
        return sj.RecordFile(path, id_column="id", text_column="text")

    notes = (folder / "notes.csv").read_text(encoding="utf-8")
    shorter = "".join(notes.splitlines(keepends=True)[:-1])
    for other in (notes.replace("0,1,0", "0,1.001,0"), notes.replace("north", "N"), shorter):
        with pytest.raises(ValueError, match="has been changed"):
            sj.serve(file(other), folder, budget=99, metric="l2")
    built = sj.Database.from_records([[3.0, 4.0], [1.0, 0.0]], "cosine")
    built = built, sj.ItemTable.from_items(["three four", "one zero"])
    with sj.serve({"": file(notes), "built": built}, folder, budget=99) as running:
        assert assert_whole(running, key, VECTORS @ QUERY)["built"].info.count == 3
    with pytest.raises(ValueError, match="keeps no norms"):
        sj.serve(None, folder, resume=True, budget=99, metric="dot")


def test_it_is_changed_and_exported_with_no_server(folder):
    table = sj.StoredTable(folder)
    assert table.remove(ids=[7]) == 2
    table.export(path := folder / "out.parquet")
    rows = pd.read_parquet(path)
    assert rows["id"].tolist() == ["up", "far", "007"]
    np.testing.assert_allclose(rows[["x", "y", "z"]], VECTORS[1:4], atol=1e-7)
    assert b"a second seven" not in (folder / "state.sqlite").read_bytes()


def test_a_folder_of_format_3_is_changed_and_resumed(tmp_path, key):
    """It was copied while served: the unit vectors "e", "n" and "u", with two changes waiting."""
    folder = shutil.copytree(Path(__file__).with_name("format_3"), tmp_path / "state")
    assert sj.StoredTable(folder).add([[2, 0, 0]], ["far east"], ids=["f"]) == range(4, 5)
    with sj.serve(None, folder, resume=True, budget=9) as running:
        server = sj.connect(running.url, token=running.state.create_token("ada"))
        scores = sj.inner_products(key, QUERY, server)
        np.testing.assert_allclose(scores, [-np.inf, -11, -np.inf, -21, -14], atol=1e-3)
        assert sj.retrieve(key, [2, 3], server) == [None, b'{"id":"u","text":"down"}']
