"""What a comparison of synthetic and real rows found, as a table and as JSON."""

import dataclasses
import json
from typing import TYPE_CHECKING, Any, NamedTuple

from splinterjax.core.names import counted, listed

if TYPE_CHECKING:
    import numpy as np

    from splinterjax.audit.tables.scales import Scale

_WORST_SHOWN = 5


class Measures(NamedTuple):
    """How close some rows are to the real ones. A measure that cannot be taken is None.

    Attributes:
        one_way: The mean total variation of each column's histogram, from 0 (the same) to 1.
        two_way: The same for the tables of pairs of columns.
        three_way: The same for triples.
        means: The worst error of a column's mean, in deviations of the real column.
        prediction: The AUC or R², on real rows, of a model that learnt the label from these rows.
        detection: The AUC of telling these rows from real ones, which is ½ by chance.
    """

    one_way: float | None
    two_way: float | None
    three_way: float | None
    means: float | None
    prediction: float | None
    detection: float | None


@dataclasses.dataclass(frozen=True)
class TableReport:
    """How well synthetic rows stand in for a table. Print it, or call `to_json` or `plot`.

    It comes from the real rows with no noise, so it is for their owner alone.

    Attributes:
        synthetic: The measures of the synthetic rows.
        real: The measures of other real rows, which show what sampling alone would give.
        columns: Each column's 1-way error by name, the worst first.
        pairs: Each pair's 2-way error by its two names, the worst first.
        means: Each numeric column's error of the mean by name, the worst first.
        label: The column that was predicted, if any.
        metric: What prediction is measured by: "AUC" for classes, or else "R²".
        left_out: The columns that were not compared, each with the reason.
        rows: The counts of real and of synthetic rows.
    """

    synthetic: Measures
    real: Measures
    columns: dict[str, float]
    pairs: dict[tuple[str, ...], float]
    means: dict[str, float]
    label: str | None
    metric: str | None
    left_out: dict[str, str]
    rows: tuple[int, int]
    _picture: "tuple[np.ndarray, np.ndarray, list[Scale]]" = dataclasses.field(repr=False)

    def __str__(self) -> str:
        titles = [f"Error of {way}-way tables" for way in (1, 2, 3)]
        titles += ["Worst error of a mean, in deviations"]
        titles += [f"Prediction of {listed([self.label or ''])} ({self.metric})", "Detection (AUC)"]
        better = [*["lower"] * 4, "higher", "nearer 0.5"]
        width = max(map(len, titles))
        lines = [
            f"{counted(self.rows[1], 'synthetic row')} against {self.rows[0]:,} real, "
            f"in {counted(len(self.columns), 'column')}.",
            "",
            f"{'':{width}}  Synthetic  Real rows  Better",
        ]
        for title, *figures, aim in zip(titles, self.synthetic, self.real, better, strict=True):
            if figures != [None, None]:
                cells = ["-" if figure is None else f"{figure:.3f}" for figure in figures]
                lines.append(f"{title:{width}}  {cells[0]:>9}  {cells[1]:>9}  {aim}")
        lines.append("")
        pairs = {" × ".join(pair): error for pair, error in self.pairs.items()}
        for title, errors in (("columns", self.columns), ("pairs", pairs), ("means", self.means)):
            worst = [f"{name} {error:.3f}" for name, error in list(errors.items())[:_WORST_SHOWN]]
            lines += [f"Worst {title}: {listed(worst)}"] if worst else []
        if self.left_out:
            reasons = [f"{name} ({reason})" for name, reason in self.left_out.items()]
            lines.append(f"Not compared: {listed(reasons)}")
        return "\n".join(
            [*lines, "", "This report is not private. Do not publish it with the rows."]
        )

    def to_json(self) -> str:
        """Every figure of the report."""
        report = {
            "rows": dict(zip(("real", "synthetic"), self.rows, strict=True)),
            "synthetic": self.synthetic._asdict(),
            "real": self.real._asdict(),
            "label": self.label,
            "metric": self.metric,
            "columns": self.columns,
            "pairs": [{"columns": pair, "error": error} for pair, error in self.pairs.items()],
            "means": self.means,
            "left_out": self.left_out,
        }
        return json.dumps(report, indent=1)

    def plot(self) -> Any:
        """A Matplotlib figure of real rows beside synthetic ones. Save it with its `savefig`."""
        from splinterjax.audit.tables.figure import draw_comparison

        return draw_comparison(*self._picture)
