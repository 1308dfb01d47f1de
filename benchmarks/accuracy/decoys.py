"""How often decoys are certified, how close they truly are, and how exact their splinters."""

import argparse
from pathlib import Path

import jax
import numpy as np

import splinterjax as sj
from benchmarks.accuracy.decoys_of_data import BUNDLED, TABLES, target_of
from tests.references import gaussians as reference
from tests.references import runnalls

SETS = 100_000
RANDOM = {f"random_{dim}": dim for dim in (1, 10, 64)}


def most_overdrawn(f, g, rng, draws):
    """The most by which g draws one of f's components more often than f does."""
    drawn = np.zeros_like(f.weights)
    for weight, *moments in zip(*g, strict=True):
        one = reference.Mixture64(np.ones(1), *(moment[None] for moment in moments))
        drawn += weight * reference.responsibilities(f, reference.sample(one, rng, draws)).mean(0)
    return np.max(drawn / f.weights)


def report_decoys(name, target, seeds, start):
    f, rng = reference.to_numpy(target), np.random.default_rng(0)
    runs = (sj.fit_decoy(jax.random.key(1000 + seed), target, start=start) for seed in range(seeds))
    certified, most_steps, bound, worst = 0, 0, -1, None
    for run in runs:
        certified, most_steps = certified + int(run.converged), max(most_steps, int(run.steps))
        if not run.tv_bound <= bound:
            bound, worst = run.tv_bound, reference.to_numpy(run.mixture)
    draws = 20_000 if target.dim < 100 else 2000
    distance = reference.total_variation(f, worst, rng, draws)
    cells = f"{certified} of {seeds} | {most_steps} | {bound:.3f} | {distance:.3f}"
    overdrawn = most_overdrawn(f, worst, rng, draws // 20)
    print(f"| {name} | {target.dim} | {cells} | {overdrawn:.2f} |", flush=True)


def report_smaller(name, target, components, seeds):
    f = reference.to_numpy(target)

    def distance(g):
        return reference.total_variation(f, g, np.random.default_rng(0), 100_000)

    runs = [sj.fit_decoy(jax.random.key(seed), target, components) for seed in range(seeds)]
    worst = max(distance(reference.to_numpy(run.mixture)) for run in runs)
    merged = distance(runnalls.merge_down(f, components))
    print(f"{name}, 64 → {components}: at worst {worst:.4f}, and Runnalls {merged:.4f}", flush=True)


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
    subjects = [*TABLES, *RANDOM, "smaller", "splinters"]
    parser.add_argument("subjects", nargs="*", help=f"any of {', '.join(subjects)}; default all")
    parser.add_argument("--data", type=Path, help="a folder with the real data sets")
    parser.add_argument("--covariance", choices=["full", "diag"], default="full")
    parser.add_argument("--start", choices=["warm", "cold"], default="warm")
    parser.add_argument("--seeds", type=int, default=20)
    options, key = parser.parse_args(), jax.random.key(0)
    tables = TABLES if options.data else BUNDLED
    offered = [name for name in subjects if name in tables or name not in TABLES]
    if unknown := set(options.subjects) - set(offered):
        parser.error(f"unknown, or in need of --data: {', '.join(sorted(unknown))}")
    chosen = options.subjects or offered

    print("| Target | p | Certified | Most steps | Worst bound | Its true TV | Most overdrawn |")
    print("| --- " * 7 + "|")
    for name in chosen:
        if name in tables:
            target = target_of(tables[name](options.data), covariance=options.covariance)
            report_decoys(name, target, options.seeds, options.start)
        elif name in RANDOM:
            report_decoys(
                name, sj.random_mixture(key, RANDOM[name], 8), options.seeds, options.start
            )

    if "smaller" in chosen:
        report_smaller("random_3", sj.random_mixture(key, 3, 64), 24, options.seeds)
        if options.data:
            report_smaller("Skin", target_of(tables["Skin"](options.data), 64), 16, options.seeds)
    if "splinters" in chosen:
        rng = np.random.default_rng(0)
        queries, records = rng.standard_normal((SETS, 14)), rng.standard_normal((16, 14))
        report_splinters("random target", sj.random_mixture(key, 14, 8), queries, records)
        if options.data:
            rows = tables["EEG"](options.data)
            ordinary = rows[(np.abs(rows - 4400) < 600).all(axis=1)]
            queries, records = rng.choice(ordinary, SETS), rng.choice(rows, 16)
            report_splinters("raw EEG", target_of(rows), queries, records)


if __name__ == "__main__":
    main()
