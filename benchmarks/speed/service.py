"""What HTTP, the token and the durable charge add to each task, on loopback."""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np

import splinterjax as sj
from benchmarks.faults.serving import running
from benchmarks.harness import Row, race, timed
from splinterjax.schemes.matrix import MatrixSplinters
from splinterjax.service.wire import encode


def load(folder):
    if folder is None:
        rows = np.random.default_rng(0).normal(size=(9064, 384)).astype(np.float32) / 384**0.5
        return "9,000 × 384", rows[:9000], rows[9000:]
    parts = (np.load(folder / f"banking77_{part}.npy") for part in ("corpus", "queries"))
    return "Banking77", *(part.astype(np.float32) for part in parts)


def compare(work, task, remote, local):
    """Race `task(key, server)`. Each call has a new key, so that it is charged as a new request."""

    def agree(ours, theirs):
        np.testing.assert_allclose(ours, theirs, atol=1e-3 * np.abs(theirs).max())

    peers = {"in process": lambda: task(sj.secret_key(), local)}
    row = race(work, lambda: task(sj.secret_key(), remote), peers, agree=agree)
    row.note = f"{1e3 * (row.ours - row.peer_time):+.1f} ms"
    return row


def overhead_bytes(query, database):
    splinters, _ = sj.splint(sj.secret_key(), query, database.info)
    sent = len(encode(splinters)) + len(encode(sj.respond(sj.secret_key(), database, splinters)))
    return (
        f"bodies {sent:,} bytes, {sent / database.info.traffic().total - 1:.2%} over the scheme's"
    )


def behind_a_large_request(remote, query):
    """The slowest single query while the server inverts a large matrix."""
    large = np.eye(4096, dtype=np.float32) + np.float32(1e-4)
    splinters = MatrixSplinters(large, large[:4, :4])
    sj.respond(sj.secret_key(), remote, splinters)
    with ThreadPoolExecutor(1) as pool:
        inverse, times = pool.submit(timed, lambda: remote.respond(None, splinters)), []
        while not inverse.done():
            times.append(timed(lambda: sj.inner_products(sj.secret_key(), query, remote))[1])
    note = f"the slowest took {max(times):.2f} s, and the inverse {inverse.result()[1]:.1f} s"
    return Row("One query during an inverse, n = 4,096", float(np.median(times)), note=note)


def large_table(count, text_bytes):
    """Holding and changing `count` records with their texts, and restarting their server."""
    rng, name = np.random.default_rng(0), f"{count:,} × 384 with texts of {text_bytes} bytes"
    with tempfile.TemporaryDirectory() as folder:
        np.save(records := Path(folder, "records.npy"), rng.standard_normal((count, 384), "f4"))
        texts = (f"{number:0{text_bytes}}\n" for number in range(count))
        (items := Path(folder, "items.txt")).write_text("".join(texts))
        with running(folder, records, "--items", items, "--budget", 10**9) as server:
            remote = sj.connect(server.url, token=server.state.create_token("benchmark"))
            table, left = sj.StoredTable(server.state), iter(rng.permutation(count))

            def search():
                found = sj.nearest(sj.secret_key(), rng.normal(size=384), remote)[0]
                return sj.retrieve(sj.secret_key(), found, remote)

            def add():
                table.add(rng.normal(size=(100, 384)), [bytes(text_bytes)] * 100)
                return remote.info.count

            def remove(changes):
                for _ in range(changes):
                    table.remove([next(left) for _ in range(20 // changes)])
                return remote.info.count

            row = race(f"Search and fetch ten, {name}", search)
            row.note = f"the server holds {server.resident() / 1e9:.2f} GB"
            yield row
            yield race("Add 100 records and texts, until a client sees them", add)
            peers = {"as one change": lambda: remove(1)}
            yield race("20 separate removals, until a client sees them", lambda: remove(20), peers)
        yield restart(folder, name)


def restart(folder, name):
    """From the start of the command until it is ready, on a state that was saved in `folder`."""
    times = []
    for _ in range(3):
        began = time.perf_counter()
        with running(folder, "--resume", "--budget", 1) as server:
            times.append(time.perf_counter() - began)
            note = f"the server holds {server.resident() / 1e9:.2f} GB"
    return Row(f"Restart from saved state, {name}", float(np.median(times)), note=note)


def restart_without_texts(count):
    records = sj.Records(np.random.default_rng(0).standard_normal((count, 384), "f4"))
    with tempfile.TemporaryDirectory() as folder:
        sj.serve(records, Path(folder, "state"), budget=0).stop()
        return restart(folder, f"{count:,} × 384")


def rows(options):
    name, records, queries = load(options.data)
    database = sj.Database.from_records(records)
    with tempfile.TemporaryDirectory() as folder:
        np.save(records_file := Path(folder, "records.npy"), records)
        with running(folder, records_file, "--inverter", "--budget", 10**9) as server:
            token = server.state.create_token("benchmark")
            remote = sj.connect(server.url, token=token)

            def scores(key, held, count=1):
                return sj.inner_products(key, queries[:count], held)

            row = compare(f"One query over HTTP, {name}", scores, remote, database)
            row.note += f"; {overhead_bytes(queries[0], database)}"
            yield row
            yield compare("The same under jit", jax.jit(scores), remote, database)
            if options.quick:
                return
            yield compare(
                "64 queries over HTTP", lambda *given: scores(*given, 64), remote, database
            )
            matrix = np.eye(1000, dtype=np.float32) + records[:1000] @ records[:1000].T
            yield compare(
                "Inverse over HTTP, n = 1,000",
                lambda key, held: sj.inverse(key, matrix, held),
                *(remote, sj.Inverter()),
            )
            yield behind_a_large_request(remote, queries[0])
    yield from large_table(200_000, 490)
    yield from large_table(10**6, 64)
    yield restart_without_texts(10**6)
