"""Print the memory, error, traffic and recall of lattice splinters, against NumPy in float64."""

import argparse
from pathlib import Path

import jax
import numpy as np
import psutil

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


def share_right(indices, exact):
    """The share of the indices that are among each query's truly best."""
    last = np.sort(exact, axis=1)[:, [-indices.shape[1]]]
    return np.mean(np.take_along_axis(exact, np.asarray(indices), axis=1) >= last)


def brute_force(records, queries, metric):
    """The scores, in the type of the arguments."""
    if metric == "l2":
        return np.stack([-((records - query) ** 2).sum(axis=1) for query in queries])
    if metric == "cosine":
        records, queries = (x / np.linalg.norm(x, axis=1)[:, None] for x in (records, queries))
    return queries @ records.T


def recall(name, records, queries, metric, k=10, added=0):
    first, later = np.split(records, [len(records) - added])
    database = sj.Database.from_records(first, metric).add(later)
    indices, _, ties = sj.nearest(KEY, queries, database, k, return_ties=True)
    exact, plain = (brute_force(records.astype(t), queries.astype(t), metric) for t in ("f8", "f4"))
    plain = np.argsort(-plain, axis=1)[:, :k]
    print(
        f"{name}, {metric}, passes {database.info.passes}: recall@1 and @{k} "
        f"{share_right(indices[:, :1], exact):.4f} and {share_right(indices, exact):.4f}; float32 "
        f"{share_right(plain[:, :1], exact):.4f} and {share_right(plain, exact):.4f}; "
        f"marked as ties {ties.mean():.4f}",
        flush=True,
    )


def clustered_data():
    rng = np.random.default_rng(0)
    cities = np.array([[40.7, -74.0], [51.5, -0.1], [35.7, 139.7]])
    points = cities[rng.integers(3, size=400)] + rng.uniform(-0.1, 0.1, (400, 2))
    recall("Points around three cities", points, points, "l2")
    table = np.column_stack([rng.integers(20, size=5400) * 1e4, rng.normal(size=(5400, 5))])
    recall("A table with one huge column", table[400:], table[:400], "l2")
    records = rng.standard_normal((1600, 128), np.float32)
    records[1100:] += 1000
    recall("500 records added at an offset of 1,000", records, records[1100:], "l2", added=500)


def real_data(folder):
    corpus, queries = (np.load(folder / f"banking77_{name}.npy") for name in ("corpus", "queries"))
    eeg = np.loadtxt(folder / "EEG_Eye_State.arff", delimiter=",", skiprows=19)[:, :14]
    is_asked = np.arange(len(eeg)) % 30 == 0
    for metric in ("dot", "cosine"):
        recall("Banking77", corpus, queries, metric)
    for metric in ("cosine", "l2"):
        recall("EEG", eeg[~is_asked], eeg[is_asked], metric, k=5)
    avila = np.loadtxt(folder / "avila-tr.txt", "f4", delimiter=",", usecols=range(10))[:1600]
    avila[::50, 2] = -9999
    recall("The 2% of Avila's rows that hold -9999", avila, avila[::50], "l2")
    copied = np.vstack([corpus, corpus[:45] + np.random.default_rng(0).normal(0, 1e-4, (45, 384))])
    recall("The 1% of Banking77 that has a near copy", copied, copied[np.r_[:45, -45:0]], "cosine")


def every_batch_size():
    """Memory stays flat, since a few programs serve every size."""
    rng = np.random.default_rng(0)
    records, queries = rng.standard_normal((2, 1000, 16), np.float32)
    database, exact = sj.Database.from_records(records), queries.astype(float) @ records.T
    for count in range(1, 1001):
        indices, _ = sj.nearest(KEY, queries[:count], database)
        assert share_right(indices, exact[:count]) > 0.999
        if count in (1, 10, 100, 300, 600, 800, 1000):
            print(f"After batch size {count}: {psutil.Process().memory_info().rss / 1e6:.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder with the real data sets")
    options = parser.parse_args()
    every_batch_size()
    errors(9000, 1, gradients=True)
    errors(9000, 64, gradients=True)
    errors(10**6, 1, gradients=True)
    clustered_data()
    if options.data:
        real_data(options.data)
