"""`splinterjax publish` as a whole process, on a real table and on long and wide made-up ones."""

import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa

from benchmarks.faults.serving import COMMAND
from benchmarks.harness import Row
from benchmarks.speed.commands import environment
from splinterjax.tables.files import write_table


def made_up(rows, columns):
    """Decimals, skewed whole numbers and categories in turn, tied by four hidden factors."""
    rng = np.random.default_rng(0)
    factors, names = rng.normal(size=(rows, 4)), np.array([f"kind {n}" for n in range(12)])
    kinds = [
        lambda x: (50 + 10 * x).round(2),
        lambda x: np.exp(6 + x / 2).astype(int),
        lambda x: names[(6 + 1.5 * x).astype(int).clip(0, 11)],
    ]
    values = (factors @ rng.normal(size=4) / 2 + rng.normal(size=rows) for _ in range(columns))
    return pa.table({f"c{j}": kinds[j % 3](x) for j, x in enumerate(values)})


def publish(file, folder):
    """The command's seconds, and its peak memory in bytes."""
    start = time.perf_counter()
    line = [*COMMAND, "publish", file, "-o", folder / "rows.csv"]
    process = subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, process.returncode, usage = os.wait4(process.pid, 0)
    assert process.returncode == 0
    return time.perf_counter() - start, usage.ru_maxrss * 1024


def measured(work, file, folder, later_runs):
    with environment(tempfile.mkdtemp(dir=folder)):
        (first, peak), *later = (publish(file, folder) for _ in range(1 + later_runs))
    seconds = np.median([each for each, _ in later]) if later else first
    note = f"{peak / 1e9:.1f} GB of memory for a file of {file.stat().st_size / 1e6:.0f} MB"
    return Row(f"`publish`, {work}", seconds, first, note=note)


def rows(options):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if options.data:
            yield measured("Adult", options.data.resolve() / "adult.csv", folder, 3)
        for shape in [(100_000, 30)] + [(1_000_000, 30), (50_000, 100)] * (not options.quick):
            write_table(folder / "table.csv", made_up(*shape))
            yield measured("{:,} rows of {}".format(*shape), folder / "table.csv", folder, 0)
