"""Evaluating a formula of two mixtures' pair tables, in the form and tiles that suit a batch."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from splinterjax.core.pytrees import merge, pick
from splinterjax.kernels.gaussian.pairs import Gaussians, MatrixPairs, Tabulate, general_form
from splinterjax.kernels.mosaic import pair_tables
from splinterjax.kernels.runtime.batching import Leaves, batch_in_tiles
from splinterjax.kernels.runtime.devices import has_mosaic
from splinterjax.kernels.runtime.dispatch import batch_length, each_item, kernel
from splinterjax.kernels.runtime.loops import vary_together
from splinterjax.kernels.runtime.references import tuned_form_of
from splinterjax.kernels.runtime.tiles import SHARED_CACHE

# Fewer mixtures leave most lanes idle. Their pairs go in the lanes instead.
_MIN_LANE_MIXTURES = 32


class _Sizes(NamedTuple):
    """The dimension, and the bytes of one item's largest array in each form."""

    dim: int
    matrix_bytes: int
    lane_bytes: int

    @classmethod
    def of(cls, f: Gaussians, g: Gaussians) -> "_Sizes":
        (rows, dim), own, other = f.means.shape, f.covariances.nbytes, g.covariances.nbytes
        tables = 2 * (rows + len(g.means)) ** 2 * f.means.itemsize
        return cls(dim, rows * (own // 2 + other), max(own + other, tables))


def _tuned(
    general: Tabulate, sizes: _Sizes, function: Callable[..., Any], moving: tuple[bool, ...]
) -> Callable[..., Any]:
    """`function(form, *arrays)` as a kernel of the arrays."""
    once = jax.jit(function, static_argnums=0)

    @kernel(partial(once, general))
    def tuned(*args: Any) -> Any:
        is_many = batch_length(args) >= _MIN_LANE_MIXTURES and sizes.dim <= pair_tables.MAX_DIM
        form, item_bytes = general, sizes.matrix_bytes
        if is_many and general is MatrixPairs and all(map(has_mosaic, jax.tree.leaves(args))):
            form, item_bytes = partial(pair_tables.LanePairs, moving=moving), sizes.lane_bytes
        return batch_in_tiles(
            partial(each_item, partial(once, form)), args, item_bytes, SHARED_CACHE
        )

    return tuned


@tuned_form_of(lambda formula, f, g: formula(general_form(f), f, g))
def of_pairs(formula: Callable[..., Array], f: Gaussians, g: Gaussians) -> Array:
    """The number `formula(Pairs, f, g)`, with a tuned form in place of `Pairs`.

    Under `vmap`, each tile of the batch finishes its gradient before the next begins.
    """
    inputs, structure = jax.tree.flatten((f, g))
    tuned = partial(_tuned, general_form(f), _Sizes.of(f, g))

    def value(form: Tabulate, leaves: Leaves) -> Array:
        return formula(form, *jax.tree.unflatten(structure, leaves))

    def derivative(primals: tuple[Leaves], tangents: tuple[Leaves]) -> tuple[Array, Array]:
        moving = [not isinstance(tangent, SymbolicZero) for tangent in tangents[0]]
        both = jax.value_and_grad(lambda form, *split: value(form, merge(moving, *split)), 1)
        split = pick(moving, primals[0]), pick(moving, primals[0], False)
        by_part = tuple(any(jax.tree.leaves(x)) for x in jax.tree.unflatten(structure, moving))
        result, slopes = tuned(both, by_part)(*split)
        changes = zip(slopes, pick(moving, tangents[0]), strict=True)
        return result, sum((jnp.sum(a * b) for a, b in changes), jnp.zeros_like(result))

    evaluate = jax.custom_jvp(lambda leaves: tuned(value, (False, False))(leaves))
    evaluate.defjvp(derivative, symbolic_zeros=True)
    return evaluate(vary_together(inputs))
