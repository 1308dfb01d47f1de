"""The stages of a table's private fit. They see only the curator's noisy answers."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import pyarrow as pa
from jax import Array

from splinterjax.core.names import listed
from splinterjax.decoys.runs.progress import Progress, Report
from splinterjax.tables.columns.column import Column
from splinterjax.tables.columns.declared import Declared, declarations
from splinterjax.tables.columns.kinds import find_kinds
from splinterjax.tables.columns.spread import Count, pooled
from splinterjax.tables.columns.survey import Survey, Surveyed, searches
from splinterjax.tables.decoy import TableDecoy
from splinterjax.tables.files.spelling import DecimalMark
from splinterjax.tables.measurements import Measurements
from splinterjax.tables.plan import COUNT_SHARES, FitPlan
from splinterjax.tables.privacy.curator import Curator
from splinterjax.tables.start import starting_logits
from splinterjax.tables.target import GaussianTarget, continuous_places, scale_of, scores
from splinterjax.tables.training import Problem, train

_MOST_COLUMNS = 256
# The early rounds only choose tables, for which a small mixture will do.
_EARLY_COMPONENTS, _EARLY_STEPS, _FINAL_STEPS = 1024, 60, 100


def _count_rows(curator: Curator) -> float:
    """The noisy count of rows. A small table is counted again, with less noise."""
    counts = []
    for share in COUNT_SHARES:
        deviation = (share * curator.accountant.total) ** -0.5
        counts.append(Count(curator.count_rows(deviation), deviation))
        if counts[0].count > 30 * deviation:
            break
    return max(pooled(counts).count, 1)


def _fit_target(
    curator: Curator, columns: Sequence[Column], plan: FitPlan
) -> GaussianTarget | None:
    places = continuous_places(columns)
    if len(places) < 2:
        return None
    scales = np.array([scale_of(columns[place]) for place in places])
    signal = curator.accountant.left * plan.target_share(len(places))
    judges = {j: partial(scores, scale=scale) for j, scale in zip(places, scales, strict=True)}
    components = plan.target_components(len(places), signal)
    mixture = curator.fit_target(judges, plan.target_chance, components, signal)
    moments = mixture.weights, mixture.means, mixture.covariances
    return GaussianTarget(np.array(places), scales, *(np.asarray(each, float) for each in moments))


def _train(
    curator: Curator,
    surveyed: Sequence[Surveyed],
    target: GaussianTarget | None,
    plan: FitPlan,
    progress: Report,
) -> np.ndarray:
    """The probabilities of the final mixture, after rounds of measuring tables and training."""
    columns = [each.column for each in surveyed]
    measured = Measurements(curator, surveyed, plan.rows, plan.most_triples)
    bins, pull = measured.membership.shape[1], np.float32(plan.pull)
    generator = curator.accountant.generator()
    logits = start = starting_logits(generator, columns, target, (bins, _EARLY_COMPONENTS))
    probabilities = np.exp(start)
    tables = probabilities @ probabilities.T / _EARLY_COMPONENTS
    for rounds_left in range(plan.rounds, 0, -1):
        progress(Progress("Training on noisy tables", plan.rounds - rounds_left, plan.rounds))
        is_last = rounds_left == 1
        signal = curator.accountant.left * (1 - 1e-9) / rounds_left
        has_triples = is_last and plan.most_triples > 0
        measured.measure(probabilities, tables, plan.tables_a_round, signal, has_triples)
        if is_last:
            shape = bins, plan.components(bins)
            logits = start = starting_logits(generator, columns, target, shape)
        triples = measured.triples if has_triples else None
        problem = Problem(measured.membership, start, pull, measured.pairs, triples)
        logits, *model = train(logits, problem, np.int32(_FINAL_STEPS if is_last else _EARLY_STEPS))
        probabilities, tables = jax.device_get(model)
    return probabilities[: int(measured.membership.sum())]


def _too_few_rows(plan: FitPlan) -> list[str]:
    if plan.rows >= plan.rows_wanted:
        return []
    wanted = float(f"{plan.rows_wanted:.2g}")
    return [
        f"The table has too few rows for this epsilon: it needs about {wanted:,.0f}, or noise "
        "hides most of it. Leave out columns, declare what is public about them, or raise epsilon."
    ]


class Found(NamedTuple):
    """What the survey of the columns leaves for the rest of the fit."""

    curator: Curator
    plan: FitPlan
    surveyed: list[Surveyed]
    warnings: tuple[str, ...]


def survey_cells(
    key: Array,
    cells: pa.Table,
    epsilon: float,
    delta: float,
    declared: list[Declared],
    decimal: DecimalMark | None,
) -> Found:
    """Hand the cells to a curator, and find the columns."""
    options, mark = repr((declared, decimal)), decimal or "point"
    curator = Curator(key, cells, mark, epsilon, delta, searches(declared), options)
    plan = FitPlan(_count_rows(curator), len(declared), curator.accountant.total)
    verdicts = find_kinds(curator, declared, decimal, plan.vote_deviation)
    surveyed = Survey(curator, plan, verdicts, declared).columns()
    doubts = []
    for (column, _), verdict in zip(surveyed, verdicts, strict=True):
        name = listed([column.name])
        if column.is_ordered and verdict.doubt:
            doubts.append(f"In {name}, {verdict.doubt}, since no cell tells.")
        if column.is_ordered and verdict.may_be_text and column.missing > plan.rows / 10:
            doubts.append(f"In {name}, text that is not a {column.kind} was read as missing.")
    return Found(curator, plan, surveyed, (*doubts, *_too_few_rows(plan)))


def fit_surveyed(found: Found, progress: Report) -> TableDecoy:
    """Spend the rest of the budget on how the columns go together."""
    curator, plan, surveyed, warnings = found
    columns, accountant = tuple(each.column for each in surveyed), curator.accountant
    progress(Progress("Fitting the Gaussian target", 0, 1))
    target = _fit_target(curator, columns, plan)
    probabilities = _train(curator, surveyed, target, plan, progress)
    guarantee = accountant.epsilon, accountant.delta
    return TableDecoy(columns, probabilities, target, int(plan.rows), *guarantee, warnings)


def fit_cells(
    key: Array,
    cells: pa.Table,
    epsilon: float,
    delta: float,
    columns: Mapping[str, Any] | None,
    decimal: DecimalMark | None,
    progress: Report,
) -> TableDecoy:
    """`fit_table`, for cells that `read_private` has already read."""
    if cells.num_columns > _MOST_COLUMNS:
        raise ValueError(
            f"The table has {cells.num_columns:,} columns, and a decoy can hold {_MOST_COLUMNS}. "
            "Leave some out. For vectors, such as embeddings, fit a private mixture."
        )
    declared = declarations(columns, cells.column_names)
    progress(Progress("Finding the columns", 0, len(declared)))
    found = survey_cells(key, cells, float(epsilon), float(delta), declared, decimal)
    return fit_surveyed(found, progress)
