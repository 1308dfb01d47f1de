"""What a query-budget audit found, in words and as a plot."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from splinterjax.audit.recovery.attempts import Attempt
from splinterjax.core.names import counted

_HUGE = 1e12


@dataclasses.dataclass(frozen=True)
class Finding:
    """What one method achieved.

    Attributes:
        method: Its name.
        count: How many records it was tried on.
        attempts: Its attempts by rising effort, up to the first success.
        obstacle: Why it was not tried, if it was not.
    """

    method: str
    count: int
    attempts: tuple[Attempt, ...]
    obstacle: str | None

    @property
    def queries(self) -> int | None:
        """The queries with which it recovered every record, if it did."""
        return next((attempt.queries for attempt in self.attempts if attempt.recovered), None)

    @property
    def finished(self) -> list[Attempt]:
        """The attempts that ended with an estimate, right or wrong."""
        return [attempt for attempt in self.attempts if math.isfinite(attempt.error)]

    def __str__(self) -> str:
        if not self.attempts:
            return f"not tried: {self.obstacle}"
        if self.queries:
            error, records = self.attempts[-1].error, counted(self.count, "record")
            return f"{_queries(self.queries)} gave {records}, worst error {error:.1g}"
        if not self.finished:
            return f"failed: {self.attempts[-1].failure}"
        best = min(self.finished, key=lambda attempt: attempt.error)
        return (
            f"failed: worst error {best.error:.2g}, median {best.median_error:.2g}, "
            f"after {_queries(best.queries)}"
        )


@dataclasses.dataclass(frozen=True)
class BudgetReport:
    """What a budget audit found. Print it.

    Attributes:
        count: The number of records.
        dim: The number of columns.
        mode: What a plain reply held.
        grid: The step of which every value is a multiple, if there is one.
        tolerance: The relative error that counted as recovered.
        paper_bound: The queries that the splintering paper's bound would allow.
        plain: Each method's result against a server of plain queries.
        lattice: Each method's result against lattice splinters, for an honest client.
        approximate: For some budgets, the median cosine between a record and what a client with
            similar data rebuilds of it, without noise.
        slots_by_hand: An estimate of the slots that give every record exactly, to a client that
            forms its own requests.
        reply_bytes: The size of the reply to one query.
        content_bytes: The size of the records, at the entropy of their values.
    """

    count: int
    dim: int
    mode: str
    grid: float | None
    tolerance: float
    paper_bound: float
    plain: tuple[Finding, ...]
    lattice: tuple[Finding, ...]
    approximate: dict[int, float]
    slots_by_hand: int
    reply_bytes: int
    content_bytes: int

    @property
    def plain_cheapest(self) -> Finding | None:
        """The success with the fewest plain queries, if any."""
        return _cheapest(self.plain)

    @property
    def lattice_cheapest(self) -> Finding | None:
        """The success with the fewest queries by an honest client of lattice splinters, if any."""
        return _cheapest(self.lattice)

    @property
    def byte_bound(self) -> int:
        """How many lattice replies have room for the records, whatever the client sends."""
        return max(-(-self.content_bytes // self.reply_bytes), 1)

    def _servers(self) -> dict[str, tuple[Finding, ...]]:
        plain = f"Plain queries, {self.mode} replies"
        return {plain: self.plain, "Lattice splinters, honest client": self.lattice}

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        grid = f"multiples of {self.grid:.3g}" if self.grid else "on no grid"
        yield f"Records: {self.count:,} × {self.dim:,}, {grid}."
        yield f"Recovered means within a relative error of {self.tolerance:g}."
        for title, findings in self._servers().items():
            yield f"\n{title}"
            width = max(len(finding.method) for finding in findings)
            yield from (f"  {finding.method:{width}}  {finding}" for finding in findings)
            if best := _cheapest(findings):
                yield f"  UNSAFE: a budget of {_queries(best.queries)} or more ({best.method})."
            else:
                yield "  No method here recovered every record. Another might."
            if findings is self.plain:
                bound = f"{self.paper_bound:,.0f}" if self.paper_bound < _HUGE else "over 10¹²"
                yield f"  The paper's bound would allow {bound}."
        yield "\nApproximate records, for a client that has similar data"
        yield "  Queries       " + "".join(f"{each:>6,}" for each in self.approximate)
        yield "  Median cosine " + "".join(f"{each:6.2f}" for each in self.approximate.values())
        yield "\nLattice splinters, any client"
        yield f"  About {_queries(self.slots_by_hand)} formed by hand give every record exactly."
        yield f"  One reply has {self.reply_bytes:,} bytes."
        content = f"The records, about {self.content_bytes:,} bytes,"
        yield f"  {content} fit in the replies to {_queries(self.byte_bound)}."
        yield "\nA smaller budget is not shown to be safe: every query gives something away."

    def plot(self) -> Any:
        """A Matplotlib figure of error against queries. Save it with its `savefig`."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(11, 4.5), layout="constrained")
        panels = figure.subplots(1, 2, sharey=True)
        bounds = ("the paper's bound", self.paper_bound), ("room in the replies", self.byte_bound)
        servers = self._servers().items()
        for axes, (title, findings), (name, bound) in zip(panels, servers, bounds, strict=True):
            for finding in findings:
                points = [(a.queries, a.error, a.median_error) for a in finding.finished]
                if points:
                    queries, worst, median = zip(*points, strict=True)
                    (line,) = axes.plot(queries, worst, "o-", label=finding.method)
                    axes.plot(queries, median, ":", color=line.get_color())
            axes.axhline(self.tolerance, color="grey", linewidth=0.8, label="tolerance")
            if bound < _HUGE:
                axes.axvline(bound, color="black", linestyle="--", label=name)
            axes.set(title=title, xlabel="Queries", xscale="log")
            axes.legend()
        floor = max(self.tolerance, 1e-6) / 10
        panels[0].set_yscale("symlog", linthresh=floor)
        panels[0].set(ylabel="Relative error: worst record, median dotted", ylim=(-floor / 5, 20))
        return figure


def _cheapest(findings: tuple[Finding, ...]) -> Finding | None:
    return min((f for f in findings if f.queries), key=lambda f: f.queries or 0, default=None)


def _queries(count: int | None) -> str:
    return f"{count:,} {'query' if count == 1 else 'queries'}"
