"""Print a Markdown table of splinterjax's speed beside its peers."""

import argparse
import json
import pkgutil
from pathlib import Path

from benchmarks import speed
from benchmarks.harness import HEADER, environment, in_own_process, print_cells, run_subject


def plot(rows, path):
    from matplotlib.figure import Figure

    rows = [row for row in reversed(rows) if row["peer_time"]]
    figure = Figure(figsize=(10, 1.2 + 0.24 * len(rows)), layout="constrained")
    axes, places = figure.subplots(), range(len(rows))
    ratios = [row["peer_time"] / row["ours"] for row in rows]
    axes.barh(places, [ratio - 1 for ratio in ratios], left=1)
    axes.set_yticks(places, [row["work"] for row in rows], fontsize=8)
    axes.set(xscale="log", xlabel="The peer's time over ours", ylim=(-1, len(rows)))
    axes.xaxis.set_major_formatter("{x:g}×")
    figure.savefig(path, dpi=100)


def main():
    subjects = [module.name for module in pkgutil.iter_modules(speed.__path__) if not module.ispkg]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("subjects", nargs="*", help=f"any of {', '.join(subjects)}; default all")
    parser.add_argument("--data", type=Path, help="a folder with the real data sets")
    parser.add_argument("--quick", action="store_true", help="only the small sizes")
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    parser.add_argument("--plot", type=Path, help="also draw the ratios in this image")
    options = parser.parse_args()
    if unknown := set(options.subjects) - set(subjects):
        parser.error(f"unknown subject: {', '.join(sorted(unknown))}")

    report = {"environment": environment(), "rows": []}
    print(json.dumps(report["environment"]), end="\n\n")
    for line in (HEADER, ["---"] * len(HEADER)):
        print_cells(line)
    for subject in options.subjects or subjects:
        report["rows"] += in_own_process(run_subject, subject, options)
    if options.json:
        options.json.write_text(json.dumps(report, indent=1))
    if options.plot:
        plot(report["rows"], options.plot)


if __name__ == "__main__":
    main()
