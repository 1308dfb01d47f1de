"""What a server can work out from real-valued splinters alone, with no coefficients.

Each estimate is right only up to a factor, sign included. The arithmetic is NumPy's, in float64.
"""

import math
from collections.abc import Sequence

import numpy as np

from splinterjax.audit.inputs import as_matrix
from splinterjax.core.arrays import ArrayLike, as_real
from splinterjax.core.checks import require_count


def unit_rows(values: ArrayLike) -> np.ndarray:
    """Each row over its norm. A zero row stays zero."""
    rows = np.asarray(as_real(values, "rows"), np.float64)
    norms = np.linalg.norm(rows, axis=-1, keepdims=True)
    return rows / np.where(norms > 0, norms, 1)


def _span(vectors: ArrayLike) -> np.ndarray:
    """Orthonormal rows that span the splinters, by falling singular value."""
    rows = unit_rows(as_matrix(vectors, "vectors"))
    _, values, basis = np.linalg.svd(rows, full_matrices=False)
    return basis[values >= 1e-13 * values[0]]


def least_singular_vector(vectors: ArrayLike) -> np.ndarray:
    """The direction in which the normalised splinters nearly cancel.

    Large masks sum to a small query, so that direction is the query's.

    >>> abs(least_singular_vector([[0.0, 100.0], [1.0, -100.0]])).round(2).tolist()
    [1.0, 0.0]
    """
    return _span(vectors)[-1]


def smoothest_in_span(vectors: ArrayLike, shape: Sequence[int] | None = None) -> np.ndarray:
    """The unit vector in the span whose neighbouring entries differ least, as an image of `shape`.

    Masks are rough, so this finds a picture or a signal, however the splinters were mixed.
    """
    return _smoothest(_span(vectors), shape)


def _smoothest(basis: np.ndarray, shape: Sequence[int] | None) -> np.ndarray:
    shape = (basis.shape[1],) if shape is None else tuple(shape)
    if math.prod(shape) != basis.shape[1]:
        raise ValueError(f"`shape` {shape} does not hold the splinters' {basis.shape[1]} entries.")
    images, roughness = basis.reshape(-1, *shape), np.zeros((len(basis), len(basis)))
    for axis in range(1, images.ndim):
        steps = np.diff(images, axis=axis).reshape(len(basis), -1)
        roughness += steps @ steps.T
    return np.linalg.eigh(roughness)[1][:, 0] @ basis


def record_in_span(vectors: ArrayLike, candidates: ArrayLike) -> int:
    """Which of some known records lies nearest the span. The query lies in it exactly.

    >>> record_in_span([[1.0, 0.0, 5.0], [0.0, 0.0, 1.0]], [[1.0, 1.0, 0.0], [2.0, 0.0, 1.0]])
    1
    """
    return _nearest(_span(vectors), unit_rows(as_matrix(candidates, "candidates")))


def _nearest(basis: np.ndarray, rows: np.ndarray) -> int:
    if rows.shape[1] != basis.shape[1]:
        raise ValueError(f"`candidates` must have {basis.shape[1]} columns, not {rows.shape[1]}.")
    misses = np.linalg.norm(rows - rows @ basis.T @ basis, axis=1)
    return int(np.where(rows.any(axis=1), misses, np.inf).argmin())


def every_estimate(
    vectors: ArrayLike, shape: Sequence[int], unit_candidates: np.ndarray
) -> tuple[np.ndarray, np.ndarray, int]:
    """The three methods above, from one decomposition."""
    basis = _span(vectors)
    # A view would keep the whole basis alive.
    return basis[-1].copy(), _smoothest(basis, shape), _nearest(basis, unit_candidates)


def read_entries(large: ArrayLike, rank: int) -> np.ndarray:
    """Z₁ itself, with zeros in the `rank` × `rank` corner that §2.8 masks."""
    entries = as_matrix(large, "large").copy()
    entries[: require_count(rank, "rank", 0), :rank] = 0
    return entries


def drop_top_singular_values(large: ArrayLike, rank: int) -> np.ndarray:
    """Z₁ without its `rank` largest singular values, which hold a dense mask of that rank."""
    left, values, right = np.linalg.svd(as_matrix(large, "large"), full_matrices=False)
    kept = slice(require_count(rank, "rank", 0), None)
    return left[:, kept] * values[kept] @ right[kept]


def spectrum(large: ArrayLike) -> np.ndarray:
    """The singular values, scaled to norm 1. No rotation hides them."""
    return unit_rows(np.linalg.svd(as_matrix(large, "large"), compute_uv=False))
