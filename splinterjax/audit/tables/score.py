"""Comparing synthetic rows with the real ones."""

from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from splinterjax.audit.tables import marginals, models
from splinterjax.audit.tables.report import Measures, TableReport
from splinterjax.audit.tables.scales import Scale, as_unwritten, find_scale, on_scale
from splinterjax.core.names import find_column, folded, listed
from splinterjax.tables.files import read_columns

_PICTURED_ROWS = 20_000


def _read(source: Any, role: str, known: Collection[str] = ()) -> dict[str, pa.ChunkedArray]:
    """The columns by name. A name that is `known` in another letter case is spelled as there."""
    table = read_columns(source)
    if not len(table):
        raise ValueError(f"The {role} table has no rows.")
    names = pc.utf8_trim_whitespace(as_unwritten(pa.array(table.column_names))).to_pylist()
    respelled = {folded(name): name for name in known if name not in names}
    names = [name if name in known else respelled.get(folded(name), name) for name in names]
    return dict(zip(names, table.columns, strict=True))


def _shuffled(table: dict[str, pa.ChunkedArray], scales: list[Scale], seed: int) -> np.ndarray:
    """The rows as numbers. Tables of one length get one order, so a copy cannot be detected."""
    if missing := [scale.name for scale in scales if scale.name not in table]:
        raise ValueError(f"The held-out table lacks the columns {listed(missing)}.")
    rows = np.array([on_scale(table[scale.name], scale) for scale in scales])
    return rows[:, np.random.default_rng(seed).permutation(rows.shape[1])].T


def _worst_first(errors: dict[Any, list[float]]) -> dict[Any, float]:
    return dict(sorted(((key, pair[0]) for key, pair in errors.items()), key=lambda each: -each[1]))


def score_table(
    real: Any, synthetic: Any, label: str | None = None, *, held_out: Any = None, seed: int = 0
) -> TableReport:
    """Measure how well synthetic rows stand in for a table.

    Columns are matched by name, in any letter case. Numbers, dates and times are cut near the real
    column's deciles, and missing cells have a bin of their own. The report names the columns that
    it leaves out: those that are empty or hold IDs in the real table, and those that only one has.

    Args:
        real: A path, a pandas or Polars frame, an Arrow table or a dict of columns.
        synthetic: The rows to judge, in any of those forms.
        label: A column for XGBoost to predict from the others, by name or position.
        held_out: Real rows that the synthetic ones were not made from, on which prediction and
            detection are tested. By default they are tested on part of `real`.
        seed: Settles which rows train and test each model.

    Returns:
        A report for the owner of the real rows alone, since it adds no noise.

    Raises:
        ValueError: If a table has no rows, or no column or not the label can be compared.

    >>> real = {"age": [30, 40, 50, 60], "town": ["Bern", "Bern", "Oslo", "Oslo"]}
    >>> report = score_table(real, real | {"town": ["Bern", "Oslo", "Bern", "Oslo"]})
    >>> report.synthetic.one_way, report.pairs
    (0.0, {('age', 'town'): 0.5})
    """
    real = _read(real, "real")
    synthetic = _read(synthetic, "synthetic", real)
    found = {
        name: find_scale(name, column) if name in synthetic else "only in the real table"
        for name, column in real.items()
    }
    found |= {name: "only in the synthetic table" for name in synthetic if name not in real}
    scales = [scale for scale in found.values() if isinstance(scale, Scale)]
    left_out = {name: reason for name, reason in found.items() if isinstance(reason, str)}
    if not scales:
        reasons = [f"{name} ({reason})" for name, reason in left_out.items()]
        raise ValueError(f"No column can be compared: {listed(reasons)}.")
    names = [scale.name for scale in scales]
    if label is not None:
        try:
            label = list(real)[find_column(str(label), list(real))]
        except ValueError as error:
            raise ValueError(f"Cannot find the label in the real table: {error}") from None
        if label in left_out or len(scales) == 1:
            reason = left_out.get(label, "it is the only column")
            raise ValueError(f"Cannot predict {label!r}: {reason}.")

    rng = np.random.default_rng(seed)
    rows, fakes = _shuffled(real, scales, seed), _shuffled(synthetic, scales, seed)
    others = fakes, rows[rng.integers(len(rows), size=len(fakes))]
    edges = [marginals.find_edges(rows[:, c], scale) for c, scale in enumerate(scales)]
    binned, *binned_others = (marginals.bin_rows(each, edges) for each in (rows, *others))
    errors = [
        {
            tuple(names[c] for c in columns): marginals.table_errors(binned, binned_others, columns)
            for columns in marginals.column_sets(len(scales), way, rng)
        }
        for way in (1, 2, 3)
    ]
    means = {
        scale.name: [marginals.mean_error(rows[:, c], other[:, c]) for other in others]
        for c, scale in enumerate(scales)
        if scale.kind != "category"
    }
    means = {name: pair for name, pair in means.items() if np.isfinite(pair).all()}
    figures = [
        np.mean(list(way.values()), axis=0).tolist() if way else [None] * 2 for way in errors
    ]
    figures.append(np.max(list(means.values()), axis=0).tolist() if means else [None] * 2)

    unseen = None
    if held_out is not None:
        unseen = _shuffled(_read(held_out, "held-out", real), scales, seed)
    metric = None
    predictions: list[float | None] = [None, None]
    if label is not None:
        place = names.index(label)
        answers = np.unique(rows[:, place])
        is_class = scales[place].kind == "category" or np.isfinite(answers).sum() == 2
        test, seen = np.split(rows, [len(rows) // 5]) if unseen is None else (unseen, rows)
        metric = "AUC" if is_class else "R²"
        predictions = [models.prediction(x, test, scales, place, is_class) for x in (fakes, seen)]
    halves = np.array_split(rows, 2) if unseen is None else (unseen, rows)
    detections = [
        models.detection(rows if unseen is None else unseen, fakes, scales),
        models.detection(halves[0], halves[1], scales),
    ]
    measures = [Measures(*side) for side in zip(*figures, predictions, detections, strict=True)]
    return TableReport(
        synthetic=measures[0],
        real=measures[1],
        columns={name: error for (name,), error in _worst_first(errors[0]).items()},
        pairs=_worst_first(errors[1]),
        means=_worst_first(means),
        label=label,
        metric=metric,
        left_out=left_out,
        rows=(len(rows), len(fakes)),
        _picture=(rows[:_PICTURED_ROWS].copy(), fakes[:_PICTURED_ROWS].copy(), scales),
    )
