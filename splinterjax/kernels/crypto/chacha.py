"""The ChaCha20 block function of RFC 8439: key streams, and keys that select the next key.

A kernel that gave zeros would leave every answer right and hide nothing. So no form of the block
function is used on a device until it has given the RFC's test vector there.
"""

import functools
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import UInt32

from splinterjax.core.numerics import ceil_div
from splinterjax.kernels.linalg.lane_algebra import Lanes
from splinterjax.kernels.runtime import loops
from splinterjax.kernels.runtime.batching import batch_in_tiles
from splinterjax.kernels.runtime.devices import Device, device, local_devices, on_cpu, tracing_for
from splinterjax.kernels.runtime.dispatch import batch_length, kernel
from splinterjax.kernels.runtime.tiles import in_tiles, tile_length

# From keys (8, n), counters (steps, n) and nonces (steps, 3, n), the last block of each chain, as
# (16, n). Keys and nonces may have one column that all share.
Form = Callable[[Array, Array, Array], Array]

_CONSTANTS = np.frombuffer(b"expand 32-byte k", "<u4")[:, None]
# The words of each quarter round: the four columns, and then the four diagonals.
_QUARTERS = [
    [4 * row + (i + lean * row) % 4 for row in range(4)] for lean in (0, 1) for i in range(4)
]
# Word i of row r moves to place r − i, which turns columns into diagonals, and back again.
_TURN = np.array([4 * row + (row - i) % 4 for row in range(4) for i in range(4)], np.int32)

# The test vector of the RFC's section 2.3.2, whose counter is 1.
_TEST_KEY, _TEST_NONCE = bytes(range(32)), bytes.fromhex("000000090000004a00000000")
_TEST_BLOCK = bytes.fromhex(
    "10f1e7e4d13b5915500fdd1fa32071c4c7d1f4c733c068030422aa9ac3d46c4e"
    "d2826446079faa0914c2d705d98b02a2b5129cd1de164eb9cbd083e8a2503c4e"
)
_TEST_LANES = 130  # a whole block of a GPU's threads, and a part of the next


def _rotate(words: Array, bits: int) -> Array:
    return (words << bits) | (words >> (32 - bits))


def _quarter_round(a: Array, b: Array, c: Array, d: Array) -> tuple[Array, ...]:
    for first, second in ((16, 12), (8, 7)):
        a = a + b
        d = _rotate(d ^ a, first)
        c = c + d
        b = _rotate(b ^ c, second)
    return a, b, c, d


def block_function(
    key: UInt32[Array, "8 #n"], inputs: UInt32[Array, "4 n"]
) -> UInt32[Array, "16 n"]:
    """One block per column of `inputs`, which holds a counter and three nonce words."""

    def one_round(state: Array, _: None) -> tuple[Array, None]:
        mixed = jnp.concatenate(_quarter_round(*jnp.split(state, 4)))
        return mixed.at[_TURN].get(mode="promise_in_bounds"), None

    parts = _CONSTANTS, key, inputs
    start = jnp.concatenate([jnp.broadcast_to(x, (len(x), inputs.shape[1])) for x in parts])
    # In pairs, rounds alternate between two buffers and copy nothing.
    return loops.scan(one_round, start, length=20, unroll=2)[0] + start


def _by_xla(keys: Array, counters: Array, nonces: Array) -> Array:
    steps, count = counters.shape
    inputs = jnp.hstack([counters[:, None], jnp.broadcast_to(nonces, (steps, 3, count))])
    if steps == 1:
        return block_function(keys, inputs[0])
    start = jnp.tile(jnp.broadcast_to(keys, (8, count)), (2, 1))
    return loops.scan(lambda last, each: (block_function(last[:8], each), None), start, inputs)[0]


def _by_mosaic(keys: Array, counters: Array, nonces: Array) -> Array:
    from splinterjax.kernels.mosaic.launch import lanewise

    def two_rounds(_: Array, state: Lanes) -> Lanes:
        state = list(state)
        for a, b, c, d in _QUARTERS:
            words = _quarter_round(state[a], state[b], state[c], state[d])
            state[a], state[b], state[c], state[d] = words
        return state

    def program(constants: Lanes, block: Lanes, counters: Lanes, nonces: Lanes) -> Lanes:
        for step, counter in enumerate(counters):
            start = [*constants, *block[:8], counter, *nonces[3 * step : 3 * step + 3]]
            block = list(map(jnp.add, start, lax.fori_loop(0, 10, two_rounds, start)))
        return block

    return lanewise(
        program, 16, jnp.asarray(_CONSTANTS), keys, counters, lax.collapse(nonces, 0, 2)
    )


def _gives_test_block(form: Form, kind: Device, where: Any) -> bool:
    key, nonce, block = (
        np.frombuffer(each, "<u4")[:, None] for each in (_TEST_KEY, _TEST_NONCE, _TEST_BLOCK)
    )
    inputs = jax.device_put((key, np.ones((1, _TEST_LANES), np.uint32), nonce[None]), where)
    with tracing_for(kind):
        return bool(np.all(np.asarray(jax.jit(form)(*inputs)) == block))


@functools.cache
def _checked_form(kind: Device) -> Form:
    """The fastest form that is right on each of this process's devices of that kind."""

    def is_right(form: Form) -> bool:
        # This is called in the middle of a trace or a lowering. A new thread is outside both.
        with ThreadPoolExecutor(1) as thread:
            return all(thread.map(partial(_gives_test_block, form, kind), local_devices(kind)))

    if kind is Device.MOSAIC:
        if is_right(_by_mosaic):
            return _by_mosaic
        message = "The Mosaic kernel for ChaCha20 failed its test on this GPU, so XLA's will run."
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    if not is_right(_by_xla):
        raise RuntimeError(
            "ChaCha20 does not give RFC 8439's known answer on this device, so nothing can be "
            "hidden with it. Use another device, or another version of jax."
        )
    return _by_xla


def _plain_form() -> Form:
    return _checked_form(Device.GPU if device() is Device.MOSAIC else device())


def plain_keystream(key: UInt32[Array, " 8"], nonce: UInt32[Array, " 3"], count: int) -> Array:
    """The first `count` words of the stream for a three-word nonce, from block 0."""
    if count > 2**35:
        raise ValueError("One draw is limited to 128 GiB of random bits; split the key.")
    counters = jnp.arange(ceil_div(count, 16), dtype=jnp.uint32)
    return _plain_form()(key[:, None], counters[None], nonce[None, :, None]).T.reshape(-1)[:count]


def _some_blocks(keys: Array, nonces: Array, start: Array, length: int) -> Array:
    """Every block takes a lane, however short its own stream is."""
    streams = batch_length(keys, nonces)
    keys, nonces = (x.T if len(x) == 1 else jnp.repeat(x.T, length, 1) for x in (keys, nonces))
    counters = jnp.tile(start.astype(jnp.uint32) + jnp.arange(length, dtype=jnp.uint32), streams)
    words = _checked_form(device())(keys, counters[None], nonces[None])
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


def plain_cascade(key: UInt32[Array, " 8"], inputs: UInt32[Array, "steps 4"]) -> Array:
    """The last of a chain of keys. Each is the start of the previous key's block at one input."""
    return _plain_form()(key[:, None], inputs[:, :1], inputs[:, 1:, None])[:8, 0]


@kernel(plain_cascade)
def cascade(keys: Array, inputs: Array) -> Array:
    """`plain_cascade`, with one chain in each lane. With Mosaic it is a single launch."""
    inputs = jnp.broadcast_to(inputs, (batch_length(keys, inputs), *inputs.shape[1:]))
    inputs = jnp.moveaxis(inputs, 0, -1)
    return _checked_form(device())(keys.T, inputs[:, 0], inputs[:, 1:])[:8].T
