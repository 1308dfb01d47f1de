"""How well `fit_table`'s rows stand in for real tables.

    python -m benchmarks.accuracy.tables DATA

DATA holds NAME.csv for each table in its declared.json. The decoy is fitted to 80% of the rows,
and prediction and detection are scored on the others. Each figure is a median over fresh keys.
"""

import argparse
import json
import time
import warnings
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import splinterjax as sj
from benchmarks.harness import print_cells

LABELS = {
    "adult": "income",
    "housing": "median_house_value",
    "diamonds": "price",
    "credit": "Status",
    "flights": "arr_delay",
    "wages": "realrinc",
    "crashes": "dead",
    "serum": "death",
}
HEADER = ["Table", "Method", "1-way", "2-way", "3-way", "Means", "Prediction", "Detection", "CPU s"]


def split(path):
    table = pd.read_csv(path)
    order = np.random.default_rng(0).permutation(len(table))
    return [table.iloc[part] for part in np.split(order, [int(0.8 * len(table))])]


def fitted_rows(training, epsilon, columns):
    """Synthetic rows, and the CPU seconds that they took."""
    start = time.process_time()
    rows = sj.fit_table(sj.secret_key(), training, epsilon, columns=columns).sample(
        jax.random.key(0)
    )
    return rows, time.process_time() - start


def report(name, method, training, held_out, runs):
    scores = [
        [
            *sj.audit.score_table(training, rows, LABELS.get(name), held_out=held_out).synthetic,
            seconds,
        ]
        for rows, seconds in runs
    ]
    *medians, seconds = np.median(np.array(scores, float), axis=0)
    print_cells([name, method, *(f"{each:.3f}" for each in medians), f"{seconds:.0f}"])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", action="append", metavar="NAME")
    parser.add_argument("--epsilon", type=float, default=1.0)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--peers", type=Path, help="the output of table_peers.py")
    options = parser.parse_args()
    warnings.simplefilter("ignore", sj.TableWarning)
    declared = json.loads((options.data / "declared.json").read_text())
    for line in (HEADER, ["---"] * len(HEADER)):
        print_cells(line)
    for name in options.only or declared:
        training, held_out = split(options.data / f"{name}.csv")
        for method, columns in (("declared", declared[name]), ("not declared", None)):
            runs = (fitted_rows(training, options.epsilon, columns) for _ in range(options.runs))
            report(name, method, training, held_out, runs)
        for peer in ("mst", "aim") if options.peers else ():
            seconds = json.loads((options.peers / "seconds.json").read_text())[f"{name}-{peer}"]
            runs = [(options.peers / f"{name}-{peer}.csv", seconds)]
            report(name, peer.upper(), training, held_out, runs)


if __name__ == "__main__":
    main()
