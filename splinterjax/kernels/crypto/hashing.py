"""NH, the universal hash of UMAC, over 16-bit halves so that it needs no 64-bit arithmetic."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import UInt32

from splinterjax.kernels.linalg.sums import fused_sums
from splinterjax.kernels.runtime.tiles import materialise

_LOW_HALF = np.uint32(0xFFFF)


def nh(pads: UInt32[Array, "passes width"], words: UInt32[Array, " n"]) -> UInt32[Array, " m"]:
    """One word for each block of `words` and each pass. The last block is filled with zeros."""
    width = pads.shape[1]
    blocks = materialise(jnp.pad(words, (0, -words.size % width)).reshape(-1, width))
    terms = [
        ((blocks + pad) & _LOW_HALF) * (((blocks >> 16) + (pad >> 16)) & _LOW_HALF)
        for pad in jnp.split(pads, len(pads))
    ]
    return jnp.stack(fused_sums(terms, (1,)), axis=1).reshape(-1)
