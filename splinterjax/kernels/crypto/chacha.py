"""The ChaCha20 block function of RFC 8439: key streams, and keys that select the next key."""

from functools import partial
from itertools import chain

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import UInt32

from splinterjax.core.integers import ceil_div
from splinterjax.kernels.runtime import loops
from splinterjax.kernels.runtime.batching import batch_in_tiles
from splinterjax.kernels.runtime.devices import on_cpu
from splinterjax.kernels.runtime.dispatch import batch_length, kernel
from splinterjax.kernels.runtime.lanes import Lanes, has_mosaic, lanewise
from splinterjax.kernels.runtime.tiles import in_tiles, tile_length

_CONSTANTS = np.frombuffer(b"expand 32-byte k", "<u4")[:, None]
# The words of each quarter round: the four columns, and then the four diagonals.
_QUARTERS = [
    [4 * row + (i + lean * row) % 4 for row in range(4)] for lean in (0, 1) for i in range(4)
]
# Word i of row r moves to place r − i, which turns columns into diagonals, and back again.
_TURN = np.array([4 * row + (row - i) % 4 for row in range(4) for i in range(4)], np.int32)
# XLA takes seconds to compile unrolled rounds, and only long streams repay that.
_MIN_UNROLLED_BLOCKS = 2**20


def _rotate(words: Array, bits: int) -> Array:
    return (words << bits) | (words >> (32 - bits))


def _quarter_round(a: Array, b: Array, c: Array, d: Array) -> tuple[Array, ...]:
    for first, second in ((16, 12), (8, 7)):
        a = a + b
        d = _rotate(d ^ a, first)
        c = c + d
        b = _rotate(b ^ c, second)
    return a, b, c, d


def blocks(key: UInt32[Array, "8 #n"], inputs: UInt32[Array, "4 n"]) -> UInt32[Array, "16 n"]:
    """One block per column of `inputs`, which holds a counter and three nonce words."""

    def one_round(state: Array, _: None) -> tuple[Array, None]:
        mixed = jnp.concatenate(_quarter_round(*jnp.split(state, 4)))
        return mixed.at[_TURN].get(mode="promise_in_bounds"), None

    parts = _CONSTANTS, key, inputs
    start = jnp.concatenate([jnp.broadcast_to(x, (len(x), inputs.shape[1])) for x in parts])
    # In pairs, rounds alternate between two buffers and copy nothing.
    return loops.scan(one_round, start, length=20, unroll=2)[0] + start


def _lane_block(start: Lanes, unroll: bool = False) -> Lanes:
    def two_rounds(_: Array, state: Lanes) -> Lanes:
        state = list(state)
        for a, b, c, d in _QUARTERS:
            words = _quarter_round(state[a], state[b], state[c], state[d])
            state[a], state[b], state[c], state[d] = words
        return state

    mixed = lax.fori_loop(0, 10, two_rounds, start, unroll=unroll)
    return [first + last for first, last in zip(start, mixed, strict=True)]


def _inputs(counters: Array, nonces: Array) -> UInt32[Array, "4 n"]:
    return jnp.vstack([counters, jnp.broadcast_to(nonces, (3, len(counters)))])


def plain_keystream(key: UInt32[Array, " 8"], nonce: UInt32[Array, " 3"], count: int) -> Array:
    """The first `count` words of the stream for a three-word nonce, from block 0."""
    if count > 2**35:
        raise ValueError("One draw is limited to 128 GiB of random bits; split the key.")
    counters = jnp.arange(ceil_div(count, 16), dtype=jnp.uint32)
    return blocks(key[:, None], _inputs(counters, nonce[:, None])).T.reshape(-1)[:count]


def _some_blocks(keys: Array, nonces: Array, start: Array, length: int) -> Array:
    """Every block takes a lane, however short its own stream is."""
    streams = batch_length(keys, nonces)
    keys, nonces = (x.T if len(x) == 1 else jnp.repeat(x.T, length, 1) for x in (keys, nonces))
    counters = jnp.tile(start.astype(jnp.uint32) + jnp.arange(length, dtype=jnp.uint32), streams)
    if on_cpu():
        words = blocks(keys, _inputs(counters, nonces))
    else:
        unroll = len(counters) >= _MIN_UNROLLED_BLOCKS and not has_mosaic(keys)
        parts = jnp.asarray(_CONSTANTS), keys, counters[None], nonces
        words = lanewise(lambda *start: _lane_block([*chain(*start)], unroll), 16, *parts)
    return words.T.reshape(streams, length, 16)


@kernel(plain_keystream)
def keystream(keys: Array, nonces: Array, count: int) -> Array:
    """`plain_keystream`, a tile of blocks at a time."""
    total, block_bytes = ceil_div(count, 16), 256 if on_cpu() else 64
    if not count:
        return jnp.zeros((batch_length(keys, nonces), 0), jnp.uint32)

    def streams(keys: Array, nonces: Array) -> Array:
        tile = partial(_some_blocks, keys, nonces)
        words = in_tiles(tile, total, tile_length(total, block_bytes), axis=1)
        return words.reshape(len(words), -1)[:, :count]

    return batch_in_tiles(streams, (keys, nonces), total * block_bytes)


def _cascade(keys: UInt32[Array, "8 n"], inputs: UInt32[Array, "steps 4 n"]) -> Array:
    return loops.scan(lambda keys, each: (blocks(keys, each)[:8], None), keys, inputs)[0]


def plain_cascade(key: UInt32[Array, " 8"], inputs: UInt32[Array, "steps 4"]) -> Array:
    """The last of a chain of keys. Each is the start of the previous key's block at one input."""
    return _cascade(key[:, None], inputs[:, :, None])[:, 0]


@kernel(plain_cascade)
def cascade(keys: Array, inputs: Array) -> Array:
    """`plain_cascade`, with one chain in each lane. On a recent GPU it is a single launch."""
    count = batch_length(keys, inputs)
    keys, inputs = (jnp.broadcast_to(x, (count, *x.shape[1:])) for x in (keys, inputs))
    if on_cpu():
        return _cascade(keys.T, jnp.moveaxis(inputs, 0, -1)).T

    def program(constants: Lanes, key: Lanes, words: Lanes) -> Lanes:
        for start in range(0, len(words), 4):
            key = _lane_block(constants + key + words[start : start + 4])[:8]
        return key

    return lanewise(program, 8, jnp.asarray(_CONSTANTS), keys.T, inputs.reshape(count, -1).T).T
