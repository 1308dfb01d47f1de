"""How a table's fit divides its privacy budget and its work.

Every choice follows from the noisy count of rows, the number of columns and the budget. The
numbers were tuned on four public tables, which the manual names.
"""

import math
from typing import NamedTuple

import numpy as np

COUNT_SHARES = 0.004, 0.04
# Below the first strength, noise hides most of how the columns go together. Above the second,
# 3-way tables are worth measuring.
_WEAK, _STRONG = 150, 600
_MOST_BINS = 1536
_WORK = 5.5e8  # multiplications in one product of a training step, for a million cells or fewer


class FitPlan(NamedTuple):
    """`rows` is the noisy count of rows, and `signal` the whole budget."""

    rows: float
    columns: int
    signal: float

    @property
    def strength(self) -> float:
        """The count of rows over the noise, if the budget bought one histogram of each column."""
        return self.rows * math.sqrt(self.signal / self.columns)

    @property
    def rows_wanted(self) -> float:
        """The fewest rows that give a useful decoy with this budget."""
        return self.rows * _WEAK / self.strength

    @property
    def vote_deviation(self) -> float:
        """The noise on the votes for the columns' kinds, which take 1% to 12% of the budget."""
        least, most = (math.sqrt(self.columns / (share * self.signal)) for share in (0.12, 0.01))
        return min(max(self.rows / 25, least), most)

    @property
    def survey_share(self) -> float:
        """The share of what is then left that finds the columns' values."""
        return float(np.interp(math.log(self.strength), np.log([200, 2500, 25e3]), [0.5, 0.3, 0.2]))

    @property
    def most_bins(self) -> int:
        """The most bins for a column of numbers. One of categories may have twice as many."""
        return int(min(max(math.sqrt(self.strength) / 2, 4), 32, _MOST_BINS / self.columns))

    def target_share(self, columns: int) -> float:
        """The share of what is then left that fits a Gaussian target to so many columns."""
        return 0.14 * columns / self.columns

    @property
    def target_chance(self) -> float:
        """The chance that a row is used for the target, which gains little from very many."""
        return min(200_000 / self.rows, 1)

    def target_components(self, columns: int, signal: float) -> int:
        """As many as have rows enough to show through the noise."""
        rows = self.rows * self.target_chance
        return _power_of_two(rows * math.sqrt(signal) / (8 * columns**1.5), 1, 16)

    @property
    def rounds(self) -> int:
        """How often tables are chosen, measured and trained on."""
        return 2 + (self.strength > _STRONG) + (self.strength > 3 * _STRONG)

    @property
    def tables_a_round(self) -> int:
        """In all, from 3 to 17 tables are measured for each column."""
        each = min(max(0.175 * math.sqrt(self.strength), 3.15), 16.8)
        return math.ceil(each * self.columns / self.rounds)

    @property
    def most_triples(self) -> int:
        """How many of the last round's tables may have three columns."""
        return min(self.columns, 32) if self.strength > _STRONG and self.columns > 2 else 0

    @property
    def pull(self) -> float:
        """How strongly training holds each component to its start, and so ignores noise."""
        return 2.6 * math.sqrt(self.rows * math.sqrt(self.signal))

    def components(self, bins: int) -> int:
        """The size of the final mixture. A larger table may take longer."""
        work = _WORK * max(self.rows * self.columns / 1e6, 1)
        return _power_of_two(min(work / bins**2, 2 * self.rows), 2048, 8192)


def _power_of_two(value: float, least: int, most: int) -> int:
    """Few sizes mean few programs to compile."""
    return 2 ** int(math.log2(min(max(value, least), most)))
