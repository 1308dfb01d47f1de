"""What a leak audit found, as a table and as JSON."""

import dataclasses
import json
from typing import Any

import numpy as np

from splinterjax.audit.leaks.leak import Leak


@dataclasses.dataclass(frozen=True)
class LeakReport:
    """Every measurement on one table. Print it, or call `to_json` or `plots`.

    Attributes:
        count: The table's rows.
        dim: Its columns.
        leaks: What each party recovered under each scheme, with a verdict.
        notes: How the measurements were made.
        example: For the pictures, one row and each scheme's estimate of it.
        labelled: For the pictures, some rows, the modified EM's samples, and their classes.
    """

    count: int
    dim: int
    leaks: tuple[Leak, ...]
    notes: tuple[str, ...]
    example: dict[str, np.ndarray] = dataclasses.field(repr=False)
    labelled: tuple[np.ndarray, ...] | None = dataclasses.field(repr=False)

    def __str__(self) -> str:
        table = [("Scheme", "Party", "Recovers", "Measure", "Score", "Chance", "Verdict")]
        for before, leak in zip((None, *self.leaks), self.leaks, strict=False):
            scheme = "" if before and before.scheme == leak.scheme else leak.scheme
            verdict = leak.verdict + " (by design)" * (leak.broken and leak.by_design)
            table.append((scheme, *leak[1:4], f"{leak.score:.3f}", f"{leak.chance:.3f}", verdict))
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        return "\n".join([f"Table: {self.count:,} × {self.dim:,}.", "", *lines, "", *self.notes])

    def to_json(self) -> str:
        """The table and its notes. It holds none of the data."""
        leaks = [leak._asdict() | {"verdict": leak.verdict} for leak in self.leaks]
        report = {"rows": self.count, "columns": self.dim, "leaks": leaks, "notes": self.notes}
        return json.dumps(report, indent=1, allow_nan=False)

    def plots(self) -> dict[str, Any]:
        """Matplotlib figures by name. Save each with its `savefig`. They show rows of the data."""
        from splinterjax.audit.leaks import figures

        plots = {
            "scores": figures.plot_scores(self.leaks),
            "query": figures.plot_estimates(self.example),
        }
        return plots | ({"labels": figures.plot_classes(*self.labelled)} if self.labelled else {})
