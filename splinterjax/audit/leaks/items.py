"""How many items a client can read for one slot of budget, if it forms its own messages."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jax import Array

from splinterjax.audit.leaks.report import Leak
from splinterjax.schemes.lookup.entries import name_of, unpack_row, unseal
from splinterjax.schemes.lookup.rows import read_rows, splint_rows
from splinterjax.schemes.protocol import Server, ask
from splinterjax.servers.items import ItemTable
from splinterjax.tasks.lookup import evaluate


class _Metered:
    """Passes requests on to `server`, and adds up the slots that they would cost."""

    def __init__(self, server: Server) -> None:
        self.server, self.info, self.slots = server, server.info, 0

    def respond(self, key: Array, splinters: Any) -> Any:
        self.slots += splinters.slots
        return self.server.respond(key, splinters)


def _every_row(key: Array, server: Server) -> list[bytes]:
    """The rows as they are handed over whole, and as splinters select them.

    No splinters can get more, since every reply to them is computed from these rows.
    """
    info = server.info
    splinters, secrets = splint_rows(key, info.grid, range(info.grid.rows))
    reply, whole = (ask(key, server, info.rows(each)) for each in (splinters, None))
    selected = read_rows(info.grid, secrets, reply)
    return [row.tobytes() for row in np.asarray(whole.data)] + selected


def items_read(key: Array, table: Server, items: Sequence[bytes]) -> tuple[int, int]:
    """How many of a table's distinct `items` a client reads, and the slots that it is charged.

    It takes every row, asks for one item's key, and tries that key and no key on every entry.
    """
    server, info = _Metered(table), table.info
    rows = _every_row(key, server)
    keys = [None, *([] if info.public else evaluate(key, server, info, [name_of(0)]))]
    entries = {entry for row in rows for entry in unpack_row(row).values()}
    seen = list(rows)
    for entry, item_key in itertools.product(entries, keys):
        with contextlib.suppress(ValueError):
            seen.append(unseal(entry, item_key) or b"")
    everything = b"".join(seen)
    return sum(item in everything for item in items), server.slots


def item_leaks(key: Array, rows: np.ndarray) -> Iterator[Leak]:
    """The rows' bytes as the items of a default table, and of a public one."""
    # Numbered, so that equal rows are distinct items.
    items = [b"row %d: " % index + row.tobytes() for index, row in enumerate(rows)]
    for name, public in {"Items (default)": False, "Items, public": True}.items():
        read, slots = items_read(key, ItemTable.from_items(items, key, public=public), items)
        shares = read / len(items), 1 / len(items)
        yield Leak(name, "client", "items, for one slot", "share", *shares, read > slots, public)
