"""Print the error, traffic and recall of lattice splinters, against NumPy in float64."""

import argparse
from pathlib import Path

import jax
import numpy as np
from scipy.spatial.distance import cdist

import splinterjax as sj

KEY = sj.secret_key(bytes(32))


def worst_error(found, queries, records):
    """The largest error in any product, relative to its own ‖x‖‖y‖."""
    worst, queries = 0.0, queries.astype(float)
    for start in range(0, len(records), 2**14):
        rows = records[start : start + 2**14].astype(float)
        sizes = np.outer(np.linalg.norm(queries, axis=1), np.linalg.norm(rows, axis=1))
        errors = np.asarray(found)[:, start : start + 2**14] - queries @ rows.T
        worst = max(worst, np.max(np.abs(errors) / sizes))
    return worst


def errors(count, batch, gradients):
    rng = np.random.default_rng(0)
    records = rng.standard_normal((count, 384), np.float32)
    # Norms spread over an octave include the worst placed, just above a power of two.
    records *= rng.uniform(1, 2, (count, 1)).astype(np.float32)
    queries, weights = (rng.standard_normal((batch, n), np.float32) for n in (384, count))
    database = sj.Database.from_records(records, gradients=gradients)
    line = f"{count:,} × 384, batch {batch}: {database.info.traffic(batch).total / batch / 1e6:.2f}"
    scores = sj.inner_products(KEY, queries, database)
    line += f" MB a query, worst score {worst_error(scores, queries, records):.1e}"
    if gradients:
        (found,) = jax.vjp(lambda x: sj.inner_products(KEY, x, database), queries)[1](weights)
        line += f", worst gradient {worst_error(found, weights, records.T):.1e}"
    print(line, flush=True)


def recall(name, records, queries, metric, exact):
    indices, _ = sj.nearest(KEY, queries, sj.Database.from_records(records, metric))
    tenth = np.partition(exact, -10, axis=1)[:, [-10]]
    hits = np.take_along_axis(exact, np.asarray(indices), axis=1) >= tenth
    print(f"{name}, {metric}: recall@10 {hits.mean():.4f}", flush=True)


def real_data(folder):
    corpus, queries = (np.load(folder / f"banking77_{name}.npy") for name in ("corpus", "queries"))
    recall("Banking77", corpus, queries, "dot", queries.astype(float) @ corpus.astype(float).T)
    recall("Banking77", corpus, queries, "cosine", -cdist(queries, corpus, "cosine"))
    eeg = np.loadtxt(folder / "EEG_Eye_State.arff", delimiter=",", skiprows=19)[:, :14]
    outliers = np.abs(eeg - 4300).max(axis=1) > 1000
    for name, queries in (("EEG", eeg[::15]), ("EEG's outliers", eeg[outliers])):
        recall(name, eeg, queries, "l2", -cdist(queries, eeg, "sqeuclidean"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder with the real data sets")
    options = parser.parse_args()
    errors(9000, 1, gradients=True)
    errors(9000, 64, gradients=True)
    errors(10**6, 1, gradients=True)
    if options.data:
        real_data(options.data)
