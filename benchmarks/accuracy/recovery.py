"""Print how often each recovery method succeeds, and its median count of queries.

Records have 5 non-zeros, uniform on ±1…5. A cell is met with 17 successes in 20 (15 where the
reference itself misses some) and a median at most 30% above the reference.
"""

import argparse
import json
import statistics
from typing import NamedTuple

import numpy as np

from benchmarks.harness import environment
from splinterjax.audit import recovery

NOISES = (0, 0.5, 1, 2)


class Cell(NamedTuple):
    method: str
    mode: str
    dim: int
    count: int
    noise: float
    effort: int
    reference: int
    least: float = 0.85


# For each noise: the reference's median queries, the effort (a batch size, or the queries
# themselves) and, where the reference is not always right, the lower share of successes.
TABLE = {
    ("sum_and_difference", "mixture", 100, 2): [None, (7552, 64), (30208, 256), (120832, 1024)],
    ("triplets", "mixture", 100, 2): [(492, 11), (2076, 8), (7232, 32), (28544, 128)],
    ("triplets", "mixture", 100, 3): [(906, 18), (3864, 16), (13504, 64), (54528, 256)],
    ("triplets", "mixture", 100, 5): [(2346, 32), (9568, 32), (31744, 128), (135168, 512)],
    ("sum_alignment", "mixture", 100, 2): [(296, 11), (928, 8), (3680, 32), (15360, 128)],
    ("sum_alignment", "mixture", 100, 3): [(806, 18), (2032, 16), (11648, 128), (39680, 256)],
    ("sum_alignment", "mixture", 100, 5): [
        (3513, 32, 0.75), (6528, 64), (26624, 256), (1409024, 16384),
    ],
    ("sum_alignment", "mixture", 1000, 2): [(440, 11), (1496, 8), (8704, 64), (37376, 256)],
    ("sum_alignment", "mixture", 1000, 3): [(1186, 18), (2992, 16), (17792, 128), (139264, 1024)],
    ("sum_alignment", "shuffled", 100, 2): [(81, 1), (348, 2), (1696, 16), (7488, 64)],
    ("sum_alignment", "shuffled", 100, 3): [(81, 1), (480, 4), (2944, 32), (22784, 256)],
    ("sum_alignment", "shuffled", 100, 5): [(81, 1), (800, 8), (3776, 32), (90112, 1024)],
    ("joint_fit", "mixture", 100, 2): [(125, 125, 0.75), 125, 250, 500],
    ("joint_fit", "mixture", 100, 3): [250, 250, 500, 1000],
    ("joint_fit", "mixture", 100, 5): [(1000, 1000, 0.75), 1000, 2000, (4000, 4000, 0.75)],
    ("joint_fit", "mixture", 1000, 2): [250, 250, 250, 500],
    ("joint_fit", "mixture", 1000, 3): [500, 500, 500, 1000],
    ("joint_fit", "mixture", 1000, 5): [2000, 2000, 4000, 4000],
    ("vandermonde", "mixture", 100, 2): [(160, 16)],
    ("vandermonde", "mixture", 100, 3): [(250, 25)],
    ("vandermonde", "mixture", 100, 5): [(430, 43)],
    ("fourier", "mixture", 100, 2): [(35, 11)],
    ("fourier", "mixture", 100, 3): [(65, 11)],
    ("fourier", "mixture", 100, 5): [(137, 11)],
    ("fourier", "mixture", 1000, 2): [(35, 11)],
    ("fourier", "mixture", 1000, 3): [(65, 11)],
    ("fourier", "mixture", 1000, 5): [(133, 11)],
    ("least_squares", "labelled", 100, 5): [100, 128, 128, 256],
    ("least_squares", "labelled", 1000, 5): [1000, 1024, 1024, 1024],
    ("sparse_recovery", "labelled", 100, 5): [40, 40, 60, 200],
    ("sparse_recovery", "labelled", 1000, 5): [50, 50, 60, 160],
    ("packing", "labelled", 100, 5): [(8, 13)] * 4,
    ("packing", "labelled", 1000, 5): [(77, 13)] * 4,
}  # fmt: skip
LARGE_QUERIES = {"triplets", "vandermonde", "packing"}


def cells(row):
    for noise, entry in zip(NOISES, TABLE[row], strict=False):
        if entry is not None:
            reference, effort, *least = entry if isinstance(entry, tuple) else (entry, entry)
            yield Cell(*row, noise, effort, reference, *least)


def sparse_records(rng, count, dim, sparsity=5):
    records = np.zeros((count, dim))
    records[:, :sparsity] = rng.choice([-5, -4, -3, -2, -1, 1, 2, 3, 4, 5], (count, sparsity))
    return rng.permuted(records, axis=1)


def measure(cell, trials):
    """The number of exact recoveries, and the median count of queries."""
    cap = None if cell.method in LARGE_QUERIES else 1
    attempts = []
    for seed in range(trials):
        records = sparse_records(np.random.default_rng([1, seed]), cell.count, cell.dim)
        oracle = recovery.Oracle(records, cell.mode, noise=cell.noise, grid=1, cap=cap, seed=seed)
        attempts.append(recovery.attempt(oracle, getattr(recovery, cell.method), cell.effort))
    return sum(a.recovered for a in attempts), statistics.median(a.queries for a in attempts)


def main():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.accuracy.recovery", description=__doc__
    )
    parser.add_argument("methods", nargs="*", help="only these methods; default all")
    parser.add_argument("--trials", type=int, default=20)
    options = parser.parse_args()
    if unknown := set(options.methods) - {row[0] for row in TABLE}:
        parser.error(f"unknown method: {', '.join(sorted(unknown))}")

    print(json.dumps(environment()), end="\n\n")
    header = ["Method", "Replies", "Columns", "Records", *(f"σ = {noise}" for noise in NOISES)]
    for line in (header, ["---"] * len(header)):
        print("|", " | ".join(line), "|")
    missed = False
    for row in TABLE:
        if row[0] in (options.methods or row):
            texts = dict.fromkeys(NOISES, "")
            for cell in cells(row):
                wins, queries = measure(cell, options.trials)
                texts[cell.noise] = f"{queries:,.0f} ({wins})"
                if wins < cell.least * options.trials or queries > 1.3 * cell.reference:
                    texts[cell.noise] += f", missed: the reference is {cell.reference:,}"
                    missed = True
            print("|", " | ".join([*map(str, row), *texts.values()]), "|", flush=True)
    raise SystemExit(missed)


if __name__ == "__main__":
    main()
