"""Turning rows of text into a table, a block at a time."""

import functools
import itertools
import re
import reprlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from splinterjax.cli.tables.layout import Row, find_layout, is_empty, take_sample
from splinterjax.cli.tables.numbers import find_decimal, is_numeric, is_vector, to_floats
from splinterjax.cli.tables.table import Choices, Table, assign_roles, counted, folded

_BLOCK_CELLS = 2**13
_BLOCK_ROWS = 128  # many more would wake the garbage collector, which doubles the time
_TOTALS = {"total", "totals", "grand total", "sum", "summe", "gesamt", "totale", "totaal"}


def _entries(vector: str) -> list[str]:
    return vector.replace(",", " ").strip().removeprefix("[").removesuffix("]").split()


def _even_row(row: Row, width: int) -> list[str]:
    """The row's cells, without the empty ones that may follow the last column."""
    line, cells = row
    if len(cells) < width or any(map(str.strip, cells[width:])):
        raise ValueError(f"line {line} has {counted(len(cells), 'cell')}, not {width}.")
    return cells[:width]


class _Numbers:
    """Reads the numeric columns of each block, with one decimal mark for the whole file."""

    def __init__(
        self, names: list[str], first: list[str], decimal: str | None, separator: str
    ) -> None:
        self.decimal, self._columns = decimal, names
        # Only where semicolons part the columns is 1.234 likely to be over a thousand.
        self._doubtful = ".," if separator == ";" else ","
        self._lengths = {c: len(_entries(cell)) for c, cell in enumerate(first) if is_vector(cell)}
        self.names = [
            f"{name}[{entry}]" if c in self._lengths else name
            for c, name in enumerate(names)
            for entry in range(self._lengths.get(c, 1))
        ]

    def read(self, grid: np.ndarray, lines: Sequence[int]) -> np.ndarray:
        cells = self._spread(grid, lines) if self._lengths else grid.ravel().tolist()

        def fault(place: int, problem: str) -> ValueError:
            row, column = divmod(place, len(self.names))
            found = reprlib.repr(cells[place].strip()) if cells[place].strip() else "nothing"
            name = self.names[column]
            return ValueError(f"line {lines[row]} holds {found} in column {name!r}, {problem}")

        if self.decimal is None:
            self.decimal, place = find_decimal(cells, self._doubtful)
            if place is not None:
                raise fault(place, "where the mark may set off thousands. Give --decimal.")
        values = to_floats(cells, self.decimal or "point")
        if not np.isfinite(values).all():
            place = int(np.isfinite(values).argmin())
            if is_numeric(cells[place]) and np.isnan(values[place]):
                raise fault(place, f"but the file's decimal mark is a {self.decimal}.")
            raise fault(place, "where a finite number belongs. Mend it, or --ignore the column.")
        return values.reshape(len(grid), len(self.names))

    def _spread(self, grid: np.ndarray, lines: Sequence[int]) -> list[str]:
        """The cells, with each vector's entries in its place."""
        cells: list[str] = []
        for line, row in zip(lines, grid.tolist(), strict=True):
            for column, cell in enumerate(row):
                entries = _entries(cell) if column in self._lengths else [cell]
                if len(entries) != self._lengths.get(column, 1):
                    raise ValueError(
                        f"line {line} holds {len(entries)} numbers in column "
                        f"{self._columns[column]!r}, not {self._lengths[column]}."
                    )
                cells += entries
        return cells


def _refuse_swallowed_rows(cells: np.ndarray, lines: Sequence[int], numbers: int, by: str) -> None:
    """Two stray quotes make one text of the rows between them, which then holds their numbers."""
    for line, cell in zip(lines, cells.tolist(), strict=True):
        is_long = "\n" in cell or "\r" in cell
        if is_long and sum(map(is_numeric, re.split(f"[\r\n{by}]", cell))) >= max(numbers, 1):
            raise ValueError(f"line {line} opens a quote that takes in the rows below it.")


def _refuse_totals(row: Row, values: np.ndarray) -> None:
    is_called_total = any(folded(cell).rstrip(":") in _TOTALS for cell in row[1])
    if is_called_total and np.isclose(values[:-1].sum(axis=0), values[-1], rtol=1e-3).any():
        raise ValueError(f"line {row[0]} totals the rows above it. Delete that line.")


def read_rows(
    open_rows: Callable[[], Iterator[Row]], choices: Choices, separator: str, notes: list[str]
) -> Table:
    """The table in the rows that `open_rows` gives, each time from the first."""
    sample = take_sample(open_rows())
    layout = find_layout(sample, choices.header)
    if layout.start == len(sample):
        raise ValueError("it has a header, and no rows below it.")
    places, names = np.array(list(layout.names)), list(layout.names.values())
    roles = assign_roles(names, choices, [0] if layout.has_row_names else [])
    width, numeric = places[-1] + 1, places[roles.numeric]
    first = _even_row(sample[layout.start], width)
    numbers = _Numbers(
        [names[c] for c in roles.numeric], [first[c] for c in numeric], choices.decimal, separator
    )
    kept: dict[int, list[str]] = {c: [] for c in (*roles.texts, roles.label) if c is not None}
    blank, others = np.setdiff1d(np.arange(width), places), np.setdiff1d(places, numeric)

    top = layout.header_line or sample[layout.start][0]
    rows = itertools.dropwhile(lambda row: row[0] < top + bool(layout.header_line), open_rows())
    blocks, empty_rows = [], 0
    length = min(1 + _BLOCK_CELLS // max(width, len(numbers.names)), _BLOCK_ROWS)
    while block := list(itertools.islice(rows, length)):
        # Most rows have the right width and start with a filled cell, which is quick to see.
        if not all(len(cells) == width and cells[0].strip() for _, cells in block):
            empty_rows += sum(is_empty(cells) for _, cells in block)
            block = [(row[0], _even_row(row, width)) for row in block if not is_empty(row[1])]
        if not block:
            continue
        (lines, rows_of_cells), last = zip(*block, strict=True), block[-1]
        grid = np.fromiter(itertools.chain(*rows_of_cells), object).reshape(len(block), width)
        for line, stray in zip(lines, grid[:, blank] if blank.size else (), strict=False):
            if any(map(str.strip, stray)):
                raise ValueError(f"line {line} fills a column that is empty above, with no name.")
        for place in others if separator else ():
            _refuse_swallowed_rows(grid[:, place], lines, len(numeric), separator)
        blocks.append(numbers.read(grid[:, numeric], lines))
        for column, cells in kept.items():
            cells += grid[:, places[column]].tolist()
    values = np.concatenate(blocks)
    _refuse_totals(last, values)

    notes = [f"header on line {top}" if layout.header_line else "no header", *notes, *roles.notes]
    notes += ["decimal commas"] if numbers.decimal == "comma" else []
    notes += [f"skipped {counted(top - 1, 'line')} above the table"] if top > 1 else []
    notes += [f"skipped {counted(empty_rows, 'empty row')}"] if empty_rows else []
    texts = [np.array(kept[column], object) for column in roles.texts]
    labels, label_name = None, None
    if roles.label is not None:
        labels = np.array(list(map(functools.cache(folded), kept[roles.label])))
        label_name = names[roles.label]
    return Table(values, numbers.names, labels, label_name, texts, notes, bool(layout.header_line))
