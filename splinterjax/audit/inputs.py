"""Checking the tables that the audits take, which stay on the host."""

from typing import Any

import numpy as np

from splinterjax.core.arrays import as_real
from splinterjax.core.checks import require_finite_rows


def as_matrix(values: Any, name: str, dtype: Any = np.float64) -> np.ndarray:
    """Finite rows of real numbers. With `dtype=None` they keep their type, and are not copied."""
    rows = np.asarray(as_real(values, name), dtype)
    if rows.ndim != 2 or not rows.size:
        raise ValueError(f"`{name}` must be one matrix of rows, not have shape {rows.shape}.")
    require_finite_rows(rows, name)
    return rows
