"""Sums over the rows of each group, in bounded memory and with twice the float type's digits."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Int

from splinterjax.core.integers import ceil_div
from splinterjax.core.pytrees import batch_size
from splinterjax.kernels.runtime.dispatch import per_device
from splinterjax.kernels.runtime.shards import on_shards, replicated
from splinterjax.kernels.runtime.tiles import materialise, tile_length

# A tile is summed in plain floats, so its length bounds the rounding.
_LONGEST_TILE, _SHORTEST_TILE = 2**12, 2**7


class LongSum(NamedTuple):
    """A pytree of sums, and what rounding has left out of them."""

    total: Any
    rest: Any

    def plus(self, term: Any) -> "LongSum":
        """Knuth's two-sum."""

        def rest(before: Array, term: Array, after: Array, rest: Array) -> Array:
            taken = after - before
            return rest + ((before - (after - taken)) + (term - taken))

        total = jax.tree.map(jnp.add, self.total, term)
        return LongSum(total, jax.tree.map(rest, self.total, term, total, self.rest))


@per_device
def _local_sums(function: Callable[..., Any], row_bytes: int, own: Any, parameters: Any) -> LongSum:
    (rows, groups), count = own, batch_size(parameters)
    typical = min(ceil_div(len(groups), count), _LONGEST_TILE)
    length = tile_length(typical, row_bytes, _SHORTEST_TILE)
    if count == 1:
        order, ends = jnp.arange(len(groups)), jnp.array([0, len(groups)])
    else:
        order = jnp.argsort(groups)
        ends = jnp.searchsorted(groups[order], jnp.arange(count + 1))

    def sum_group(group: Array, own_parameters: Any) -> LongSum:
        def tile(index: Array | int) -> Any:
            places = ends[group] + index * length + jnp.arange(length)
            chosen = order.at[places].get(mode="clip")
            counted = (places < ends[group + 1]) & (groups[chosen] == group)
            taken = materialise((jax.tree.map(lambda leaf: leaf[chosen], rows), counted))
            return materialise(function(own_parameters, *taken))

        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(tile, 0))
        tiles = (ends[group + 1] - ends[group] + length - 1) // length
        return lax.fori_loop(0, tiles, lambda i, sums: sums.plus(tile(i)), LongSum(zeros, zeros))

    sums = lax.map(lambda pair: sum_group(*pair), (jnp.arange(count), parameters))
    return jax.tree.map(lambda leaf: leaf[None], sums)


def group_sums(
    function: Callable[[Any, Any, Array], Any],
    parameters: Any,
    rows: Any,
    groups: Int[Array, " n"],
    row_bytes: int,
) -> LongSum:
    """`function(parameters[g], rows, groups == g)` for each group g, stacked.

    `function` sums over the rows that its last argument marks, with `row_bytes` of working memory
    for each, and closes over no traced value. Sharded rows stay on their devices.
    """
    parts = on_shards(partial(_local_sums, function, row_bytes), (rows, groups), parameters)
    totals, rests = jax.tree.map(replicated, parts)
    sums = LongSum(jax.tree.map(lambda x: x[0], totals), jax.tree.map(lambda x: x.sum(0), rests))
    for device in range(1, batch_size(totals)):
        sums = sums.plus(jax.tree.map(lambda leaf, device=device: leaf[device], totals))
    return sums
