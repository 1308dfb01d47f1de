"""How far a run's draws pass for rows of the table that the target never saw."""

import importlib.util
from pathlib import Path

import numpy as np

from splinterjax.cli.plots import save_plot

_LEAST_HELD_OUT, _MOST_HELD_OUT = 50, 1000
_HISTOGRAMS = 8


def held_out(rows: int, seed: int) -> np.ndarray:
    """The rows to keep from the fit: a tenth, up to a thousand, or none of a small table."""
    count = min(rows // 10, _MOST_HELD_OUT) if rows >= 10 * _LEAST_HELD_OUT else 0
    return np.sort(np.random.default_rng(seed).choice(rows, count, replace=False))


def classifier_report(real: np.ndarray, draws: np.ndarray, seed: int) -> str:
    """One line for the user."""
    if not importlib.util.find_spec("xgboost"):
        return "Draws against held-out rows: not tested; pip install 'splinterjax[audit]'"
    from splinterjax.audit.leaks.classifier import classifier_test

    test = classifier_test(real, draws, seed=seed)
    return (
        f"Draws against held-out rows: a classifier tells them apart with accuracy "
        f"{test.accuracy:.2f} ({test.low:.2f} to {test.high:.2f}; 0.50 is chance)"
    )


def plot_side_by_side(real: np.ndarray, draws: np.ndarray, names: list[str], path: Path) -> None:
    """Both on the rows' two main axes, above the histograms of the first columns."""
    from matplotlib.figure import Figure

    low, centre, high = np.quantile(real, [0.005, 0.5, 0.995], axis=0)
    units = np.where(high > low, high - low, 1)
    directions = np.linalg.svd((real.clip(low, high) - centre) / units, full_matrices=False)[2]
    sides = {"Rows of the table": real, "Draws": draws}
    shown = min(len(names), _HISTOGRAMS)
    figure = Figure(figsize=(9, 7.5), layout="constrained")
    top, bottom = figure.subfigures(2, 1, squeeze=False)[:, 0]
    panels = top.subplots(1, 2, sharex=True, sharey=True)
    for index, (title, rows) in enumerate(sides.items()):
        points = (rows - centre) / units @ directions[:2].T
        panels[index].scatter(points[:, 0], points[:, -1], s=5, alpha=0.5, color=f"C{index}")
        panels[index].set(title=title, xlabel="First principal axis")
        if not index:
            ends = np.quantile(points, [0.005, 0.995], axis=0)
            ends += np.array([[-0.2], [0.2]]) * (ends[1] - ends[0] + 1e-9)
            panels[0].set(xlim=ends[:, 0], ylim=ends[:, -1], ylabel="Second principal axis")
    for place in range(shown):
        panel = bottom.add_subplot(1 + (shown > 4), min(shown, 4), place + 1, yticks=[])
        bins = np.linspace(low[place] - units[place] / 8, high[place] + units[place] / 8, 31)
        for rows in sides.values():
            panel.hist(rows[:, place], bins, alpha=0.55)
        panel.set_title(names[place], fontsize=10, parse_math=False)
    save_plot(figure, path)
