"""A picture of real rows beside synthetic ones."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter, FuncFormatter, MaxNLocator

from splinterjax.audit.tables import marginals
from splinterjax.audit.tables.scales import Scale
from splinterjax.core.numerics import ceil_div
from splinterjax.tables.columns.column import DAY

_SIDES = {"Real": "#33658a", "Synthetic": "#e8701a"}
_PAIRS, _POINTS = 2, 5000
_HISTOGRAMS, _PER_LINE, _BINS = 15, 5, 30
_CATEGORIES, _LETTERS = 7, 14


class _Axis(NamedTuple):
    """How a column is drawn. Values that lie `step` apart are spread over that much."""

    scale: Scale
    low: float
    high: float
    step: float

    @property
    def title(self) -> str:
        return _short(self.scale.name, 2 * _LETTERS)

    def place(self, values: np.ndarray) -> np.ndarray:
        """Rare categories share the last place."""
        return np.minimum(values, self.high - 0.5) if self.scale.kind == "category" else values

    def mark(self, ticks: Any) -> None:
        """Label a Matplotlib axis."""
        if self.scale.kind == "category":
            names = [_short(name, _LETTERS) for name in self.scale.categories[:_CATEGORIES]]
            names = [*names, "(other)"][: int(self.high + 0.5)]
            ticks.set_ticks(range(len(names)), names, parse_math=False)
        elif self.scale.kind == "number":
            ticks.set_major_locator(MaxNLocator(4, integer=self.step >= 1))
            size = max(abs(self.low), abs(self.high))
            if size > 10_000 and self.high - self.low > size / 10:
                ticks.set_major_formatter(EngFormatter(sep=""))
        else:
            span = self.high - self.low
            is_time = self.scale.kind == "time" or span < 2 * DAY
            part = slice(11, 16) if is_time else slice(7 if span > 200 * DAY else 10)
            ticks.set_ticks(self.low + span * np.array([0.2, 0.8]))
            ticks.set_major_formatter(
                FuncFormatter(lambda t, _: str(np.datetime64(int(t), "s"))[part])
            )


def _short(text: str, letters: int) -> str:
    text = " ".join(text.split())
    return text if len(text) <= letters else f"{text[: letters - 1]}…"


def _axis(real: np.ndarray, synthetic: np.ndarray, scale: Scale) -> _Axis:
    if scale.kind == "category":
        last = np.nanmax([len(scale.categories) - 1, *synthetic])
        return _Axis(scale, -0.5, min(last, _CATEGORIES) + 0.5, 1)
    real = real[~np.isnan(real)] if np.isfinite(real).any() else np.zeros(1)
    low, high = np.quantile(real, [0.002, 0.995], method="nearest")
    gaps = np.diff(np.unique(real.clip(low, high)))
    step = float(np.median(gaps)) if len(gaps) else max(1, abs(low) / 1000)
    return _Axis(scale, low - step / 2, high + step / 2, step)


def _strongest_pairs(real: np.ndarray, scales: list[Scale]) -> list[tuple[int, ...]]:
    """The most dependent pairs that share no column. Many values make a better picture."""
    edges = [marginals.find_edges(real[:, c], scale) for c, scale in enumerate(scales)]
    binned = marginals.bin_rows(real, edges)
    detail = [min(len(np.unique(values)), 100) ** 0.25 for values in real.T]
    pairs = marginals.column_sets(len(scales), 2, np.random.default_rng(0))
    pairs.sort(key=lambda p: -marginals.dependence(binned, p) * detail[p[0]] * detail[p[1]])
    chosen: list[tuple[int, ...]] = []
    for pair in pairs:
        if len(chosen) < _PAIRS and not any(set(pair) & set(other) for other in chosen):
            chosen.append(pair)
    return chosen


def _draw_pair(area: Any, sides: list[np.ndarray], x: _Axis, y: _Axis) -> None:
    panels = area.subplots(1, 2, sharex=True, sharey=True)
    count = min(_POINTS, *map(len, sides))
    spread = np.random.default_rng(0).uniform(-0.4, 0.4, (2, count))
    for panel, (title, colour), rows in zip(panels, _SIDES.items(), sides, strict=True):
        points = [a.place(rows[:count, c]) + a.step * spread[c] for c, a in enumerate((x, y))]
        alpha = np.clip(1500 / count, 0.3, 0.8)
        panel.scatter(*points, s=4, color=colour, alpha=alpha, linewidths=0, rasterized=True)
        panel.set_title(title, color=colour, fontweight="bold", loc="left")
        panel.set_xlabel(x.title, parse_math=False)
    margins = [0.04 * (axis.high - axis.low) * np.array([-1, 1]) for axis in (x, y)]
    panels[0].set(xlim=[x.low, x.high] + margins[0], ylim=[y.low, y.high] + margins[1])
    panels[0].set_ylabel(y.title, parse_math=False)
    x.mark(panels[0].xaxis)
    y.mark(panels[0].yaxis)
    if x.scale.kind == "category":
        for label in (label for panel in panels for label in panel.get_xticklabels()):
            label.set(rotation=40, ha="right", rotation_mode="anchor", parse_math=False)


def _draw_column(panel: Any, sides: list[np.ndarray], axis: _Axis) -> None:
    # A bin holds a whole number of steps, or whole numbers would fill the bins unevenly.
    width = axis.step * np.ceil((axis.high - axis.low) / axis.step / _BINS)
    edges = axis.low + width * np.arange(np.ceil((axis.high - axis.low) / width - 1e-6) + 1)
    real, synthetic = (np.histogram(axis.place(side), edges)[0] / len(side) for side in sides)
    if axis.scale.kind == "category":
        for shift, shares, colour in zip(
            (-0.2, 0.2), (real, synthetic), _SIDES.values(), strict=True
        ):
            panel.barh(np.arange(len(shares)) + shift, shares, 0.4, color=colour, alpha=0.85)
        panel.set(xticks=[], ylim=(axis.high, axis.low))
        panel.tick_params(length=0)
        axis.mark(panel.yaxis)
    else:
        panel.stairs(real, edges, fill=True, color=_SIDES["Real"], alpha=0.5)
        panel.stairs(synthetic, edges, color=_SIDES["Synthetic"], linewidth=1.6)
        panel.set(yticks=[])
        axis.mark(panel.xaxis)
    panel.spines["bottom" if axis.scale.kind == "category" else "left"].set_visible(False)
    missing = [np.isnan(side).mean() for side in sides]
    note = "\nmissing {:.0%} → {:.0%}".format(*missing) if max(missing) >= 0.02 else ""
    panel.set_title(axis.title + note, fontsize=8.5, parse_math=False)


def draw_comparison(real: np.ndarray, synthetic: np.ndarray, scales: list[Scale]) -> Figure:
    """The most dependent pairs of columns, above the histograms of the first columns."""
    axes = [_axis(real[:, c], synthetic[:, c], scale) for c, scale in enumerate(scales)]
    pairs, shown = _strongest_pairs(real, scales), min(len(scales), _HISTOGRAMS)
    heights = [3.1] * bool(pairs) + [0.3 + 1.5 * ceil_div(shown, _PER_LINE)]
    figure = Figure(figsize=(12, sum(heights)), dpi=130)
    figure.set_layout_engine("constrained", w_pad=0.08, h_pad=0.07)
    *top, bottom = figure.subfigures(len(heights), height_ratios=heights, squeeze=False)[:, 0]
    for area in top:
        for part, pair in zip(area.subfigures(1, len(pairs), squeeze=False)[0], pairs, strict=True):
            # The names of categories fit better beside a panel than below it.
            x, y = sorted(pair, key=lambda column: scales[column].kind == "category")
            _draw_pair(part, [real[:, [x, y]], synthetic[:, [x, y]]], axes[x], axes[y])
    grid = bottom.add_gridspec(ceil_div(shown, _PER_LINE), min(shown, _PER_LINE))
    # Columns of one kind go together, so that the names of categories take little room.
    order = sorted(range(shown), key=lambda column: scales[column].kind == "category")
    for cell, c in enumerate(order):
        _draw_column(bottom.add_subplot(grid[cell]), [real[:, c], synthetic[:, c]], axes[c])
    keys = [Patch(color=colour, label=title) for title, colour in _SIDES.items()]
    bottom.legend(handles=keys, loc="outside lower center", ncols=2, frameon=False)
    for panel in figure.axes:
        panel.spines[["top", "right"]].set_visible(False)
        panel.tick_params(labelsize=7.5)
    return figure
