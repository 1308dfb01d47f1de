"""Every kernel that has a GPU form, with its reference and a batch of inputs.

The tests run these at small sizes in Pallas's interpreter, and `make gpu` runs them on a GPU.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from splinterjax.kernels.crypto import chacha
from splinterjax.kernels.gaussian import densities, formulas, moments
from splinterjax.kernels.gaussian.formulas import Whitened
from splinterjax.kernels.linalg import decompositions, lane_algebra
from splinterjax.kernels.mosaic import component_kernels, pair_tables


class Case(NamedTuple):
    """`call(kernel, *arrays)` adds the static arguments. An array of length 1 is shared."""

    kernel: Callable
    reference: Callable
    arrays: tuple
    call: Callable = lambda function, *arrays: function(*arrays)


def _covariances(rng, *shape):
    roots = rng.standard_normal((*shape, 2 * shape[-1] + 2), np.float32)
    return roots @ roots.mT / roots.shape[-1]


def _mixtures(rng, batch, components, dim):
    """A batch with a component of weight zero in each member, and its Cholesky factors."""
    factors = np.linalg.cholesky(_covariances(rng, batch, components, dim))
    means = rng.standard_normal((batch, components, dim), np.float32)
    means[:, 0], factors[:, 0] = means[:, 1], factors[:, 1]  # or its shares would dwarf the rest
    weights = np.pad(rng.dirichlet(np.ones(components - 1), batch), ((0, 0), (1, 0)))
    return Whitened(np.float32(weights), means, np.tril(np.linalg.inv(factors))), factors


def _first(*statics):
    return lambda function, *arrays: function(*statics, *arrays)


def _last(*statics):
    return lambda function, *arrays: function(*arrays, *statics)


def _matrix_cases(rng, dim, count):
    matrices, offsets = _covariances(rng, count, dim), rng.standard_normal((count, dim), np.float32)
    decompose = partial(Case, decompositions.decompose, decompositions.plain_decompose, (matrices,))
    terms = decompositions.gaussian_terms, decompositions.plain_gaussian_terms
    return {
        "logdet": decompose(_last(("logdet",))),
        "factor, whitener and inverse": decompose(_last(("factor", "whitener", "inverse"))),
        "gaussian terms": Case(*terms, (matrices, offsets)),
    }


def _pair_cases(rng, dim, count):
    def normal(*shape):
        return rng.standard_normal((count, *shape), np.float32)

    lower = _covariances(rng, count, 3, dim)[(..., *np.tril_indices(dim))]
    packed = np.concatenate([lower, normal(3, dim)], axis=2)
    entries, weights = packed.shape[2], normal(2, 2)
    inverted = np.concatenate([packed[::-1], normal(3, 1)], axis=2)
    each = partial(Case, component_kernels.each, component_kernels.plain_each)
    table = partial(Case, component_kernels.table, component_kernels.plain_table)
    sums = partial(Case, component_kernels.summed_slopes, component_kernels.plain_summed_slopes)
    programs = lane_algebra
    return {
        "inverses": each((packed,), _first(programs.inverted, entries + 1)),
        "inverses' slopes": each(
            (inverted, inverted[::-1]), _first(programs.inverted_slopes, entries)
        ),
        "overlaps": table((packed[:1], packed), _first(programs.overlap, 2)),
        "overlaps' slopes": sums((packed, packed, weights), _first(1, programs.overlap_slopes)),
        "cross-entropies": table((packed, inverted), _first(programs.crossed, 2)),
        "rows' slopes": sums((packed, inverted, weights), _first(0, programs.crossed_row_slopes)),
        "columns' slopes": sums(
            (inverted, packed, weights), _first(1, programs.crossed_column_slopes)
        ),
    }


def _log_density(mixture, columns):
    return formulas.log_density(mixture, columns.T)


def _point_slopes(mixture, columns):
    return jax.grad(lambda columns: _log_density(mixture, columns).sum())(columns)


def _moments(whiten, mixture, columns, weights):
    """A component of weight zero has the shares of a unit of weight."""
    offsets = mixture.offsets(columns)
    squares = formulas.squares(mixture, offsets)
    densities, scales = mixture.mix(squares), jnp.where(mixture.weights > 0, mixture.weights, 1)
    shares = scales[:, None] * jnp.exp(mixture.log_terms(squares) - densities[None]) * weights[None]
    scatter = formulas.scatter(
        offsets, shares, whitened=mixture.whiten(offsets) if whiten else None
    )
    return formulas.Moments(shares.sum(axis=1), scatter, weights @ densities, weights.sum())


def _of_used(function, *arrays):
    """EM's moments, without the component of weight zero, which the caller drops."""
    sums = function(False, *arrays)
    return sums.totals[..., 1:], sums.scatter[..., 1:, :, :], sums.log_likelihood, sums.weight


def _lower_half(function, *arrays):
    """The whitened moments, without the entries that the gradient does not use."""
    sums = function(True, *arrays)
    return sums.totals, jnp.tril(sums.scatter)


def _row_cases(rng, dim, rows):
    (f, factors), (g, _) = _mixtures(rng, 1, 3, dim), _mixtures(rng, 2, 2, dim)
    columns = rng.standard_normal((2, dim, rows), np.float32)
    draws = rng.integers(1, 3, (2, rows), np.int32), columns.mT
    weights = rng.random((1, rows), np.float32)
    return {
        "log density": Case(densities.tile_log_density, _log_density, (f, columns)),
        "points' slopes": Case(densities.tile_point_slopes, _point_slopes, (f, columns)),
        "log ratios": Case(densities.log_ratios, formulas.log_ratios, (f, g, factors, *draws)),
        "moments": Case(moments.tile_moments, _moments, (g, columns[:1], weights), _of_used),
        "whitened moments": Case(
            moments.tile_moments, _moments, (g, columns[:1], weights - 0.3), _lower_half
        ),
    }


def _chacha_cases(rng, count):
    def words(*shape):
        return rng.integers(2**32, size=shape, dtype=np.uint32)

    stream = partial(Case, chacha.keystream, chacha.plain_keystream)
    return {
        "one key stream": stream((words(1, 8), words(1, 3)), _last(16 * count - 3)),
        "many key streams": stream((words(count, 8), words(1, 3)), _last(19)),
        "key cascades": Case(chacha.cascade, chacha.plain_cascade, (words(2, 8), words(2, 2, 4))),
    }


def cases(dim: int, count: int, rows: int) -> dict[str, Case]:
    """With `count` matrices, mixtures or blocks, and `rows` points for each mixture.

    The kernels over pairs stop at a lower dimension than the others, and take at most that.
    """
    rng = np.random.default_rng(dim)
    found = _matrix_cases(rng, dim, count) | _pair_cases(rng, min(dim, pair_tables.MAX_DIM), count)
    return found | _row_cases(rng, dim, rows) | _chacha_cases(rng, count)


def assert_close(found: Any, expected: Any) -> None:
    """Words must be equal, and floats within a ten-thousandth of the largest in their array."""
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert np.isfinite(theirs).all()
        is_float = np.issubdtype(theirs.dtype, np.floating)
        tolerance = 1e-4 * np.abs(theirs).max() if is_float else 0
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance, strict=True)
