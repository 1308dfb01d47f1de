"""The target of `train --epsilon`. Nothing but the private fit may look at the rows."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from splinterjax.cli.classes import class_numbers
from splinterjax.cli.schema import column_names, label_name
from splinterjax.cli.tables import Table
from splinterjax.decoys.runs import Column, Schema
from splinterjax.keys import secret_key
from splinterjax.stats.mixture import Mixture
from splinterjax.stats.private import fit_private_classes, fit_private_mixture

_DELTA = 1e-6


class Privacy(NamedTuple):
    """The options of a private fit, all of them public."""

    epsilon: float
    delta: float
    bounds: list[list[float]] | None
    norm: float | None


def _numbers(text: str) -> list[float]:
    try:
        numbers = [float(part) for part in text.split(",")]
    except ValueError:
        numbers = [np.nan]
    if not np.isfinite(numbers).all():
        raise ValueError(f"--bounds takes numbers, or lists such as 0,-5,0, and not {text!r}.")
    return numbers


def privacy_options(
    epsilon: float | None,
    delta: float | None,
    bounds: tuple[str, str] | None,
    norm: float | None,
    reading_rows: Mapping[str, object],
) -> Privacy | None:
    """Check the options. `reading_rows` holds those that would escape the guarantee, if given."""
    if epsilon is None:
        if (delta, bounds, norm) != (None, None, None):
            raise ValueError("--delta, --bounds and --norm are for a private fit. Give --epsilon.")
        return None
    if refused := [option for option, is_given in reading_rows.items() if is_given]:
        raise ValueError(f"{refused[0]} reads the rows without noise, so --epsilon refuses it.")
    if (bounds is None) == (norm is None):
        raise ValueError(
            "--epsilon needs either --bounds LOW HIGH or --norm R. Choose them from what you know "
            "of the columns, without looking at the rows."
        )
    ends = None if bounds is None else [_numbers(end) for end in bounds]
    return Privacy(epsilon, _DELTA if delta is None else delta, ends, norm)


def fit_private_target(
    table: Table, privacy: Privacy, components: int, covariance: str, classes: list[str] | None
) -> tuple[Mixture, Schema]:
    """The noise comes from a fresh secret key, which is never stored."""
    options: dict[str, Any] = privacy._asdict() | {"covariance": covariance}
    names = column_names(table)
    columns = [Column(name) for name in names]
    if privacy.bounds:
        if any(len(end) not in (1, len(names)) for end in privacy.bounds):
            raise ValueError(f"--bounds must give one number or {len(names)} for each end.")
        lower, upper = options["bounds"] = tuple(np.resize(e, len(names)) for e in privacy.bounds)
        columns = list(map(Column, names, [False] * len(names), lower.tolist(), upper.tolist()))
    if classes is None:
        target = fit_private_mixture(secret_key(), table.values, components, **options)
        return target, Schema(columns)
    assert table.labels is not None
    labels = class_numbers(table.labels, classes)
    fit = fit_private_classes(
        secret_key(), table.values, labels, len(classes), components, **options
    )
    return fit.joint, Schema(columns, label_name(table), np.repeat(classes, components).tolist())
