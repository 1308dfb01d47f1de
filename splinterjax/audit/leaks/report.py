"""What a leak audit found: each finding, and all of them as a table or as JSON."""

import dataclasses
import json
from typing import Any, NamedTuple

import numpy as np

from splinterjax.audit.leaks.chance import PermutationTest


class Leak(NamedTuple):
    """How well one party recovers one thing under one scheme.

    Attributes:
        scheme: The scheme's name.
        party: "server" or "client".
        recovers: What the party is after, and by which method.
        measure: The kind of score, such as "cosine".
        score: What the method achieved.
        chance: What it would achieve if nothing leaked.
        broken: Whether the score shows a leak.
        by_design: Whether the scheme never claims to hide this.
        p_value: That of the test, if it has one.
    """

    scheme: str
    party: str
    recovers: str
    measure: str
    score: float
    chance: float
    broken: bool
    by_design: bool = False
    p_value: float | None = None

    @classmethod
    def of(cls, scheme: str, recovers: str, measure: str, test: PermutationTest) -> "Leak":
        """A server's result in a permutation test."""
        found = test.score, test.chance, test.broken, False, test.p_value
        return cls(scheme, "server", recovers, measure, *found)

    @classmethod
    def of_labels(cls, scheme: str, recovers: str, test: PermutationTest) -> list["Leak"]:
        """A label test's result, or none if nearly all the rows that it took were of one class."""
        return [cls.of(scheme, recovers, "distance corr.", test)] if test.conclusive else []

    @property
    def verdict(self) -> str:
        """These tests can show a leak, and never that there is none."""
        return "broken" if self.broken else "not broken by these tests"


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

        plots = {"scores": figures.plot_scores(self.leaks)}
        plots["query"] = figures.plot_estimates(self.example)
        if self.labelled:
            plots["labels"] = figures.plot_classes(*self.labelled)
        return plots
