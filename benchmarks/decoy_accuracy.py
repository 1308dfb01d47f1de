"""How often decoys are certified, how close they truly are, and how exact their splinters."""

import argparse
from pathlib import Path

import jax
import numpy as np
from sklearn import datasets

import splinterjax as sj
from benchmarks import reference
from splinterjax.cli.tables import read_table

FILES = {"EEG": "EEG_Eye_State.arff", "Avila": "avila-tr.txt", "Skin": "Skin_NonSkin.txt"}
SETS = 100_000


def report_decoys(name, make_target, seeds):
    results = []
    for seed in range(seeds):
        target = make_target(jax.random.key(seed))
        run = sj.fit_decoy(jax.random.key(1000 + seed), target)
        pair = reference.to_numpy(target), reference.to_numpy(run.mixture)
        distance = reference.total_variation(*pair, np.random.default_rng(seed), 20_000)
        results.append((run.converged, distance, run.steps))
    certified, distances, steps = np.array(results).T
    cells = f"{certified.sum():.0f} of {seeds} | {distances.max():.3f} | {np.median(steps):.0f}"
    print(f"| {name} | {target.dim} | {cells} | {steps.max():.0f} |", flush=True)


def report_splinters(name, target, queries, records):
    scheme = sj.Statistical(target, sj.fit_decoy(jax.random.key(0), target).mixture)
    database = sj.Database.from_records(records, public=True)
    fresh = jax.jit(jax.vmap(sj.inner_products, (0, 0, None, None)))
    scores = fresh(jax.random.split(sj.secret_key(bytes(32)), SETS), queries, database, scheme)
    scale = np.outer(*(np.linalg.norm(rows, axis=1) for rows in (queries, records)))
    worst = np.max(np.abs(np.asarray(scores) - queries @ records.T) / scale)
    print(f"Worst of {SETS:,} fresh sets, {name}: {worst:.1e} of ‖x‖‖y‖")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder with the three UCI files")
    parser.add_argument("--seeds", type=int, default=20)
    options = parser.parse_args()
    files = FILES if options.data else {}
    tables = {name: read_table(options.data / file, "-1").values for name, file in files.items()}
    for name in ("digits", "breast_cancer", "diabetes"):
        tables[name] = getattr(datasets, f"load_{name}")().data

    print("| Target | p | Certified | Worst true TV | Median steps | Most steps |")
    print("| --- " * 6 + "|")
    for name, rows in tables.items():
        report_decoys(name, lambda k, rows=rows: sj.fit_mixture(k, rows, 8).mixture, options.seeds)
    for dim in (1, 3, 14, 64):
        report_decoys("random", lambda k, dim=dim: sj.random_mixture(k, dim, 8), options.seeds)

    rng, key = np.random.default_rng(0), jax.random.key(0)
    queries, records = rng.standard_normal((SETS, 14)), rng.standard_normal((16, 14))
    report_splinters("random target", sj.random_mixture(key, 14, 8), queries, records)
    if "EEG" in tables:
        rows = tables["EEG"]
        ordinary = rows[(np.abs(rows - 4400) < 600).all(axis=1)]
        target = sj.fit_mixture(key, rows, 8).mixture
        report_splinters("raw EEG", target, rng.choice(ordinary, SETS), rng.choice(rows, 16))


if __name__ == "__main__":
    main()
