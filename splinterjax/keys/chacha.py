"""The ChaCha20 block function of RFC 8439, on many blocks at once."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import UInt32

from splinterjax.core.integers import ceil_div
from splinterjax.kernels.batching import joining_vmap
from splinterjax.kernels.tiles import map_tiles, tile_length

_BLOCK_BYTES = 256  # of working memory
_CONSTANTS = np.frombuffer(b"expand 32-byte k", "<u4")
# Word i of row r moves to place r − i, which turns columns into diagonals, and back again.
_TURN = np.array([4 * row + (row - i) % 4 for row in range(4) for i in range(4)], np.int32)


def _rotate(words: Array, bits: int) -> Array:
    return (words << bits) | (words >> (32 - bits))


def _quarter_rounds(a: Array, b: Array, c: Array, d: Array) -> tuple[Array, ...]:
    for first, second in ((16, 12), (8, 7)):
        a = a + b
        d = _rotate(d ^ a, first)
        c = c + d
        b = _rotate(b ^ c, second)
    return a, b, c, d


def _round(state: UInt32[Array, "16 n"], _: None) -> tuple[Array, None]:
    mixed = jnp.concatenate(_quarter_rounds(*jnp.split(state, 4)))
    return mixed.at[_TURN].get(mode="promise_in_bounds"), None


@joining_vmap
def _mix(states: UInt32[Array, "*batch 16 n"]) -> UInt32[Array, "*batch n 16"]:
    """Every block takes a vector lane, however short its own stream is."""
    *batch, _, count = states.shape

    def tile(states: Array) -> Array:
        lanes = states.swapaxes(0, 1).reshape(16, -1)
        # In pairs, rounds alternate between two buffers and copy nothing.
        mixed = lax.scan(_round, lanes, length=20, unroll=2)[0] + lanes
        return mixed.T.reshape(len(states), count, 16)

    flat = states.reshape(math.prod(batch), 16, count)
    length = tile_length(len(flat), _BLOCK_BYTES * count, multiple=1)
    return map_tiles(tile, flat, length).reshape(*batch, count, 16)


def blocks(key: UInt32[Array, " 8"], inputs: UInt32[Array, "4 n"]) -> UInt32[Array, "n 16"]:
    """One block per column of `inputs`, which holds a counter and three nonce words."""
    fixed = jnp.broadcast_to(jnp.concatenate([_CONSTANTS, key])[:, None], (12, inputs.shape[1]))
    return _mix(jnp.concatenate([fixed, inputs]))


def keystream(key: UInt32[Array, " 8"], nonce: Array, count: int) -> UInt32[Array, " count"]:
    """The first `count` words of the stream for a three-word nonce, from block 0."""
    block_count = ceil_div(count, 16)
    if block_count > 2**31:
        raise ValueError("One draw is limited to 128 GiB of random bits; split the key.")
    length = tile_length(block_count, _BLOCK_BYTES)

    def tile(first: Array) -> Array:
        counters = first + jnp.arange(length, dtype=jnp.uint32)
        return blocks(key, jnp.vstack([counters, jnp.broadcast_to(nonce[:, None], (3, length))]))

    firsts = length * jnp.arange(ceil_div(block_count, length), dtype=jnp.uint32)
    words = lax.map(tile, firsts) if firsts.size > 1 else tile(jnp.uint32(0))
    return words.reshape(-1)[:count]
