"""A served table beside a plain dictionary, through random changes, restarts and kills.

A second writer runs `splinterjax records` meanwhile, and is sometimes killed. After every step, the
server's scores, neighbours, IDs and texts must be those of float64 brute force on the dictionary.
"""

import argparse
import contextlib
import json
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pandas as pd

import splinterjax as sj
from benchmarks.faults.serving import COMMAND, running

DIM, K, FIRST = 8, 3, 100
COLUMNS = [f"c{place}" for place in range(DIM)]
# How often each step is taken, once every kind has been taken once.
STEPS = {
    "add": 8,
    "replace": 8,
    "remove": 8,
    "replace all": 1,
    "refused": 1,
    "restart": 1,
    "kill": 1,
    "second writer": 2,
}


class Model:
    """What the table should hold: each live ID's vector and text, and each index's first text."""

    def __init__(self, seed):
        self.rng, self.live, self.texts, self.made = np.random.default_rng(seed), {}, {}, 0

    def new_records(self, ids=None, count=0):
        """A frame of new records, each with a text that no other ever has."""
        numbers = range(self.made, self.made + (len(ids) if ids else count))
        self.made = numbers.stop
        frame = pd.DataFrame(self.rng.normal(size=(len(numbers), DIM)), columns=COLUMNS)
        return frame.assign(id=ids or list(map(str, numbers)), text=[f"t{n}." for n in numbers])

    def some_ids(self, most=8, own=True):
        """IDs of one writer. The second's begin with "w", so that the two can work at once."""
        ids = [id_ for id_ in self.live if id_.startswith("w") != own]
        return self.rng.permutation(ids)[: self.rng.integers(1, most + 1)].tolist()

    def put(self, frame):
        rows = zip(frame[COLUMNS].to_numpy(), frame["text"], strict=True)
        self.live |= dict(zip(frame["id"], rows, strict=True))

    def check(self, server):
        """Every score, every item and one search, as a client sees them."""
        query = self.rng.normal(size=DIM)
        scores = np.asarray(sj.inner_products(sj.secret_key(), query, server))
        indices = np.flatnonzero(np.isfinite(scores))
        items = list(map(json.loads, sj.retrieve(sj.secret_key(), indices, server)))
        assert sorted((each["id"], each["text"]) for each in items) == sorted(
            (id_, text) for id_, (_, text) in self.live.items()
        )
        for index, item in zip(indices.tolist(), items, strict=True):
            assert self.texts.setdefault(index, item["text"]) == item["text"], "an index was reused"
        exact = np.full(len(scores), -np.inf)
        exact[indices] = [-np.sum((self.live[each["id"]][0] - query) ** 2) for each in items]
        np.testing.assert_allclose(scores, exact, atol=2e-3)
        found = np.asarray(sj.nearest(sj.secret_key(), query, server, k=K)[0])
        np.testing.assert_allclose(exact[found], np.sort(exact)[::-1][:K], atol=2e-3)


def exported(folder):
    sj.StoredTable(folder / "state").export(path := folder / "export.parquet")
    return pd.read_parquet(path).set_index("id")


def change(model, table, step):
    """One change by the first writer, with its columns in any order and its IDs spelled freely."""
    if step == "remove" and len(model.live) > FIRST // 2:
        ids = model.some_ids()
        assert table.remove(ids=[f" {id_}" for id_ in ids]) == len(ids)
        for id_ in ids:
            del model.live[id_]
        return
    ids = {"replace": model.some_ids(), "replace all": [i for i in model.live if i[0] != "w"]}
    frame = model.new_records(ids.get(step), model.rng.integers(1, 9))
    vectors = frame[model.rng.permutation(COLUMNS)].rename(columns=str.upper)
    if step == "refused":
        vectors.iloc[-1, 0] = np.inf
        with contextlib.suppress(ValueError):
            table.add(vectors, frame["text"], frame["id"])
    else:
        table.add(vectors, frame["text"], frame["id"].astype(float))
        model.put(frame)


@contextlib.contextmanager
def second_writer(model, folder, counts):
    """Another process adds records during the block. If it is killed, it adds all or none."""
    ids = [*model.some_ids(own=False), f"w{model.made}"]
    (frame := model.new_records(ids)).to_parquet(path := folder / "second.parquet")
    command = [*COMMAND, "records", "add", path, "--state", folder / "state"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as writer:
        if is_killed := model.rng.random() < 0.3:
            time.sleep(model.rng.uniform(0, 2))
            writer.kill()
        yield
        errors = writer.communicate()[1]
    assert is_killed or writer.returncode == 0, errors
    counts["writer killed"] += writer.returncode != 0
    if writer.returncode == 0 or ids[-1] in exported(folder).index:
        model.put(frame)


def run(folder, steps, seed=0):
    """Take the steps, and count each kind."""
    folder, model, counts = Path(folder), Model(seed), Counter()
    model.put(first := model.new_records(count=FIRST))
    first.to_parquet(file := folder / "first.parquet")
    arguments = folder, file, "--id", "id", "--text", "text", "--metric", "l2", "--budget", 10**9
    shares = np.array(list(STEPS.values())) / sum(STEPS.values())
    plan = [*STEPS, *model.rng.choice(list(STEPS), steps, p=shares)][:steps]
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(running(*arguments))
        client = sj.connect(server.url, token=server.state.create_token("ada"))
        table = sj.StoredTable(server.state)
        for step in plan:
            counts[str(step)] += 1
            if step in ("restart", "kill", "second writer"):
                with second_writer(model, folder, counts):
                    for _ in range(3):
                        change(model, table, model.rng.choice(["add", "replace", "remove"]))
                    if step != "second writer":
                        server.process.kill() if step == "kill" else server.process.terminate()
                        server.process.wait()
                        change(model, table, model.rng.choice(["add", "remove"]))
                        port = urlsplit(server.url).port
                        server = stack.enter_context(running(*arguments, port=port))
            else:
                change(model, table, step)
            model.check(client)
    rows = exported(folder)
    assert sorted(rows.index) == sorted(model.live)
    for id_, (vector, text) in model.live.items():
        assert (rows.loc[id_, COLUMNS].tolist(), rows.loc[id_, "text"]) == (vector.tolist(), text)
    return dict(counts, live=len(model.live), indices=max(model.texts) + 1)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.faults.model", description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(run(folder, **vars(parser.parse_args()))))


if __name__ == "__main__":
    main()
