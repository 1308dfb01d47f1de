"""The steps of a table's private fit. They see only the curator's noisy answers."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial

import jax
import numpy as np
import pyarrow as pa
from jax import Array

from splinterjax.core.names import listed
from splinterjax.decoys.runs.progress import Progress, Report
from splinterjax.tables.columns.column import Column
from splinterjax.tables.columns.declared import Declared
from splinterjax.tables.columns.kinds import find_kinds
from splinterjax.tables.columns.survey import Survey, Surveyed, searches
from splinterjax.tables.decoy import TableDecoy
from splinterjax.tables.files.numbers import Decimal
from splinterjax.tables.measurements import Measurements
from splinterjax.tables.plan import COUNT_SHARE, Plan
from splinterjax.tables.privacy.curator import Curator
from splinterjax.tables.start import starting_logits
from splinterjax.tables.target import GaussianTarget, continuous_places, scale_of, scores
from splinterjax.tables.training import Problem, train

# The early rounds only choose tables, for which a small mixture will do.
_EARLY_COMPONENTS, _EARLY_STEPS, _FINAL_STEPS = 1024, 60, 100


def _fit_target(curator: Curator, columns: Sequence[Column], plan: Plan) -> GaussianTarget | None:
    places = continuous_places(columns)
    if len(places) < 2:
        return None
    scales = np.array([scale_of(columns[place]) for place in places])
    signal = curator.accountant.left * plan.target_share(len(places))
    judges = {j: partial(scores, scale=scale) for j, scale in zip(places, scales, strict=True)}
    mixture = curator.fit_target(judges, plan.target_components(len(places), signal), signal)
    moments = mixture.weights, mixture.means, mixture.covariances
    return GaussianTarget(np.array(places), scales, *(np.asarray(each, float) for each in moments))


def _train(
    curator: Curator,
    surveyed: Sequence[Surveyed],
    target: GaussianTarget | None,
    plan: Plan,
    begin: Callable[[str], None],
) -> np.ndarray:
    """The probabilities of the final mixture, after rounds of measuring tables and training."""
    columns = [each.column for each in surveyed]
    measured = Measurements(curator, surveyed, plan.rows, plan.most_triples)
    bins, pull = measured.membership.shape[1], np.float32(plan.pull)
    generator = np.random.default_rng(list(curator.accountant.secret_bytes(16)))
    logits = start = starting_logits(generator, columns, target, (bins, _EARLY_COMPONENTS))
    probabilities = np.exp(start)
    tables = probabilities @ probabilities.T / _EARLY_COMPONENTS
    for rounds_left in range(plan.rounds, 0, -1):
        begin("Training on noisy tables")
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


def _too_few_rows(plan: Plan) -> list[str]:
    if plan.rows >= plan.rows_wanted:
        return []
    wanted = float(f"{plan.rows_wanted:.2g}")
    return [
        f"The table has too few rows for this epsilon: it needs about {wanted:,.0f}, or noise "
        "hides most of it. Leave out columns, declare what is public about them, or raise epsilon."
    ]


def fit_cells(
    key: Array,
    cells: pa.Table,
    epsilon: float,
    delta: float,
    declarations: list[Declared],
    decimal: Decimal | None,
    progress: Report,
) -> TableDecoy:
    """`fit_table`, for a table that has been read and options that have been checked."""
    options = repr((declarations, decimal))
    curator = Curator(
        key, cells, decimal or "point", epsilon, delta, searches(declarations), options
    )
    signal = curator.accountant.total
    rows = max(curator.count_rows((COUNT_SHARE * signal) ** -0.5), 1)
    plan = Plan(rows, len(declarations), signal)
    done = itertools.count()

    def begin(stage: str) -> None:
        progress(Progress(stage, next(done), 2 + plan.rounds))

    begin("Finding the columns")
    verdicts = find_kinds(curator, declarations, decimal, plan.vote_deviation)
    surveyed = Survey(curator, plan, verdicts, declarations).columns()
    columns = tuple(each.column for each in surveyed)
    begin("Fitting the Gaussian target")
    target = _fit_target(curator, columns, plan)
    probabilities = _train(curator, surveyed, target, plan, begin)
    doubts = [
        f"In {listed([column.name])}, {verdict.doubt}, since no cell tells."
        for column, verdict in zip(columns, verdicts, strict=True)
        if verdict.doubt and column.is_ordered
    ]
    warnings = (*doubts, *_too_few_rows(plan))
    return TableDecoy(columns, probabilities, target, int(rows), epsilon, delta, warnings)
