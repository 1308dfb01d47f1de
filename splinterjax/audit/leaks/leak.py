"""One finding of a leak audit."""

from typing import NamedTuple

from splinterjax.audit.leaks.chance import PermutationTest


class Leak(NamedTuple):
    """How well one party recovers one thing. `by_design` marks what the scheme never hides."""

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
