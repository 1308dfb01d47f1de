import numpy as np
import pytest

import splinterjax as sj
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
        assert everything(key, table) == items
        grids.add(table.info.grid.layout)
    assert len(grids) <= 2
    assert everything(key, first) == original
    assert everything(key, sj.ItemTable.from_tensors(table.to_tensors())) == items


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
