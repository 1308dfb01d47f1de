"""Synthetic rows from MST and AIM, as the package dpmm 0.1.9 runs them, for comparison.

dpmm pins an old NumPy, so run this file by its path, in an environment with only dpmm:

    python benchmarks/accuracy/table_peers.py DATA OUTPUT [--only NAME]...

DATA holds NAME.csv for each table in its declared.json. Both methods get the declared bounds and
categories, and the training 80% of the rows. OUTPUT gets NAME-mst.csv, NAME-aim.csv, and their CPU
times in seconds.json.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import pandas as pd
from dpmm.pipelines import AIMPipeline, MSTPipeline

EPSILON, DELTA = 1.0, 1e-6
BINNING_SHARE = 0.1  # dpmm spends this apart from the method's own ε


def pipeline(method, columns):
    budget = {"epsilon": EPSILON * (1 - BINNING_SHARE), "proc_epsilon": EPSILON * BINNING_SHARE}
    if method == "mst":
        return MSTPipeline(**budget, delta=DELTA, n_jobs=1)
    # dpmm's defaults, 16 rounds for each column and 1,000 iterations, take far longer.
    caps = {"rounds": 3 * columns, "n_iters": 150}
    return AIMPipeline(**budget, delta=DELTA, n_jobs=1, gen_kwargs=caps)


def days(dates):
    return (pd.to_datetime(dates) - pd.Timestamp(0)) / pd.Timedelta(days=1)


def synthesise(method, rows, declared, seed):
    """As many rows as were given. dpmm sees a date as a number of days."""
    rows, domain, dates = rows.copy(), {}, []
    for name, entry in declared.items():
        if "categories" in entry:
            rows[name] = rows[name].map(str, na_action="ignore")  # or dpmm would bin 0 and 1
            domain[name] = {"categories": list(map(str, entry["categories"]))}
            continue
        lower, upper = entry["bounds"]
        if isinstance(lower, str):
            rows[name], (lower, upper) = days(rows[name]), days([lower, upper])
            dates.append(name)
        domain[name] = {"lower": lower, "upper": upper}
    model = pipeline(method, len(declared))
    model.fit(rows.copy(), domain, random_state=seed)
    made = model.generate(len(rows), random_state=seed)
    for name, entry in declared.items():
        if name in dates:
            made[name] = pd.to_datetime(made[name].round(), unit="D")
        elif entry.get("whole"):
            made[name] = made[name].round().astype("Int64")
    return made


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--only", action="append", metavar="NAME")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    declared = json.loads((options.data / "declared.json").read_text())
    times = options.output / "seconds.json"
    seconds = json.loads(times.read_text()) if times.exists() else {}
    for name in options.only or declared:
        table = pd.read_csv(options.data / f"{name}.csv")
        order = np.random.default_rng(0).permutation(len(table))
        training = table.iloc[order[: int(0.8 * len(table))]].reset_index(drop=True)
        for method in ("mst", "aim"):
            start = time.process_time()
            rows = synthesise(method, training, declared[name], options.seed)
            seconds[f"{name}-{method}"] = round(time.process_time() - start, 1)
            rows.to_csv(options.output / f"{name}-{method}.csv", index=False)
            times.write_text(json.dumps(seconds, indent=1))
            print(
                f"{name}, {method.upper()}: {seconds[f'{name}-{method}']} CPU seconds", flush=True
            )


if __name__ == "__main__":
    main()
