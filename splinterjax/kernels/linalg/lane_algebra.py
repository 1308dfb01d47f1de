"""The arithmetic of small Gaussians as lane programs, written once for XLA and for Mosaic.

A lane program is elementwise arithmetic on lists of equal-shaped arrays, with one item in each
lane. Mosaic runs it with each item in one thread's registers.

A symmetric or triangular matrix is its lower triangle, row after row. A Gaussian is that triangle
and then its mean, which is also the matrix bordered by the mean, less the corner. Slopes in a
symmetric matrix are the triangle of the symmetric gradient.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from splinterjax.kernels.linalg.sums import total

Lanes = list[Array]


def triangle(dim: int) -> int:
    """How many entries a lower triangle has."""
    return dim * (dim + 1) // 2


def place(i: int, j: int) -> int:
    """Where entry (i, j) of a symmetric matrix lies in its triangle."""
    return triangle(max(i, j)) + min(i, j)


def side(entries: int) -> int:
    """The size of the largest triangle that has at most this many entries."""
    return (math.isqrt(8 * entries + 1) - 1) // 2


def lower_entries(matrices: Float[Array, "*batch p p"]) -> Float[Array, "*batch entries"]:
    """Each matrix's triangle."""
    *batch, dim, _ = matrices.shape
    places = np.flatnonzero(np.tri(dim)).astype(np.int32)
    return matrices.reshape(*batch, dim * dim).at[..., places].get(mode="promise_in_bounds")


def as_symmetric(entries: Float[Array, "*batch entries"]) -> Float[Array, "*batch p p"]:
    """The symmetric matrices with these triangles. Entries past the triangle are ignored."""
    dim = side(entries.shape[-1])
    places = np.array([[place(i, j) for j in range(dim)] for i in range(dim)], np.int32)
    return entries.at[..., places].get(mode="promise_in_bounds")


class Swept(NamedTuple):
    """What `sweep` finds. `table` holds minus the inverse where the pivots were."""

    table: Lanes
    factor: Lanes
    whitener: Lanes
    logdet: Array


def sweep(matrix: Lanes, pivots: int, invert: bool) -> Swept:
    """Symmetric Gauss-Jordan elimination of the first `pivots` rows, in place.

    Without `invert` it is Cholesky's method, at a third of the work, and only the factor, the
    log-determinant and the rest of the table are right. A pivot below zero gives NaN.
    """
    dim, logs = side(len(matrix)), []
    table, factor, whitener = list(matrix), list(matrix), list(matrix)
    for k in range(pivots):
        pivot = table[place(k, k)]
        scale = lax.rsqrt(pivot)
        others = [i for i in range(dim) if i > k or (invert and i < k)]
        row = {i: table[place(i, k)] * scale for i in others}
        for i in others:
            for j in others[: others.index(i) + 1]:
                table[place(i, j)] -= row[i] * row[j]
            if i > k:
                factor[place(i, k)] = row[i]
            else:
                whitener[place(i, k)] = -row[i]
            if invert:
                table[place(i, k)] = row[i] * scale
        factor[place(k, k)], whitener[place(k, k)] = pivot * scale, scale
        table[place(k, k)] = -scale * scale
        logs.append(jnp.log(pivot))
    return Swept(table, factor, whitener, total(logs))


def _swept_gaussian(gaussian: Lanes, invert: bool) -> Swept:
    """The corner of [[Σ, d], [dᵀ, 0]] ends as −dᵀΣ⁻¹d, and with `invert` its border as Σ⁻¹d."""
    return sweep([*gaussian, 0 * gaussian[-1]], side(len(gaussian)), invert)


def logdet_plus_mahalanobis(gaussian: Lanes) -> Array:
    """log|Σ| + dᵀΣ⁻¹d, for a Gaussian (Σ, d)."""
    swept = _swept_gaussian(gaussian, invert=False)
    return swept.logdet - swept.table[-1]


def _convolved(a: Lanes, b: Lanes) -> Lanes:
    split = triangle(side(len(a)))
    return [x + y if at < split else x - y for at, (x, y) in enumerate(zip(a, b, strict=True))]


def overlap(a: Lanes, b: Lanes) -> Array:
    """`logdet_plus_mahalanobis` of (Σ_a + Σ_b, μ_a − μ_b)."""
    return logdet_plus_mahalanobis(_convolved(a, b))


def _plus_outer(matrix: Lanes, left: Lanes, right: Lanes) -> Lanes:
    pairs = ((i, j) for i in range(len(left)) for j in range(i + 1))
    return [matrix[place(i, j)] + left[i] * right[j] for i, j in pairs]


def _symmetric_times(matrix: Lanes, vector: Lanes) -> Lanes:
    axis = range(len(vector))
    return [total(matrix[place(i, j)] * vector[j] for j in axis) for i in axis]


def overlap_slopes(a: Lanes, b: Lanes, weight: Array) -> Lanes:
    """The slopes of `weight × overlap(a, b)` in a: S⁻¹ − s·sᵀ and 2s, where s = S⁻¹d."""
    table = _swept_gaussian(_convolved(a, b), invert=True).table
    solved, minus, twice = table[triangle(side(len(a))) : -1], -weight, 2 * weight
    return [minus * x for x in _plus_outer(table, solved, solved)] + [twice * x for x in solved]


def inverted(gaussian: Lanes) -> Lanes:
    """(Σ⁻¹, μ, log|Σ|), from a Gaussian (Σ, μ)."""
    dim = side(len(gaussian))
    swept = sweep(gaussian[:-dim], dim, invert=True)
    return [-entry for entry in swept.table] + gaussian[-dim:] + [swept.logdet]


def inverted_slopes(inverse: Lanes, slopes: Lanes) -> Lanes:
    """The slopes in a Gaussian, from its `inverted` form (P, μ, log|Σ|) and the slopes in that."""
    dim, found = side(len(inverse) - 1), []
    for i in range(dim):
        pulled = _symmetric_times(slopes, [inverse[place(i, k)] for k in range(dim)])
        for j in range(i + 1):
            twice_pulled = total(inverse[place(j, k)] * pulled[k] for k in range(dim))
            found.append(slopes[-1] * inverse[place(i, j)] - twice_pulled)
    return found + slopes[triangle(dim) : -1]


def _offset(a: Lanes, inverted_b: Lanes) -> Lanes:
    split = triangle(side(len(a)))
    return [x - y for x, y in zip(a[split:], inverted_b[split:-1], strict=True)]


def crossed(a: Lanes, b: Lanes) -> Array:
    """log|Σ_b| + tr(Σ_b⁻¹ (Σ_a + d·dᵀ)) with d = μ_a − μ_b, for an `inverted` b."""
    d = _offset(a, b)
    terms = [p * second for p, second in zip(b, _plus_outer(a, d, d), strict=False)]
    below = [total(terms[place(i, 0) : place(i, i)]) for i in range(1, len(d))]
    return total([b[-1], *(terms[place(i, i)] for i in range(len(d))), *(2 * x for x in below)])


def crossed_row_slopes(a: Lanes, b: Lanes, weight: Array) -> Lanes:
    """The slopes of `weight × crossed(a, b)` in a."""
    d, twice = _offset(a, b), 2 * weight
    return [weight * p for p in b[: -len(d) - 1]] + [twice * x for x in _symmetric_times(b, d)]


def crossed_column_slopes(b: Lanes, a: Lanes, weight: Array) -> Lanes:
    """The slopes of `weight × crossed(a, b)` in b."""
    d, twice = _offset(a, b), -2 * weight
    in_mean = [twice * x for x in _symmetric_times(b, d)]
    return [*(weight * x for x in _plus_outer(a, d, d)), *in_mean, weight]


def lower_times(matrix: Lanes, vector: Lanes) -> Lanes:
    """A lower triangular matrix times a vector."""
    rows = range(len(vector))
    return [total(matrix[place(i, j)] * vector[j] for j in range(i + 1)) for i in rows]


def transposed_times(matrix: Lanes, vector: Lanes) -> Lanes:
    """The transpose of a lower triangular matrix times a vector."""
    rows = range(len(vector))
    return [total(matrix[place(i, j)] * vector[i] for i in rows[j:]) for j in rows]


def whitened_square(whitener: Lanes, offset: Lanes) -> Array:
    """‖W·d‖², for a lower triangular W."""
    return total(entry * entry for entry in lower_times(whitener, offset))
