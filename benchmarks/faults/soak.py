"""The server's resident memory over many requests of mixed kinds and shapes, some of them bad."""

import argparse
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import jax
import numpy as np

import splinterjax as sj
from benchmarks.faults.serving import running
from splinterjax.schemes.matrix import MatrixSplinters
from splinterjax.service.wire import encode

# The generator of ristretto255.
POINT = bytes.fromhex("e2f2ae0a6abc4e71a884a961c500515f58e30b6aa582dd8db6a65945e08d2d76")


def random_request(rng, database, table, members):
    """Random bits stand for ciphertexts, so that this process compiles nothing."""
    kind, size = rng.integers(4), int(2 ** rng.uniform(0, 8))
    if kind < 2:
        rows = table.rows(table.splinters_like(size))
        like = rows if kind else database.layout("scores").splinters_like(size)
        return jax.tree.map(lambda leaf: rng.integers(2**32, size=leaf.shape, dtype="u4"), like)
    if kind == 2:
        return members.elements(np.frombuffer(POINT * size, np.uint8).reshape(size, -1))
    batch, dtype = rng.integers(1, 3, size=rng.integers(3)), rng.choice(["f4", "f8"])
    shapes = [(*batch, n, n) for n in (size, min(size, 4))]
    return MatrixSplinters(*(rng.normal(size=shape).astype(dtype) for shape in shapes))


def resident_mebibytes(process):
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(process.pid)])) // 1024


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.faults.soak", description=__doc__)
    parser.add_argument("--requests", type=int, default=5000)
    total, rng = parser.parse_args().requests, np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        np.save(records := Path(folder, "records.npy"), rng.normal(size=(2000, 64)))
        (items := Path(folder, "items.txt")).write_text("".join(f"{i}\n" for i in range(2000)))
        holds = records, "--items", items, "--set", items, "--inverter"
        with running(folder, *holds, "--budget", 10**9) as server:
            token = server.state.create_token("soak")
            infos, statuses = sj.connect(server.url, token=token).info[:3], Counter()
            print("| Requests | Resident MiB | Statuses |\n| --- | --- | --- |")
            for done in range(total + 1):
                if done % max(total // 10, 1) == 0:
                    resident = resident_mebibytes(server.process)
                    print(f"| {done} | {resident} | {dict(statuses)} |", flush=True)
                body, is_bad = encode(random_request(rng, *infos)), done % 10 == 9
                status, _ = server.post(token, body[: rng.integers(len(body))] if is_bad else body)
                assert status == (400 if is_bad else 200)
                statuses[status] += 1


if __name__ == "__main__":
    main()
