"""Pictures of an audit."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from splinterjax.core.numerics import ceil_div

_MOST_CLASSES = 4


def plot_scores(leaks: Sequence[Any]) -> Figure:
    """The score of each `Leak` beside its chance level. Counts are scaled to fit the axis."""
    figure = Figure(figsize=(9, 1 + 0.22 * len(leaks)), layout="constrained")
    axes, places = figure.subplots(), np.arange(len(leaks))
    pairs = np.array([(leak.score, leak.chance) for leak in leaks])
    units = np.ceil(pairs.max(axis=1).round(3)).clip(min=1)
    score, chance = pairs.T / units
    titles = [
        f"{leak.scheme}: {leak.party}, {leak.recovers}" + (f" (÷ {unit:g})" if unit > 1 else "")
        for leak, unit in zip(leaks, units, strict=True)
    ]
    axes.hlines(places, chance, score, color="lightgrey", zorder=0)
    verdicts = np.array([leak.verdict for leak in leaks])
    for verdict, style in (("broken", "C3D"), ("not broken by these tests", "C0o")):
        axes.plot(score[verdicts == verdict], places[verdicts == verdict], style, label=verdict)
    axes.plot(chance, places, "k|", markersize=10, label="chance")
    axes.set_yticks(places, titles, fontsize=8)
    axes.set(xlabel="Score", xlim=(-0.03, 1.03), ylim=(len(leaks), -1))
    figure.legend(loc="outside upper right", ncols=3)
    return figure


def plot_estimates(vectors: dict[str, np.ndarray]) -> Figure:
    """The first vector or image, beside estimates of it that are right up to a factor."""
    truth = next(iter(vectors.values()))
    height = ceil_div(len(vectors), 3)
    figure = Figure(figsize=(10, 2.8 * height), layout="constrained")
    for index, (title, vector) in enumerate(vectors.items()):
        axes = figure.add_subplot(height, 3, index + 1, title=title)
        scale = np.linalg.norm(truth) / (np.linalg.norm(vector) or 1)
        shown = vector * np.copysign(scale, np.vdot(vector, truth))
        if truth.ndim == 2:
            axes.imshow(shown, cmap="grey")
            axes.set_axis_off()
        else:
            axes.plot(truth, color="lightgrey", linewidth=4)
            axes.plot(shown, ".-")
            axes.locator_params(axis="x", integer=True)
            axes.set(xlabel="Column", ylabel="Standardised value")
    return figure


def plot_classes(
    data: np.ndarray, samples: np.ndarray, labels: np.ndarray, columns: np.ndarray | None = None
) -> Figure:
    """The commonest classes, along the column that parts them most, in the data and the samples."""
    names, counts = np.unique(labels, return_counts=True)
    names = names[np.argsort(-counts, kind="stable")[:_MOST_CLASSES]]
    ranks = data.argsort(axis=0).argsort(axis=0)
    column = int(np.var([ranks[labels == name].mean(axis=0) for name in names], axis=0).argmax())
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    panels = {"Data": data, "Samples, after the label penalty": samples}
    for axes, (title, rows) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        bins = np.histogram_bin_edges([], 40, tuple(np.quantile(rows[:, column], [0.002, 0.998])))
        for name in names:
            # A dollar sign would start a formula.
            label = "class " + str(name)[:30].replace("$", r"\$")
            axes.hist(rows[labels == name, column], bins, density=True, alpha=0.5, label=label)
        number = column if columns is None else columns[column]
        axes.set(title=title, xlabel=f"Column {number}", ylabel="Density")
    axes.legend()
    return figure
