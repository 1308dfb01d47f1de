from pathlib import Path

import numpy as np
import pytest

import splinterjax as sj
from splinterjax.schemes.lookup import rows
from splinterjax.schemes.lookup.messages import LookupInfo
from tests.watching import Watched


def everything(key, table):
    return sj.retrieve(key, range(table.info.count), table)


@pytest.mark.parametrize("public", [False, True])
def test_a_table_follows_a_list_through_additions_and_removals(public, key, rng):
    items = [rng.bytes(length) for length in rng.integers(0, 300, 60)]
    first = table = sj.ItemTable.from_items(items, public=public)
    original, grids = list(items), set()
    for _ in range(20):
        added = [rng.bytes(length) for length in rng.integers(0, 300, rng.integers(3))]
        removed = rng.integers(len(items), size=rng.integers(3))
        table, items = table.add(added).remove(removed), items + added
        for index in removed:
            items[index] = None
        assert everything(key, table) == table.read(range(len(items))) == items
        grids.add(repr(table.info.grid))
    assert len(grids) <= 2
    assert everything(key, first) == original
    assert everything(key, sj.ItemTable.from_tensors(table.to_tensors())) == items


@pytest.mark.parametrize("at_a_time", [200, 20])
def test_cost_follows_the_live_items_and_each_keeps_its_key(at_a_time, key, rng):
    def sizes(table):
        saved = sum(array.nbytes for array in table.to_tensors().values())
        held = sum(strip.words.nbytes for strip in table.entries.strips)
        return np.array([saved, held, table.info.traffic(10).total])

    fresh = table = sj.ItemTable.from_items([b"lasting", *[bytes(40)] * 200])
    sj.retrieve(key, 0, before := Watched(table))
    live = np.arange(1, 201)
    for _ in range(50):
        places = rng.choice(200, at_a_time, replace=False)
        gone, live[places] = live[places], table.info.count + np.arange(at_a_time)
        table = table.add([b"%40d" % index for index in live[places]]).remove(gone)
        assert (sizes(table) <= 2 * sizes(fresh)).all()
    assert sj.retrieve(key, [live.max(), gone[0]], table) == [b"%40d" % live.max(), None]
    after = Watched(table)
    assert sj.retrieve(key, 0, after) == b"lasting"
    np.testing.assert_equal(after.seen[-1].elements, before.seen[-1].elements)
    assert table.entries.read()[0] == fresh.entries.read()[0]


def test_a_table_can_be_emptied_and_filled_again(key):
    table = sj.ItemTable.from_items([bytes(999)] * 99).remove(range(99))
    assert table.info.grid.size < 9
    table = sj.ItemTable.from_tensors(table.to_tensors()).add([None, "new"]).add([])
    assert everything(key, table) == [None] * 100 + [b"new"]


def test_a_change_keeps_the_transform_of_the_strips_that_it_does_not_touch(key, monkeypatch):
    monkeypatch.setattr(LookupInfo, "downloads", lambda *_: False)
    monkeypatch.setattr(rows, "_STRIP_BLOCKS", 1)
    items = [b"%99d" % index for index in range(2000)]
    table = sj.ItemTable.from_items(items, public=True)
    assert sj.retrieve(key, 1999, table) == items[1999]
    changed = table.remove([1999])
    kept = [
        new is old for new, old in zip(changed.entries.strips, table.entries.strips, strict=True)
    ]
    assert 0 < sum(kept) < len(kept)
    assert sj.retrieve(key, [1999, 1998], changed) == [None, items[1998]]


@pytest.mark.parametrize("name", ["items_1", "public_items_1"])
def test_a_file_of_the_first_format_opens_whole(name, key, tmp_path):
    items = [b"item %d " % number * (number % 7) for number in range(150)] + [b"\xff" * 300]
    table = sj.load(Path(__file__).with_name(f"{name}.safetensors"))
    rebuilt = sj.ItemTable.from_items(
        items[:100], sj.secret_key(b"s" * 32), public="public" in name
    )
    assert table.origin == table.info.identity == rebuilt.origin
    expected = [None if index in (0, 3, 50, 120) else item for index, item in enumerate(items)]
    assert everything(key, table) == expected
    sj.save(tmp_path / "again", table.add(["new"]))
    assert everything(key, sj.load(tmp_path / "again")) == [*expected, b"new"]


def test_a_later_format_is_refused():
    tensors = sj.ItemTable.from_items(["a"]).to_tensors() | {"format": np.array(3)}
    with pytest.raises(ValueError, match="upgrade splinterjax"):
        sj.ItemTable.from_tensors(tensors)


def test_a_removed_item_is_gone_from_private_replies_and_saved_arrays(key, monkeypatch):
    monkeypatch.setattr(LookupInfo, "downloads", lambda *_: False)
    table = sj.ItemTable.from_items(["gone", "kept" * 50], public=True).remove(0).add([""])
    assert [sj.retrieve(key, index, table) for index in range(3)] == [None, b"kept" * 50, b""]
    saved = b"".join(array.tobytes() for array in table.to_tensors().values())
    assert (b"gone" in saved, b"kept" in saved) == (False, True)


def test_a_client_reads_info_again_when_the_table_outgrows_its_grid(key):
    table = sj.ItemTable.from_items(["first"])

    class Growing(Watched):
        def respond(self, key, request):
            self.info = self.server.info
            return super().respond(key, request)

    server = Growing(table.add(["long" * 99]))
    server.info = table.info
    assert sj.retrieve(key, 0, server) == b"first"
    assert sum(request.slots for request in server.seen) == 1


def test_bad_updates_are_refused():
    table = sj.ItemTable.from_items(["first"])
    with pytest.raises(ValueError, match="out of range"):
        table.remove([1])
    with pytest.raises(TypeError, match="in a list"):
        table.add("text")


def test_no_key_is_printed():
    table = sj.ItemTable.from_items(["first"])
    members = sj.ItemSet.from_items(sj.secret_key(), ["first"])
    for held in (table, members):
        shown = f"{held!r} {held} {held.info!r}"
        assert held.scalar.tobytes().hex()[:16] not in shown
        assert np.array2string(held.scalar[:4], separator=", ")[1:-1] not in shown
