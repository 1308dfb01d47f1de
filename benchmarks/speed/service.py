"""What HTTP, the token and the durable charge add to each task, on loopback."""

import tempfile
from pathlib import Path

import jax
import numpy as np

import splinterjax as sj
from benchmarks.harness import race
from benchmarks.serving import running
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
            row.note += f" (target +10 ms); {overhead_bytes(queries[0], database)}"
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
