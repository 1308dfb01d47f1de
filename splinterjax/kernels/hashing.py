"""NH, the universal hash of UMAC, over 16-bit halves so that it needs no 64-bit arithmetic."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import UInt32

from splinterjax.core.integers import ceil_div
from splinterjax.kernels.dispatch import per_device
from splinterjax.kernels.tiles import map_tiles, tile_length

_LOW_HALF = np.uint32(0xFFFF)


def plain_nh(
    pads: UInt32[Array, "passes width"], blocks: UInt32[Array, "n width"]
) -> UInt32[Array, "n passes"]:
    """One word for each block and each pass."""
    low = (blocks[:, None] + pads[None]) & _LOW_HALF
    high = ((blocks[:, None] >> 16) + (pads[None] >> 16)) & _LOW_HALF
    return jnp.sum(low * high, axis=2, dtype=jnp.uint32)


@per_device
def nh(pads: UInt32[Array, "passes width"], words: UInt32[Array, " n"]) -> UInt32[Array, " m"]:
    """`plain_nh` of the blocks of `words`, the last one filled with zeros, as a flat list."""
    width = pads.shape[1]
    count = ceil_div(words.size, width)
    length = tile_length(count, item_bytes=4 * pads.size)
    # Padding to whole tiles here copies the words once rather than twice.
    padded = jnp.pad(words, (0, -words.size % (length * width))).reshape(-1, width)
    return map_tiles(lambda blocks: plain_nh(pads, blocks), padded, length)[:count].reshape(-1)
