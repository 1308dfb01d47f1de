"""Finding each column's kind, and how its numbers and dates are written, by noisy votes."""

from typing import NamedTuple

import numpy as np

from splinterjax.tables.columns.column import Kind
from splinterjax.tables.columns.declared import Declared
from splinterjax.tables.columns.readings import Reading, Vote, votes
from splinterjax.tables.files.spelling import DecimalMark
from splinterjax.tables.privacy.curator import Curator


class KindVerdict(NamedTuple):
    """How to read a column. One that `may_be_text` is first tried as categories."""

    reading: Reading
    may_be_text: bool = False
    doubt: str = ""


def _verdict(
    tally: np.ndarray, declared: Declared, decimal: DecimalMark | None, mark: DecimalMark
) -> KindVerdict:
    numbers, dates = tally[Vote.NUMBER : Vote.DATE].sum(), tally[Vote.DATE :].sum()
    kinds: dict[Kind, float] = {
        "boolean": tally[Vote.BOOLEAN],
        "number": numbers,
        "date": dates,
        "time": tally[Vote.TIME],
    }
    best = max(kinds, key=kinds.__getitem__)
    kind = declared.kind or (best if kinds[best] > tally[Vote.TEXT] / 4 else "category")
    may_be_text = not declared.kind and kind != "category" and tally[Vote.TEXT] > 0
    if kind == "date" and not declared.kind and tally[Vote.MONTH] > 0.9 * dates:
        kind = "month"

    doubt = ""
    points, commas = tally[Vote.POINT_NUMBER], tally[Vote.COMMA_NUMBER]
    if points != commas:
        mark = "point" if points > commas else "comma"
    elif kind == "number" and tally[Vote.DOUBTFUL_NUMBER] and not decimal:
        doubt = f"a number such as 1,234 was read with a decimal {mark}"
    day_first = declared.day_first
    if day_first is None:
        day_first = bool(tally[Vote.DAY_FIRST_DATE] >= tally[Vote.MONTH_FIRST_DATE])
        shows_order = tally[Vote.DAY_FIRST_DATE] or tally[Vote.MONTH_FIRST_DATE]
        if kind == "date" and tally[Vote.DOUBTFUL_DATE] and not shows_order:
            doubt = "a date such as 01/02/2024 was read with the day first"
    return KindVerdict(Reading(kind, decimal or mark, day_first), bool(may_be_text), doubt)


def _needs_votes(declared: Declared) -> bool:
    """Whether anything about reading the column is left to find."""
    return not declared.categories and declared.kind not in ("category", "boolean", "time")


def find_kinds(
    curator: Curator, declarations: list[Declared], decimal: DecimalMark | None, deviation: float
) -> list[KindVerdict]:
    """A verdict for each column. One that shows no decimal mark follows the others."""
    tallies = np.zeros((len(declarations), len(Vote)))
    for place, declared in enumerate(declarations):
        if _needs_votes(declared):
            tallies[place] = curator.count_texts(place, votes, len(Vote), deviation)
    # A decimal comma that only noise voted for would turn 1.734 into 1734, so it needs more.
    least = np.where(np.arange(len(Vote)) == Vote.COMMA_NUMBER, 5, 3.5)
    tallies[tallies < least * deviation] = 0
    commas, points = tallies[:, [Vote.COMMA_NUMBER, Vote.POINT_NUMBER]].sum(axis=0)
    mark: DecimalMark = "comma" if commas > points else "point"
    return [_verdict(*each, decimal, mark) for each in zip(tallies, declarations, strict=True)]
