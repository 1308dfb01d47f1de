"""Private retrieval, and set inclusion beside openmined.psi."""

import numpy as np

import splinterjax as sj
from benchmarks.harness import Row, race, timed

PEER = "openmined.psi"


def retrieval(key, count):
    data = np.random.default_rng(0).bytes(256 * count)
    items = [data[start : start + 256] for start in range(0, len(data), 256)]
    table, preparation = timed(lambda: sj.ItemTable.from_items(items))
    for batch in (1, 64):
        indices = np.linspace(count - 1, 0, batch).astype(int)
        row = race(
            f"Retrieve {batch} of {count:,} entries of 256 bytes",
            lambda indices=indices: sj.retrieve(key, indices, table),
            note=f"{table.info.traffic(batch).total / 1e6:.2f} MB; prepared in {preparation:.1f} s",
            seconds=1.0,
        )
        assert sj.retrieve(key, indices, table) == [items[index] for index in indices]
        yield row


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
    yield from retrieval(key, 10_000 if options.quick else 1_000_000)
    yield from sets(key, 50_000 if options.quick else 1_000_000)
