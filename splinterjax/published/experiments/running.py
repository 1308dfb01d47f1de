"""Choosing the experiments and their data, and running them in turn."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from splinterjax.core.checks import require_choice, require_count
from splinterjax.keys import secret_key
from splinterjax.published.experiments import decoys, leaks
from splinterjax.published.experiments.data import DATA_SETS, UCI, read_data_set

_ON_DATA = {
    "accuracy": decoys.accuracy,
    "divergence": decoys.divergence,
    "recipes": decoys.recipes,
    "labels": decoys.labels,
}
_WITHOUT_DATA = {"portrait": leaks.portrait, "recovered": leaks.recovered}
PARTS = (*_ON_DATA, *_WITHOUT_DATA)


class Result(NamedTuple):
    """What one experiment found. It prints as a Markdown table.

    Attributes:
        name: The experiment's name, which is one of `PARTS`.
        table: One dictionary for each row, from the columns' names to their values.
        figure: A Matplotlib figure, if the experiment has one.
    """

    name: str
    table: list[dict[str, Any]]
    figure: Any

    def __str__(self) -> str:
        def cell(value: Any) -> str:
            if value is None:
                return ""
            return f"{value:.3g}" if isinstance(value, float) else str(value)

        names = list(self.table[0])
        lines = [names, ["---"] * len(names), *(map(cell, row.values()) for row in self.table)]
        return "\n".join([f"## {self.name}\n", *(f"| {' | '.join(line)} |" for line in lines)])


def reproduce(
    data: str | os.PathLike = "data",
    *,
    parts: Sequence[str] = PARTS,
    sets: Sequence[str] = tuple(DATA_SETS),
    seed: int = 0,
    mirror: str = UCI,
) -> Iterator[Result]:
    """Run the paper's experiments, one at a time. This needs the `paper` extra.

    Args:
        data: The folder of the data sets. Any that are needed and missing are downloaded into it.
        parts: Which of `PARTS` to run. "portrait" and "recovered" need no data set.
        sets: Which of "EEG", "Avila" and "Skin" to use.
        seed: The seed of every random choice.
        mirror: The address from which the data sets' archives are downloaded.

    Yields:
        Each experiment's table and figure, as it finishes.

    Raises:
        ValueError: If a data set cannot be downloaded, or does not match its checksum.
    """
    for part in parts:
        require_choice(part, "parts", PARTS)
    for name in sets or [""]:
        require_choice(name, "sets", DATA_SETS)
    key = secret_key(np.random.default_rng(require_count(seed, "seed", 0)).bytes(32))
    needed = sets if _ON_DATA.keys() & parts else ()
    tables = {name: read_data_set(DATA_SETS[name], Path(data), mirror) for name in needed}
    cases = [decoys.FittedSet(name, *table, seed) for name, table in tables.items()]
    for part in parts:
        table, figure = _ON_DATA[part](cases) if part in _ON_DATA else _WITHOUT_DATA[part](key)
        yield Result(part, table, figure)
