"""What a run stores about a table's columns, so that draws can look like its rows."""

import numpy as np

from splinterjax.cli.tables import Table
from splinterjax.cli.targets import LEAST_ROWS, blocks
from splinterjax.decoys.runs import Column


def column_names(table: Table) -> list[str]:
    """The table's own names. Bare positions would pass for a row of data."""
    return table.names if table.has_names else [f"column_{name}" for name in table.names]


def label_name(table: Table) -> str | None:
    """The name under which draws get their labels."""
    return table.label_name if table.has_names else "label"


def observed_columns(table: Table) -> list[Column]:
    """Which columns hold whole numbers, and any least or greatest value that many rows share."""
    values = table.values
    ends = np.array([values.min(axis=0), values.max(axis=0)], float)
    whole, at_ends = np.abs(ends).max(axis=0) < 2**53, np.zeros(ends.shape, int)
    for block in blocks(*values.shape):
        rows = np.asarray(values[block], float)
        whole &= (rows == np.rint(rows)).all(axis=0)
        at_ends += (rows[None] == ends[:, None]).sum(axis=1)
    lowers, uppers = np.where(at_ends >= LEAST_ROWS, ends, None).tolist()  # type: ignore[call-overload]
    return list(map(Column, column_names(table), whole.tolist(), lowers, uppers))
