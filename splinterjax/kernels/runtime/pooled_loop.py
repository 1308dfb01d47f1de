"""A loop whose `vmap` does not make finished members pay for slow ones."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from splinterjax.core.numerics import ceil_div
from splinterjax.kernels.runtime import loops
from splinterjax.kernels.runtime.batching import Leaves, flattened
from splinterjax.kernels.runtime.dispatch import batch_length, each_item, kernel
from splinterjax.kernels.runtime.tiles import SHARED_CACHE, tile_length

State = TypeVar("State")
Turn = Callable[[Leaves], tuple[Leaves, Array]]

_WIDE = 256


def _plain_loop(turn: Turn, item_bytes: int, fixed: Leaves, state: Leaves) -> Leaves:
    start = state, jnp.array(True)
    return loops.while_loop(lambda last: last[1], lambda last: turn(fixed + last[0]), start)[0]


@kernel(_plain_loop)
def _take_turns(turn: Turn, item_bytes: int, fixed: Leaves, state: Leaves) -> Leaves:
    """Advance a tile of the unfinished members at a time.

    Those with the fewest turns go first, so that a tile's members take the same branches.
    """
    count = batch_length(fixed, state)
    if count == 1:
        return each_item(partial(_plain_loop, turn, item_bytes), fixed, state)

    def advance(width: int, carry: tuple[Leaves, Array]) -> tuple[Leaves, Array]:
        state, turns = carry
        chosen = lax.top_k(-turns, width)[1]
        idle = jnp.isinf(turns[chosen])
        sources, places = jnp.where(idle, chosen[0], chosen), jnp.where(idle, count, chosen)
        moved, again = each_item(turn, [x if len(x) == 1 else x[sources] for x in fixed + state])
        new = moved, jnp.where(again, turns[sources] + 1, jnp.inf)
        return jax.tree.map(lambda old, new: old.at[places].set(new, mode="drop"), carry, new)

    def drain(
        carry: tuple[Leaves, Array], members: int, width: int, leave: int
    ) -> tuple[Leaves, Array]:
        def busy(carry: tuple[Leaves, Array]) -> Array:
            return jnp.isfinite(carry[1]).sum() > leave

        tiles = ceil_div(members, width)  # for one turn of each member
        return loops.while_loop(busy, partial(advance, width), carry, expected=tiles)

    state = [jnp.broadcast_to(leaf, (count, *leaf.shape[1:])) for leaf in state]
    carry = state, jnp.zeros(count, jnp.float32)  # infinite turns mark a finished member
    width = tile_length(count, item_bytes, multiple=1, fit=SHARED_CACHE)
    if width >= _WIDE:
        # Stragglers finish in a narrow tile, rather than keep a wide one nearly idle.
        narrow = width // 8
        return drain(drain(carry, count, width, leave=narrow), narrow, narrow, leave=0)[0]
    return drain(carry, count, width, leave=0)[0]


def pooled_loop(
    turn: Callable[[Any, State], tuple[State, Array]], inputs: Any, state: State
) -> State:
    """Repeat `state, again = turn(inputs, state)` until `again` is false.

    Under `vmap`, devices run their own members and exchange nothing. `turn` must be our own,
    since it runs inside a kernel.
    """
    start, structure = jax.tree.flatten(state)

    def flat_turn(inputs: Any, state: State) -> tuple[Leaves, Array]:
        state, again = turn(inputs, state)
        return jax.tree.leaves(state), again

    evaluate, leaves, item_bytes = flattened(flat_turn, inputs, state)
    fixed, start = leaves[: -len(start)], leaves[-len(start) :]
    return jax.tree.unflatten(structure, _take_turns(evaluate, item_bytes, fixed, start))
