"""Reproduce the paper on EEG, Avila and Skin: print Markdown tables, and save the figures."""

import argparse
import functools
import json
from pathlib import Path

import numpy as np

import splinterjax as sj
from benchmarks.harness import environment
from benchmarks.paper import data, decoys, leaks

ON_DATA = [decoys.accuracy, decoys.divergence, decoys.recipes, decoys.labels]
PARTS = {part.__name__: part for part in [*ON_DATA, leaks.portrait, leaks.recovered]}


def print_table(rows):
    def cell(value):
        return f"{value:.3g}" if isinstance(value, float) else "" if value is None else str(value)

    for line in (rows[0], ["---"] * len(rows[0]), *(map(cell, row.values()) for row in rows)):
        print("|", " | ".join(line), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.paper", description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, default=Path("data"), help="missing files are downloaded into it")
    add("--mirror", default=data.UCI, help="where to download the archives from")
    add("--out", type=Path, default=Path("figures"), help="the folder for figures")
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    add("--sets", nargs="+", choices=data.SOURCES, default=list(data.SOURCES))
    add("--seed", type=int, default=0)
    add("--json", type=Path, help="also write the tables to this file")
    options = parser.parse_args()

    @functools.cache
    def cases():
        try:
            sets = {
                n: data.load(data.SOURCES[n], options.data, options.mirror) for n in options.sets
            }
        except (OSError, ValueError) as error:
            parser.error(f"cannot get the data sets into {options.data}: {error}")
        return [decoys.Case(name, *table, options.seed) for name, table in sets.items()]

    key = sj.secret_key(np.random.default_rng(options.seed).bytes(32))
    report = {"environment": environment()}
    print(json.dumps(report["environment"]))
    options.out.mkdir(parents=True, exist_ok=True)
    for name in options.parts:
        report[name], figure = PARTS[name](cases() if PARTS[name] in ON_DATA else key)
        print(f"\n## {name}\n")
        print_table(report[name])
        if figure:
            figure.savefig(options.out / f"paper-{name}.png", dpi=90)
    if options.json:
        options.json.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
