import pytest

import splinterjax as sj
from splinterjax.audit.leaks import items_read
from splinterjax.schemes.lookup.entries import name_of
from splinterjax.servers import items as server

ITEMS = [b"text number %03d" % number for number in range(300)]


@pytest.mark.parametrize(
    ("name", "fault", "read"),
    [
        ("name_of", name_of, 1),
        ("name_of", lambda index: name_of(index // 50), 50),  # neighbours share a key
        ("seal", lambda item, key: item.ljust(32), 300),  # plain rows, as in 0.2.0
    ],
)
def test_one_slot_reads_one_item_unless_the_table_leaks(key, monkeypatch, name, fault, read):
    monkeypatch.setattr(server, name, fault)
    assert items_read(key, sj.ItemTable.from_items(ITEMS, key), ITEMS) == (read, 1)
