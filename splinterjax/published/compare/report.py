"""What a comparison found, as a table, as JSON and as a picture."""

import dataclasses
import json
import math
import os
import platform
import statistics
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

_PACKAGES = ("splinterjax", "jax", "jaxlib", "optax", "numpy", "scipy")


class Timing(NamedTuple):
    """One method on one problem, for one seed's target.

    Attributes:
        problem: The objective and the start, in words.
        method: The method's name. This library's start with "fit_decoy".
        seed: The number of the target and the start.
        decoys: How many decoys it trained.
        certified: How many of those it certified within τ.
        seconds: Its time for them all, with their certificates but without compilation.
        distance: An independent estimate of the first decoy's total variation from the target.
        compilation: The further seconds that its first call took. Only the first seed has any.
    """

    problem: str
    method: str
    seed: int
    decoys: int
    certified: int
    seconds: float
    distance: float
    compilation: float = 0.0


def environment(*packages: str) -> dict[str, Any]:
    """The hardware, and the versions of this library's numerics and of any `packages` installed."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    wanted = {*_PACKAGES, *packages}
    return {
        "cpu": models[0] if models else platform.processor(),
        "cores": os.cpu_count(),
        "devices": [device.device_kind for device in jax.devices()],
        "python": platform.python_version(),
        "versions": {d.name: d.version for d in metadata.distributions() if d.name in wanted},
    }


def _rounded(value: float) -> str:
    """Three significant digits, with no exponent."""
    return f"{float(f'{value:.3g}'):,f}".rstrip("0").rstrip(".")


def _duration(seconds: float) -> str:
    return f"{_rounded(seconds)} s" if seconds >= 1 else f"{_rounded(1000 * seconds)} ms"


class _Summary:
    """One method on one problem, over all the seeds."""

    def __init__(self, runs: list[Timing]) -> None:
        self.method, self.batch = runs[0].method, runs[0].decoys
        self.is_ours = self.method.startswith("fit_decoy")
        self.decoys = sum(run.decoys for run in runs)
        self.certified = sum(run.certified for run in runs)
        self.seconds = sum(run.seconds for run in runs)
        self.compilation = sum(run.compilation for run in runs)
        self.distance = statistics.median(run.distance for run in runs)
        # The time for each certified decoy. Failed runs count towards it.
        self.each = self.seconds / self.certified if self.certified else math.inf


def _wins_from(baseline: _Summary, ours: list[_Summary]) -> str:
    """The least count of decoys for which one of ours is sooner, compilation included."""
    # A baseline's failed run might have succeeded a moment later, so it counts as a success here.
    each, has_failed = baseline.seconds / baseline.decoys, baseline.certified < baseline.decoys
    counts = [
        max(row.batch, math.ceil(row.compilation / (each - row.each)))
        for row in ours
        if row.each < each
    ]
    if counts:
        return f"{'at most ' if has_failed and min(counts) > 1 else ''}{min(counts):,}"
    if baseline.certified:
        return "unknown" if has_failed else "never"
    return "only it certifies" if any(row.certified for row in ours) else "neither certifies"


@dataclasses.dataclass(frozen=True)
class Comparison:
    """What `compare` found. Print it, or call `to_json` or `plot`.

    Attributes:
        options: The arguments of `compare`.
        data: The count of rows, and the SHA-256 of the table or of the random targets.
        environment: The hardware, and the versions of the libraries.
        runs: Every method's timing on every problem and seed.
    """

    options: dict[str, Any]
    data: dict[str, Any]
    environment: dict[str, Any]
    runs: tuple[Timing, ...]

    def _summaries(self) -> dict[str, list[_Summary]]:
        groups: dict[str, dict[str, list[Timing]]] = {}
        for run in self.runs:
            groups.setdefault(run.problem, {}).setdefault(run.method, []).append(run)
        return {problem: list(map(_Summary, runs.values())) for problem, runs in groups.items()}

    def _rows(self) -> Iterator[tuple[str, ...]]:
        yield "Method", "Certified", "TV", "Time a decoy", "Compilation", "fit_decoy wins from"
        for problem, summaries in self._summaries().items():
            yield ("",) * 6
            yield problem, *("",) * 5
            for row in summaries:
                yield (
                    f"  {row.method}",
                    f"{row.certified:,} of {row.decoys:,}",
                    f"{row.distance:.3f}",
                    _duration(row.each) if row.certified else f"none in {_duration(row.seconds)}",
                    _duration(row.compilation) if row.is_ours else "",
                    "" if row.is_ours else _wins_from(row, [x for x in summaries if x.is_ours]),
                )

    def __str__(self) -> str:
        rows = list(self._rows())
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        title = (
            "Decoys certified within total variation {tau:g}, on {cores} cores of {cpu}.\n"
            "Components: {components}. Dimensions: {dim}. Seeds: {seeds}.\n"
            "Times include the certificate, and the runs that failed. The last column is the count "
            "of decoys\nfrom which fit_decoy is sooner, with its compilation."
        )
        return "\n".join([title.format_map(self.options | self.environment), "", *lines])

    def to_json(self) -> str:
        """The options, the data's hash, the versions and hardware, and every run."""
        fields = vars(self) | {"runs": [run._asdict() for run in self.runs]}
        return json.dumps(fields, indent=1, allow_nan=False)

    def plot(self) -> Any:
        """A Matplotlib figure of total time against the count of decoys, for each problem."""
        from matplotlib.figure import Figure

        problems, counts = self._summaries(), np.geomspace(1, 1e5, 100)
        methods = list(dict.fromkeys(run.method for run in self.runs))
        figure = Figure(figsize=(4 * len(problems), 4), layout="constrained")
        panels = figure.subplots(1, len(problems), sharey=True, squeeze=False)[0]
        for axes, (problem, summaries) in zip(panels, problems.items(), strict=True):
            for row in summaries:
                seconds = row.compilation + np.maximum(counts, row.batch) * row.each
                label = row.method if row.certified else f"{row.method}: none certified"
                style = f"C{methods.index(row.method)}{'-' if row.is_ours else '--'}"
                axes.plot(counts, seconds, style, label=label)
            axes.set(xscale="log", yscale="log", xlabel="Certified decoys", title=problem)
            axes.legend(fontsize=8)
        panels[0].set(ylabel="Seconds, with compilation")
        return figure
