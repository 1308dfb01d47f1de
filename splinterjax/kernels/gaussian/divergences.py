"""Evaluating a formula of two mixtures' pair tables, in the form and tiles that suit a batch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import Array

from splinterjax.kernels.gaussian.pairs import Gaussians, MatrixPairs, Tabulate, general_form
from splinterjax.kernels.mosaic import pair_tables
from splinterjax.kernels.runtime.batching import batch_in_tiles
from splinterjax.kernels.runtime.devices import has_mosaic
from splinterjax.kernels.runtime.dispatch import batch_length, each_item, kernel
from splinterjax.kernels.runtime.pullbacks import Moving, value_and_slopes, with_slopes
from splinterjax.kernels.runtime.references import tuned_form_of
from splinterjax.kernels.runtime.tiles import SHARED_CACHE

Formula = Callable[[Tabulate, Any, Any], Array]

# Fewer mixtures leave most lanes idle. Their pairs go in the lanes instead.
_MIN_LANE_MIXTURES = 32


@jax.jit(static_argnums=(0, 1, 2))
def _evaluate(form: Tabulate, formula: Formula, moving: Moving, f: Gaussians, g: Gaussians) -> Any:
    return value_and_slopes(partial(formula, form), moving, f, g)


@kernel(lambda formula, moving, f, g: _evaluate(general_form(f), formula, moving, f, g))
def _tuned(formula: Formula, moving: Moving, f: Gaussians, g: Gaussians) -> Any:
    (_, rows, dim), own, other = f.means.shape, f.covariances[0].nbytes, g.covariances[0].nbytes
    form, item_bytes = general_form(f), rows * (own // 2 + other)
    is_many = batch_length(f, g) >= _MIN_LANE_MIXTURES and dim <= pair_tables.MAX_DIM
    if is_many and form is MatrixPairs and all(map(has_mosaic, jax.tree.leaves((f, g)))):
        split = len(jax.tree.leaves(f))
        form = partial(pair_tables.LanePairs, moving=(any(moving[:split]), any(moving[split:])))
        # Here no matrix of a pair is stored, but only the mixtures and two tables.
        item_bytes = max(own + other, 2 * (rows + g.means.shape[1]) ** 2 * f.means.itemsize)
    of_tile = partial(each_item, partial(_evaluate, form, formula, moving))
    return batch_in_tiles(of_tile, (f, g), item_bytes, SHARED_CACHE)


@tuned_form_of(lambda formula, f, g: formula(general_form(f), f, g))
def of_pairs(formula: Formula, f: Gaussians, g: Gaussians) -> Array:
    """The number `formula(ComponentPairs, f, g)`, with a tuned form of that class in its place.

    Under `vmap`, each tile of the batch finishes its gradient before the next begins.
    """
    return with_slopes(partial(_tuned, formula), f, g)
