"""How a table's fit divides its privacy budget and its work.

Every choice follows from the noisy count of rows, the number of columns and the budget.
"""

import math
from typing import NamedTuple

import numpy as np

COUNT_SHARES = 0.004, 0.04
_TARGET_SHARE = 0.25
_SURVEY = 1.0
_BINS = 1.0
_TABLES = 2.1
_PULL = 0.6
_COMPONENTS = 8.0
_ROUNDS = 4
_ROOM = 1.0
_WORK = 5.5e8
_MOST_BINS = 1536
# Below this strength, noise hides most of how the columns go together.
_ENOUGH = 150


class Plan(NamedTuple):
    """`rows` is the noisy count of rows, and `signal` the whole budget."""

    rows: float
    columns: int
    signal: float

    @property
    def strength(self) -> float:
        """The count of rows over the noise that one histogram of each column would have."""
        return self.rows * math.sqrt(self.signal / self.columns)

    @property
    def rows_wanted(self) -> float:
        """The fewest rows that give a useful decoy with this budget."""
        return self.rows * _ENOUGH / self.strength

    @property
    def vote_deviation(self) -> float:
        """The noise on the votes for the columns' kinds, which take 1% to 12% of the budget."""
        least, most = (math.sqrt(self.columns / (share * self.signal)) for share in (0.12, 0.01))
        return min(max(self.rows / 25, least), most)

    @property
    def survey_share(self) -> float:
        """The share of what is then left that finds the columns' values."""
        return _SURVEY * np.interp(
            math.log(self.strength), np.log([200, 2500, 25000]), [0.5, 0.3, 0.2]
        )

    @property
    def most_bins(self) -> int:
        """The most bins for a column of numbers."""
        return int(_BINS * min(max(math.sqrt(self.strength) / 2, 4), 32, _MOST_BINS / self.columns))

    def target_share(self, columns: int) -> float:
        """The share of what is then left that fits a Gaussian target to so many columns."""
        return _TARGET_SHARE * columns / self.columns

    def target_components(self, columns: int, signal: float) -> int:
        """As many as have rows enough to show through the noise."""
        return _power_of_two(self.rows * math.sqrt(signal) / (_COMPONENTS * columns**1.5), 1, 16)

    @property
    def rounds(self) -> int:
        """How often tables are chosen, measured and trained on."""
        return _ROUNDS if self.strength > 600 else 2

    @property
    def tables_a_round(self) -> int:
        """How many tables each round measures."""
        each = _TABLES * min(max(math.sqrt(self.strength) / 12, 1.5), 8)
        return math.ceil(each * self.columns / self.rounds)

    @property
    def most_triples(self) -> int:
        """How many of the last round's tables may have three columns."""
        return (
            round(_ROOM * min(self.columns, 32)) if self.strength > 600 and self.columns > 2 else 0
        )

    @property
    def pull(self) -> float:
        """How strongly training holds each component to its start."""
        return _PULL * 3.2 * math.sqrt(self.rows * math.sqrt(self.signal))

    def components(self, bins: int) -> int:
        """The size of the final mixture. A larger table may take longer."""
        work = _WORK * max(self.rows * self.columns / 1e6, 1)
        return _power_of_two(min(work / bins**2, 2 * self.rows), 2048, 8192)


def _power_of_two(value: float, least: int, most: int) -> int:
    """Few sizes mean few programs to compile."""
    return 2 ** int(math.log2(min(max(value, least), most)))
