"""`fit_table`: a decoy of any table, with differential privacy."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from jax import Array

from splinterjax.core.checks import require_choice
from splinterjax.decoys.runs.progress import Report
from splinterjax.keys import require_secret_key
from splinterjax.stats.private.mechanism import signal_for
from splinterjax.tables.decoy import TableDecoy


class TableWarning(UserWarning):
    """A table was too small for its ε, could be read in two ways, or lost many cells."""


def fit_table(
    secret_key: Array,
    table: Any,
    epsilon: float = 1.0,
    delta: float = 1e-6,
    columns: Mapping[str, Mapping[str, Any]] | None = None,
    *,
    ignore: Sequence[str] = (),
    header: bool | None = None,
    skip: int = 0,
    decimal: Literal["point", "comma"] | None = None,
    encoding: str | None = None,
    progress: Report | None = None,
) -> TableDecoy:
    """Fit a decoy that may be published: it is (ε, δ)-differentially private for each row.

    Only the columns' names and what `columns` declares are public. Kinds, categories, ranges and
    common values are found from noisy counts. No cell is an error: a bad one becomes missing.

    Args:
        secret_key: A fresh `sj.secret_key()`. It makes the noise, so never store or publish it.
        table: A pandas or Polars frame, an Arrow table, a dict of columns, or a file's path.
        epsilon: A smaller one hides each row better. Each further fit spends it again.
        delta: The chance that the guarantee fails. Keep it below one over the number of rows.
        columns: What is public about any of the columns, by name, which then costs no budget.
            Each may have `categories`, `bounds`, `whole`, `decimals`, `day_first` and `kind`.
            None of it may come from looking at the rows.
        ignore: Columns to leave out, by name or position.
        header: Whether a file's first line holds the names. By default it does, unless it looks
            like a title or a row, which is an error.
        skip: How many lines above a file's header to pass over.
        decimal: The decimal mark, "point" or "comma". By default noisy votes choose it.
        encoding: That of a text file with no byte-order mark. The default is UTF-8.
        progress: Called with a `Progress` at the start of each stage.

    Returns:
        The decoy, whose `sample` draws rows.

    Raises:
        ValueError: If an option, a declaration or the header is wrong, or if there are more than
            256 columns.

    >>> rng = np.random.default_rng(0)
    >>> table = {"age": rng.integers(18, 80, 5000), "town": rng.choice(["Bath", "York"], 5000)}
    >>> decoy = sj.fit_table(sj.secret_key(), table, columns={"age": {"bounds": [0, 120]}})
    >>> decoy.sample(jax.random.key(0), 100).column_names
    ['age', 'town']
    """
    # These load Arrow, which programs that fit no table need not wait for.
    from splinterjax.tables.files import read_private
    from splinterjax.tables.stages import fit_cells

    key = require_secret_key(secret_key, "secret_key")
    signal_for(epsilon, delta)
    mark = decimal or "point"
    require_choice(mark, "decimal", ("point", "comma"))
    cells = read_private(
        table, header=header, skip=skip, encoding=encoding, ignore=ignore, decimal=mark
    ).cells
    decoy = fit_cells(key, cells, epsilon, delta, columns, decimal, progress or (lambda _: None))
    for warning in decoy.warnings:
        warnings.warn(warning, TableWarning, stacklevel=2)
    return decoy
