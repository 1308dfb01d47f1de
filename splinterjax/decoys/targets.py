"""Fitting a target to a table of numbers, plainly or with differential privacy."""

import contextlib
import hashlib
import math
import os
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax import Array

from splinterjax.core.arrays import as_host_array
from splinterjax.core.checks import require_count, require_finite_rows
from splinterjax.core.names import folded
from splinterjax.decoys.guard import Fitter
from splinterjax.decoys.runs.costs import require_working_memory
from splinterjax.decoys.runs.folder import RunFolder, locked
from splinterjax.decoys.runs.hosts import gathered, on_first_host
from splinterjax.decoys.runs.progress import Report
from splinterjax.decoys.schema import (
    Schema,
    Target,
    TargetColumn,
    numbered_names,
    observed_columns,
    row_slices,
    with_schema,
)
from splinterjax.decoys.storage import restore, to_tensors
from splinterjax.keys import require_key
from splinterjax.stats.em.columns import ColumnError
from splinterjax.stats.faults import require_rows
from splinterjax.stats.private import fit_private_classes

DELTA = 1e-6
_LEAST_HELD_OUT, _MOST_HELD_OUT = 50, 1000


class _Table(NamedTuple):
    """Rows with their names. `labels` are positions in `classes`, or -1 for any other label."""

    rows: np.ndarray
    names: list[str]
    labels: np.ndarray | None
    classes: list[str] | None
    label_name: str | None


def rows_to_hold_out(rows: int, seed: int) -> np.ndarray:
    """Rows on which to test draws: a tenth, up to a thousand, or none of a small table."""
    count = min(rows // 10, _MOST_HELD_OUT) if rows >= 10 * _LEAST_HELD_OUT else 0
    return np.sort(np.random.default_rng(seed).choice(rows, count, replace=False))


def _identity(label: object) -> float | str:
    """The label 1 is the class 1.0 and the class "true", and "Cat" is "cat"."""
    text = folded(str(label))
    with contextlib.suppress(ValueError):
        if math.isfinite(number := float({"true": "1", "false": "0"}.get(text, text))):
            return number
    return text


def _numbered(labels: Any, classes: Any, rows: int) -> tuple[np.ndarray, list[str]]:
    given = as_host_array(labels, "labels")
    if given.shape != (rows,):
        raise ValueError(f"`labels` must have shape ({rows},), one a row, not {given.shape}.")
    texts = list(map(str, given))
    if classes is None:
        distinct, numbers = np.unique(texts, return_inverse=True)
        return numbers, distinct.tolist()
    positions = {_identity(name): position for position, name in enumerate(classes)}
    if not positions or len(positions) < len(classes):
        raise ValueError("The classes must each be listed once, in any letter case.")
    found = {text: positions.get(_identity(text), -1) for text in set(texts)}
    return np.array([found[text] for text in texts], int), list(map(str, classes))


def _as_table(rows: Any, names: Any, labels: Any, classes: Any, label_name: str) -> _Table:
    values = np.asarray(require_rows(gathered(rows), "rows", may_be_empty=True))
    values = values[:, None] if values.ndim == 1 else values
    if names is None:
        own = list(getattr(rows, "column_names", getattr(rows, "columns", [None])))
        names = own if all(isinstance(x, str) for x in own) else numbered_names(values.shape[1])
    if len(names := list(map(str, names))) != values.shape[1]:
        raise ValueError(f"`names` must name {values.shape[1]} columns, not {len(names)}.")
    if labels is None:
        if classes is not None:
            raise ValueError("`classes` lists the values of `labels`; pass `labels` too.")
        return _Table(values, names, None, None, None)
    return _Table(values, names, *_numbered(gathered(labels), classes, len(values)), label_name)


def _held_out_rows(held_out: Any, rows: int) -> np.ndarray:
    """A mask would pass for the positions 0 and 1, and its rows would be fitted."""
    held = as_host_array(held_out, "held_out")
    if held.size and (held.dtype.kind not in "iu" or held.min() < -rows or held.max() >= rows):
        raise ValueError(
            f"`held_out` must hold positions among {rows:,} rows. For a mask, use np.flatnonzero."
        )
    return held.astype(int)


def _fit_plainly(fitter: Fitter, table: _Table, count: int | None, held_out: Any) -> Target:
    rows, offered, owners = table.rows, np.ones(len(table.rows), bool), None
    if count and count > len(rows):
        raise ValueError(f"A table of {len(rows):,} rows cannot fit {count:,} components.")
    if not all(np.isfinite(rows[block]).all() for block in row_slices(*rows.shape)):
        require_finite_rows(rows, "rows")
    offered[held_out] = False
    if table.labels is None or table.classes is None:
        fit = fitter.fit(rows, offered, count)
    else:
        fit, places = fitter.fit_classes(rows, offered, count, table.labels)
        owners = tuple(table.classes[place] for place in places)
    columns = tuple(observed_columns(rows, fit.used, table.names))
    return with_schema(fit.mixture, Schema(columns, table.label_name, owners, int(fit.used.sum())))


def _fit_privately(key: Array, table: _Table, count: int, options: dict[str, Any]) -> Target:
    """Nothing but the private fit may look at the rows, and no row may raise an error."""
    is_finite = np.isfinite(table.rows).all(axis=1)
    labels = np.where(is_finite, 0 if table.labels is None else table.labels, -1)
    rows = table.rows if is_finite.all() else np.where(is_finite[:, None], table.rows, 0)
    fit = fit_private_classes(key, rows, labels, len(table.classes or [None]), count, **options)
    bounds: Any = (None, None) if options["bounds"] is None else map(np.float64, options["bounds"])
    lower, upper = (np.broadcast_to(end, len(table.names)).tolist() for end in bounds)
    columns = (TargetColumn(name, False, lower[j], upper[j]) for j, name in enumerate(table.names))
    owners = None if table.classes is None else tuple(np.repeat(table.classes, count).tolist())
    schema = Schema(tuple(columns), table.label_name, owners, epsilon=float(options["epsilon"]))
    return with_schema(fit.mixtures[0] if table.classes is None else fit.joint, schema)


def _digest(key: Array, table: _Table, held_out: Any) -> str:
    """What decides a plain fit, beside its options."""
    digest = hashlib.sha256(repr((table.rows.shape, table.names, table.label_name)).encode())
    labels = () if table.labels is None else table.labels
    for array in (jax.random.key_data(key), held_out, labels):
        digest.update(np.asarray(array).tobytes())
    for block in row_slices(*table.rows.shape):
        digest.update(table.rows[block].tobytes())
    return digest.hexdigest()


def _require_private_options(count: int | None, labels: Any, classes: Any, held_out: Any) -> None:
    if count is None:
        raise ValueError('"auto" reads the rows without noise. With `epsilon`, give `components`.')
    if labels is not None and classes is None:
        raise ValueError("The list of classes is public. With `epsilon`, give `classes`.")
    if len(held_out):
        raise ValueError("Held-out rows get no privacy. With `epsilon`, leave out `held_out`.")


def fit_target(
    key: Array,
    rows: Any,
    components: int | Literal["auto"] = "auto",
    *,
    covariance: str = "full",
    names: Sequence[str] | None = None,
    labels: Any = None,
    classes: Sequence[Any] | None = None,
    label_name: str = "label",
    held_out: Sequence[int] | np.ndarray = (),
    epsilon: float | None = None,
    delta: float = DELTA,
    bounds: Any = None,
    norm: float | None = None,
    folder: str | os.PathLike | RunFolder | None = None,
    progress: Report | None = None,
) -> Target:
    """Fit a target to a table of numbers, as `splinterjax train` does.

    Without `epsilon`, every component rests on ten rows or more. A row is left out if it would have
    a component to itself, or make much of one's variance. That is no guarantee of privacy: only a
    target that is fitted with `epsilon` may be published.

    After `jax.distributed.initialize`, call it in every process. The first one fits its own `rows`,
    and all get its target.

    Args:
        key: A random key. With `epsilon` it must be a fresh `secret_key()`.
        rows: Numbers of shape (n, dim): an array, a memory map, a data frame or an Arrow table.
        components: The most components of the target, or of each class. "auto" chooses up to 32
            by BIC.
        covariance: "full", "diag", "tied" or "spherical", as in `fit_mixture`.
        names: The columns' names, if `rows` has none of its own.
        labels: A label for each row. Each class then gets its own components, and draws get labels.
        classes: The labels to fit, which match in any letter case, or by value if they are numbers.
            By default, each distinct label that has twenty rows or more is a class.
        label_name: The name of the column of labels in draws.
        held_out: The positions of rows not to fit, on which you can then test draws.
        epsilon: Fit with (ε, δ)-differential privacy, as `fit_private_mixture` does. `components`,
            the names and any `classes` are then public. A row that is not finite is dropped.
        delta: The δ beside `epsilon`.
        bounds: With `epsilon`, the public `(lower, upper)` to which rows and draws are clipped.
        norm: With `epsilon`, a public length to which rows are clipped, in place of `bounds`.
        folder: A run's folder, for checkpoints and for the target. The same call then goes on after
            an interruption. Once a private target is stored there, it is returned whatever `rows`
            holds, so that ε is spent only once.
        progress: A function that is called with a `Progress` as EM goes on.

    Returns:
        A mixture whose `schema` holds the columns' names and ranges, for `train_decoys`.

    Raises:
        ValueError: If there are too few rows, if no decoy of such a target could fit in memory, or
            if `folder` is in use or holds another fit.

    >>> rows = np.random.default_rng(0).normal(size=(600, 2))
    >>> target = sj.fit_target(jax.random.key(0), rows, 2, names=["x", "y"])
    >>> target.components, target.schema.rows, target.schema.columns[0].upper
    (2, 600, 3.0)
    """
    if isinstance(components, str) and components != "auto":
        raise ValueError(f'`components` must be a count or "auto", not {components!r}.')
    count = None if components == "auto" else require_count(components, "components")
    key, privacy = require_key(key), {"epsilon": epsilon, "delta": delta, "norm": norm}
    if epsilon is not None:
        _require_private_options(count, labels, classes, held_out)
    elif bounds is not None or norm is not None:
        raise ValueError("`bounds` and `norm` are for a private fit; pass `epsilon` too.")
    table = _as_table(rows, names, labels, classes, label_name)
    held_out = _held_out_rows(held_out, len(table.rows))

    def options() -> dict[str, Any]:
        chosen = {"components": count or "auto", "classes": table.classes}
        chosen |= {"covariance": None if covariance == "full" else covariance}
        if epsilon is None:
            return chosen | {"data_sha256": _digest(key, table, held_out), "epsilon": None}
        # A checksum of a private table would tell it from its neighbours.
        ends = None if bounds is None else [np.ravel(end).astype(float).tolist() for end in bounds]
        numbers = {name: None if x is None else float(x) for name, x in privacy.items()}
        return chosen | numbers | {"bounds": ends, "names": table.names}

    def fit(opened: RunFolder | None) -> Target:
        fitter, total = Fitter(key, covariance, opened, progress), len(table.classes or [None])
        require_working_memory(fitter.size((count or 1) * total, len(table.names)))
        if epsilon is not None and count:
            given = privacy | {"bounds": bounds, "covariance": covariance}
            return _fit_privately(key, table, count, given)
        try:
            return _fit_plainly(fitter, table, count, held_out)
        except ColumnError as error:
            raise ValueError(f"Column {table.names[error.column]!r} {error.cause}") from None

    def stored_or_fitted(opened: RunFolder | None) -> dict[str, Any]:
        if opened and opened is not folder:  # whoever passes an open folder has claimed it
            opened.claim_for_target(options())
        if (target := opened.target() if opened else None) is None:
            target = fit(opened)
            if opened:
                opened.save_target(target)
        return to_tensors(target)[1]

    on_first_host(dict)  # processes must first meet promptly, and a fit can take long
    with contextlib.nullcontext() if folder is None else locked(folder) as opened:
        return restore("The target", "target", on_first_host(lambda: stored_or_fitted(opened)))
