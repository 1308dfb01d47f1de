"""A picture of a table's rows beside draws."""

from collections.abc import Sequence
from typing import Any

import numpy as np

_HISTOGRAMS = 8


def side_by_side(real: np.ndarray, draws: np.ndarray, names: Sequence[str]) -> Any:
    """A Matplotlib figure of both on the rows' two main axes, above some columns' histograms."""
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
    return figure
