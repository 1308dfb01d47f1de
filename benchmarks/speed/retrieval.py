"""Private retrieval, and set inclusion beside openmined.psi."""

from functools import partial

import numpy as np

import splinterjax as sj
from benchmarks.harness import Row, race, timed

PEER = "openmined.psi"


def table_of(count, length):
    data = np.random.default_rng(0).bytes(length * count)
    items = [data[start : start + length] for start in range(0, len(data), length)]
    return items, *timed(lambda: sj.ItemTable.from_items(items))


def retrieval(key, count, length):
    """One item, and then batches beside one item, whose ratio is its time over the batch's."""
    items, table, preparation = table_of(count, length)
    one = {"retrieving one": partial(sj.retrieve, key, 0, table)}
    for batch in (1, 10, 64):
        indices = np.linspace(count - 1, 0, batch).astype(int)
        row = race(
            f"Retrieve {batch} of {count:,} items of {length} bytes",
            partial(sj.retrieve, key, indices, table),
            one if batch > 1 else None,
            note=f"{table.info.traffic(batch).total / 1e6:.2f} MB; prepared in {preparation:.1f} s",
            seconds=1.0,
        )
        assert sj.retrieve(key, indices, table) == [items[index] for index in indices]
        yield row


def replacements(key, count, rounds=50):
    """A table whose every item has been replaced many times, beside a fresh one."""
    items, fresh, _ = table_of(count, 490)
    table = fresh
    for start in range(0, rounds * count, count):
        table = table.add(items).remove(range(start, start + count))
    wanted = np.arange(10)
    sizes = [
        (each.info.grid.size / 1e6, each.info.traffic(10).total / 1e6) for each in (table, fresh)
    ]
    yield race(
        f"Retrieve 10 of {count:,} items, each replaced {rounds} times",
        partial(sj.retrieve, key, wanted + rounds * count, table),
        {"a fresh table": partial(sj.retrieve, key, wanted, fresh)},
        agree=np.testing.assert_equal,
        note="{:.2f} MB of rows and {:.2f} MB moved, against {:.2f} and {:.2f}".format(
            *sizes[0], *sizes[1]
        ),
        seconds=0.5,
    )


def sets(key, count):
    import private_set_intersection.python as psi

    members = [f"member {number}" for number in range(count)]
    server, client = psi.server.CreateWithNewKey(True), psi.client.CreateWithNewKey(True)
    # Told of one item, the peer makes its smallest message that keeps to 1e-9 for each.
    setup, peer_time = timed(lambda: server.CreateSetupMessage(1e-9, 1, members))
    item_set, our_time = timed(lambda: sj.ItemSet.from_items(key, members))
    yield Row(f"Set up {count:,} members", our_time, None, PEER, peer_time, "first calls")

    for batch in (1, 40, 1000):
        items = [f"member {number}" for number in range(count - 1 - batch // 2, count + batch)]
        items = items[:batch]
        sizes = []

        def peer(items=items, sizes=sizes):
            request = client.CreateRequest(items)
            response = server.ProcessRequest(request)
            sizes.append(sum(message.ByteSize() for message in (setup, request, response)))
            return client.GetIntersection(setup, response)

        row = race(
            f"Test {batch:,} of them",
            lambda items=items: sj.contains(key, items, item_set),
            {PEER: peer},
            agree=lambda ours, theirs: np.testing.assert_equal(
                np.flatnonzero(ours), sorted(theirs)
            ),
            seconds=0.5,
        )
        row.note = f"{item_set.info.traffic(batch).total / 1e6:.2f} MB against {sizes[0] / 1e6:.2f}"
        yield row


def rows(options):
    key = sj.secret_key()
    yield from retrieval(key, 10_000 if options.quick else 100_000, 490)
    if not options.quick:
        yield from retrieval(key, 1_000_000, 256)
    yield from replacements(key, 200 if options.quick else 2000)
    yield from sets(key, 50_000 if options.quick else 1_000_000)
