"""A loop whose `vmap` does not make finished members pay for slow ones."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from splinterjax.kernels.batching import Leaves, apply_rule, flattened
from splinterjax.kernels.tiles import batch_size, tile_length

State = TypeVar("State")

_WIDE = 256


def _take_turns(
    turn: Callable[[Leaves], Any], items: Leaves, split: int, item_bytes: int
) -> Leaves:
    """Advance a tile of the unfinished members at a time. `items[split:]` is their state.

    Those with the fewest turns go first, so that a tile's members take the same branches.
    """
    count = batch_size(items)

    def advance(width: int, carry: tuple[Leaves, Array]) -> tuple[Leaves, Array]:
        state, turns = carry
        chosen = lax.top_k(-turns, width)[1]
        idle = jnp.isinf(turns[chosen])
        sources, places = jnp.where(idle, chosen[0], chosen), jnp.where(idle, count, chosen)
        moved, again = turn([leaf[sources] for leaf in items[:split] + state])
        new = moved, jnp.where(again, turns[sources] + 1, jnp.inf)
        return jax.tree.map(lambda old, new: old.at[places].set(new, mode="drop"), carry, new)

    def drain(carry: tuple[Leaves, Array], width: int, leave: int) -> tuple[Leaves, Array]:
        def busy(carry: tuple[Leaves, Array]) -> Array:
            return jnp.isfinite(carry[1]).sum() > leave

        return lax.while_loop(busy, partial(advance, width), carry)

    carry = items[split:], jnp.zeros(count, jnp.float32)  # infinite turns mark a finished member
    width = tile_length(count, item_bytes, multiple=1)
    if width >= _WIDE:
        # Stragglers finish in a narrow tile, rather than keep a wide one nearly idle.
        carry, width = drain(carry, width, leave=width // 8), width // 8
    return drain(carry, width, leave=0)[0]


def pooled_loop(
    turn: Callable[[Any, State], tuple[State, Array]], inputs: Any, state: State, item_bytes: int
) -> State:
    """Repeat `state, again = turn(inputs, state)` until `again` is false.

    Under `vmap`, devices run their own members and exchange nothing. `item_bytes` is the working
    memory of one member's turn.
    """
    start, structure = jax.tree.flatten(state)

    def flat_turn(inputs: Any, state: State) -> tuple[Leaves, Array]:
        state, again = turn(inputs, state)
        return jax.tree.leaves(state), again

    evaluate, leaves = flattened(flat_turn, inputs, state)
    split = len(leaves) - len(start)

    @custom_vmap
    def loop(fixed: Leaves, state: Leaves) -> Leaves:
        def repeat(last: tuple[Leaves, Array]) -> tuple[Leaves, Array]:
            return evaluate(fixed + last[0])

        return lax.while_loop(lambda last: last[1], repeat, (state, jnp.array(True)))[0]

    @loop.def_vmap
    def _(size: int, varying: list[list[bool]], fixed: Leaves, state: Leaves) -> tuple[Any, Any]:
        state = [
            leaf if varies else jnp.broadcast_to(leaf, (size, *leaf.shape))
            for leaf, varies in zip(state, varying[1], strict=True)
        ]
        rule = partial(_take_turns, split=sum(varying[0]), item_bytes=item_bytes)
        return apply_rule(rule, evaluate, varying[0] + [True] * len(state), fixed + state)

    return jax.tree.unflatten(structure, loop(leaves[:split], start))
