"""What a comparison found, as a table, as JSON and as a picture."""

import dataclasses
import json
import os
import platform
import statistics
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import jax

_PACKAGES = ("splinterjax", "jax", "jaxlib", "optax", "numpy", "scipy")


class Run(NamedTuple):
    """One method on one seed's target. `seconds` is for each decoy, and leaves out `first_call`.

    Optax's `evaluations` each include a gradient. `curve` lists pairs of seconds and distance.
    """

    method: str
    seed: int
    seconds: float
    distance: float
    hit_limit: bool
    evaluations: int
    first_call: float
    curve: list[tuple[float, float]]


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


def _spread(values: list[float], mark: str = "") -> str:
    """The median, and the range over seeds."""
    span = f" ({_rounded(min(values))} to {_rounded(max(values))})" if len(values) > 1 else ""
    return f"{mark}{_rounded(statistics.median(values))}{span}"


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Every run. Print it, or call `to_json` or `plot`."""

    options: dict[str, Any]
    data: dict[str, Any]
    environment: dict[str, Any]
    runs: tuple[Run, ...]

    def by_method(self) -> dict[str, list[Run]]:
        """Each method's runs, in the order of the seeds."""
        methods = dict.fromkeys(run.method for run in self.runs)
        return {name: [run for run in self.runs if run.method == name] for name in methods}

    def _rows(self) -> Iterator[tuple[str, ...]]:
        yield "Method", "TV", "Evaluations", "ms a decoy", "Speed-up", "Hit the limit"
        baseline, *_ = self.by_method().values()
        for name, runs in self.by_method().items():
            cut, baseline_cut = (sum(run.hit_limit for run in each) for each in (runs, baseline))
            ratios = [a.seconds / b.seconds for a, b in zip(baseline, runs, strict=True)]
            speed_up = _spread(ratios, "≤ " if cut else "≥ " if baseline_cut else "")
            yield (
                name,
                f"{statistics.median(run.distance for run in runs):.3f}",
                f"{statistics.median(run.evaluations for run in runs):,.0f}",
                _spread([1000 * run.seconds for run in runs], "≥ " if cut else ""),
                "1" if runs == baseline else "unknown" if cut and baseline_cut else speed_up,
                f"{cut} of {len(runs)}" if cut else "",
            )

    def __str__(self) -> str:
        rows = list(self._rows())
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        title = (
            "Time to total variation {tau:g} with the {objective} objective. "
            "Components: {components}. Dimensions: {dim}.\n"
            "Medians and ranges over seeds, without compilation, on {cores} cores of {cpu}."
        )
        return "\n".join([title.format_map(self.options | self.environment), "", *lines])

    def to_json(self) -> str:
        """The options, the data's hash, the versions and hardware, and every run."""
        fields = vars(self) | {"runs": [run._asdict() for run in self.runs]}
        return json.dumps(fields, indent=1, allow_nan=False)

    def plot(self) -> Any:
        """A Matplotlib figure of distance against time, with a line for each run."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(8, 4), layout="constrained")
        axes = figure.add_subplot(xscale="log", xlabel="Seconds a decoy", ylabel="Total variation")
        for colour, (name, runs) in enumerate(self.by_method().items()):
            for run in runs:
                points = zip(*(point for point in run.curve if point[0] > 0), strict=True)
                style: Any = {"marker": "x" if run.hit_limit else "o", "markevery": [-1]}
                axes.plot(*points, f"C{colour}", label=name if run is runs[0] else None, **style)
        axes.axhline(self.options["tau"], color="grey", linestyle=":", label="τ")
        axes.set_ylim(bottom=0)
        figure.legend(loc="outside right upper")
        return figure
