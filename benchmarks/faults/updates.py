"""Clients search a served table while its owner changes it, and while the server is killed.

Every answer is checked against float64 brute force on the versions that it could have seen, and
the ledger against what the clients asked.
"""

import argparse
import contextlib
import json
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np

import splinterjax as sj
from benchmarks.faults.serving import running

DIM, K = 32, 3


def text_of(index):
    return f"the text of record {index}".encode()


class History:
    """The records, and for each the update that added it and the one that removed it."""

    def __init__(self, first, updates):
        self.rng = np.random.default_rng(0)
        self.vectors = self.rng.normal(size=(first + updates, DIM))
        self.vectors /= np.linalg.norm(self.vectors, axis=1, keepdims=True)
        self.added = np.r_[np.zeros(first), np.full(updates, np.inf)]
        self.removed = np.full(first + updates, np.inf)
        self.count, self.begun, self.done = first, 0, 0

    def update(self, state):
        """Add a record, or remove one of the newest, which are those that clients search for."""
        self.begun += 1
        if self.begun % 2:
            self.added[self.count] = self.begun
            vectors, items = self.vectors[self.count][None], [text_of(self.count)]
            assert sj.StoredTable(state).add(vectors, items)[0] == self.count
            self.count += 1
        else:
            index = self.rng.choice(np.flatnonzero(self.present(self.done))[-8:])
            self.removed[index] = self.begun
            sj.StoredTable(state).remove([index])
        self.done += 1

    def present(self, added_by, removed_by=None):
        return (self.added <= added_by) & (self.removed > (removed_by or added_by))

    def explains(self, query, indices, scores, present):
        exact = self.vectors @ query
        best = np.sort(exact[present])[::-1][:K]
        is_best = np.allclose([scores, exact[indices]], best[None], atol=1e-3)
        return is_best and present[indices].all()


def search_until(stop, history, server, seed):
    """How many searches were made, and how many of them match no single version."""
    rng, searches, mixed = np.random.default_rng(seed), 0, 0
    while not stop.is_set():
        query = history.vectors[history.count - rng.integers(8)] + 0.05 * rng.normal(size=DIM)
        first = history.done
        indices, scores = map(np.asarray, sj.nearest(sj.secret_key(), query, server, k=K))
        last = history.begun
        items = sj.retrieve(sj.secret_key(), indices, server)
        moments = range(first, last + 1)
        if not any(history.explains(query, indices, scores, history.present(t)) for t in moments):
            spans = (history.present(t, u) for t in moments for u in range(t, last + 1))
            assert any(history.explains(query, indices, scores, span) for span in spans)
            mixed += 1
        for index, item in zip(indices, items, strict=True):
            assert item == text_of(index) or (not item and history.removed[index] <= history.begun)
        searches += 1
    return searches, mixed


def run(folder, clients, updates, records, pause):
    history, stop = History(records, updates + 1), threading.Event()
    np.save(vectors := Path(folder, "records.npy"), history.vectors[:records])
    (lines := Path(folder, "items.txt")).write_bytes(b"\n".join(map(text_of, range(records))))
    arguments = folder, vectors, "--items", lines, "--passes", 1, "--budget", 10**9
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(running(*arguments))
        tokens = [server.state.create_token(f"client{number}") for number in range(clients)]
        remotes = [sj.connect(server.url, token=token) for token in tokens]
        # This process compiles its own programs before the updates begin.
        warm = sj.connect(server.url, token=server.state.create_token("warm"))
        sj.retrieve(sj.secret_key(), sj.nearest(sj.secret_key(), np.ones(DIM), warm, K)[0], warm)
        with ThreadPoolExecutor(clients) as pool:
            results = [
                pool.submit(search_until, stop, history, remote, seed)
                for seed, remote in enumerate(remotes)
            ]
            try:
                for number in range(updates):
                    history.update(server.state)
                    if number == updates // 2:
                        server.process.kill()
                        server.process.wait()
                        port = urlsplit(server.url).port
                        server = stack.enter_context(running(*arguments, port=port))
                    time.sleep(pause)
            finally:
                stop.set()
        searches, mixed = zip(*(each.result() for each in results), strict=True)
        for token, count in zip(tokens, searches, strict=True):
            # A reply that the kill lost is paid for again, since the table has changed meanwhile.
            assert server.spent(token) - count in (0, 1)
            assert server.spent(token, "items") == K * count
        assert np.array_equal(~warm.info.removed, history.present(updates)[: history.count])
    return {"updates": updates, "searches": sum(searches), "of two versions": sum(mixed)}


def main():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.faults.updates", description=__doc__
    )
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--updates", type=int, default=1000)
    parser.add_argument("--records", type=int, default=2000)
    parser.add_argument("--pause", type=float, default=0.05, help="seconds between updates")
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(run(folder, **vars(parser.parse_args()))))


if __name__ == "__main__":
    main()
