"""Every function of `splinterjax` at shapes that nobody tuned, beside NumPy or scikit-learn.

A cell is our time, the peer's time over ours, and our first call. A starred function has no peer,
and stands beside its floor: the same work in the clear, or the least that it must do.
"""

import argparse
import json
from pathlib import Path

import numpy as np

from benchmarks.harness import duration, environment, in_own_process, print_cells
from benchmarks.speed.shapes.cases import SHAPES, measure

MODES = ["eager-float32", "jit-float32", "eager-float64", "jit-float64"]


def print_table(mode, table):
    def cell(row):
        ratio = f", {float(f'{row.ratio:.2g}'):g}×" if row.ratio else ""
        return f"{duration(row.ours)}{ratio} ({row.first_call:.1f} s)"

    print()
    print_cells([f"{mode}: p, k, rows", *(", ".join(map(str, shape)) for shape in SHAPES)])
    print_cells(["---"] * (1 + len(SHAPES)))
    for name, rows in table.items():
        print_cells([name, *map(cell, rows)])


def plot(tables, path):
    """Our time in every mode, coloured by the ratio to the peer."""
    from matplotlib.colors import LogNorm
    from matplotlib.figure import Figure

    names = list(dict.fromkeys(name for table in tables.values() for name in table))
    figure = Figure(figsize=(2.5 + 3 * len(tables), 1 + 0.24 * len(names)), layout="constrained")
    panels = figure.subplots(1, len(tables), sharey=True, squeeze=False)[0]
    for axes, (mode, table) in zip(panels, tables.items(), strict=True):
        ratios = np.full((len(names), len(SHAPES)), np.nan)
        for name, rows in table.items():
            for column, row in enumerate(rows):
                line = names.index(name)
                axes.text(column, line, duration(row.ours), ha="center", va="center", fontsize=7)
                ratios[line, column] = np.nan if "*" in name else row.ratio or np.nan
        image = axes.imshow(ratios, cmap="RdBu", norm=LogNorm(1 / 30, 30), aspect="auto", alpha=0.6)
        axes.set_xticks(range(len(SHAPES)), [f"p = {shape[0]}" for shape in SHAPES], fontsize=8)
        axes.set_yticks(range(len(names)), names, fontsize=8)
        axes.set_title(mode, fontsize=10)
    figure.colorbar(image, ax=panels, format="{x:g}×", label="The peer's time over ours", aspect=40)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed.shapes", description=__doc__)
    parser.add_argument("names", nargs="*", help="the functions to time; default all")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--plot", type=Path, help="also draw every mode in this image")
    options = parser.parse_args()
    print(json.dumps(environment()))
    tables = {}
    for mode in options.modes:
        tables[mode] = in_own_process(measure, mode, options.names)
        print_table(mode, tables[mode])
    if options.plot:
        plot(tables, options.plot)


if __name__ == "__main__":
    main()
