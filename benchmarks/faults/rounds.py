"""What a served table costs after every record has been replaced many times, beside a fresh one."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import splinterjax as sj
from benchmarks.faults.serving import running

K, REPEATS = 10, 15


def search(server, query):
    return sj.retrieve(sj.secret_key(), sj.nearest(sj.secret_key(), query, server, K)[0], server)


def costs(server, query):
    """What a running server takes, and what one search for ten texts costs."""
    remote, times = sj.connect(server.url, token=server.state.create_token("measure")), []
    for _ in range(REPEATS):
        began = time.perf_counter()
        search(remote, query)
        times.append(time.perf_counter() - began)
    database, items = remote.info
    files = [path for path in server.state.folder.rglob("*") if path.is_file()]
    return {
        "Disk, MB": sum(path.stat().st_size for path in files) / 1e6,
        "Memory, MB": server.resident() / 1e6,
        "A search, kB": (database.traffic(1).total + items.traffic(K).total) / 1e3,
        "A search, ms": 1e3 * np.median(times),
    }


def wait_until_saved(server):
    while server.state.execute("SELECT 1 FROM changes"):
        time.sleep(0.1)
    server.state.empty_log()


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.faults.rounds", description=__doc__)
    parser.add_argument("--records", type=int, default=2000)
    parser.add_argument("--dim", type=int, default=384)
    parser.add_argument("--rounds", type=int, default=50)
    options, rng = parser.parse_args(), np.random.default_rng(0)
    ids, query = range(options.records), rng.normal(size=options.dim)

    def draw():
        texts = [rng.bytes(100).hex() for _ in ids]
        return rng.standard_normal((options.records, options.dim), np.float32), texts

    with tempfile.TemporaryDirectory() as folder:
        vectors, texts = draw()
        frame = pd.DataFrame({"id": ids, "text": texts, "vector": list(vectors)})
        frame.to_parquet(path := Path(folder, "table.parquet"))
        with running(folder, path, "--id", "id", "--text", "text", "--budget", 10**9) as server:
            fresh = costs(server, query)
            server.state.revoke_token("measure")
            client = sj.connect(server.url, token=server.state.create_token("client"))
            for _ in range(options.rounds):
                vectors, texts = draw()
                sj.StoredTable(server.state).add(vectors, texts, ids)
                assert texts[(vectors @ query).argmax()].encode() in b"".join(search(client, query))
            wait_until_saved(server)
            after = costs(server, query)
    print(f"| | Fresh | After {options.rounds} rounds | Ratio |\n| --- | --- | --- | --- |")
    for name, first in fresh.items():
        print(f"| {name} | {first:,.1f} | {after[name]:,.1f} | {after[name] / first:.2f} |")


if __name__ == "__main__":
    main()
