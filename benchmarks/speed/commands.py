"""Each command as a whole process: first with no compiled programs, then with those it kept."""

import os
import subprocess
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.faults.serving import COMMAND, running
from benchmarks.harness import Row


def environment(folder):
    """An empty program cache. Python's own bytecode is kept, as after `pip install`."""
    unset = "JAX_COMPILATION_CACHE_DIR", "PYTHONDONTWRITEBYTECODE"
    kept = {name: value for name, value in os.environ.items() if name not in unset}
    return mock.patch.dict(os.environ, kept | {"XDG_CACHE_HOME": str(folder)}, clear=True)


def run(line, folder):
    subprocess.run([*COMMAND, *line.split()], cwd=folder, check=True, capture_output=True)


def twice(work, call, folder):
    """Time `call(0)` and `call(1)`, which share a new cache, and may return when they ended."""
    times = []
    with environment(tempfile.mkdtemp(dir=folder)):
        for turn in range(2):
            start = time.perf_counter()
            times.append((call(turn) or time.perf_counter()) - start)
    return Row(work, times[1], times[0])


def write_files(folder):
    records = np.random.default_rng(0).normal(size=(9000, 384)).astype(np.float32)
    np.save(folder / "records.npy", records)
    np.save(folder / "query.npy", records[0])
    np.save(folder / "matrix.npy", records[:384])
    np.savetxt(folder / "table.csv", records[:, :10], delimiter=",")
    (folder / "items.txt").write_text("".join(f"item {number}\n" for number in range(9000)))
    (folder / "asked.txt").write_text("7\n")


def rows(options):
    with tempfile.TemporaryDirectory() as name:
        write_files(folder := Path(name))

        def command(work, line):
            return twice(work, lambda turn: run(line.format(turn), folder), folder)

        with environment(folder):
            run("query --help", folder)  # reads the libraries from disk
        yield command("`splinterjax --help`", "--help")
        yield command("`token create`", "token create user{} --state state")
        if not options.quick:
            yield command("`demo`", "demo")
            yield command(
                "`train`, 9,000 rows of 10, 16 decoys",
                "train table.csv --decoys 16 -o {} --no-report",
            )
            yield command(
                "`train`, with the classifier's report", "train table.csv --decoys 16 -o r{}"
            )
            yield command("`publish`, 9,000 rows of 10", "publish table.csv --no-header -o out.csv")
            yield command("`score`, with a label", "score table.csv out.csv --label 0")
            yield command("`sample`, 100,000 rows of 10", "sample 0 -n 100000 -o rows{}.csv")

        items = folder / "items.txt"
        holds = folder / "records.npy", "--items", items, "--set", items, "--inverter"

        def until_ready(turn):
            with running(folder, holds[0], "--budget", 100):
                return time.perf_counter()

        yield twice("`serve` until ready, 9,000 × 384", until_ready, folder)
        tasks = {"nearest": ("query.npy", "one query")}
        if not options.quick:
            tasks["retrieve"] = "asked.txt", "one of 9,000 items"
            tasks["contains"] = "asked.txt", "one item, 9,000 members"
            tasks["inverse"] = "matrix.npy", "n = 384"
        with environment(folder), running(folder, *holds, "--budget", 100) as server:
            os.environ["SPLINTERJAX_TOKEN"] = server.state.create_token("benchmark")
            for task, (file, size) in tasks.items():
                yield command(f"`query {task}`, {size}", f"query {task} {server.url} {file}")
