"""Deriving a key from a label and the exact bits of some arrays, so that reuse is harmless.

The bits are compressed by NH, the universal hash of UMAC, under secret keys. Eight independent
passes over 16-bit halves collide with chance 2^-128 per level and need no 64-bit arithmetic.
The digest never leaves this module: it only selects ChaCha20 blocks.
"""

import hashlib
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import UInt32

from splinterjax.core.numerics import ceil_div
from splinterjax.kernels.crypto.chacha import cascade
from splinterjax.kernels.crypto.hashing import nh
from splinterjax.keys.secret import Use, key_from_words, require_secret_key, stream

_PASSES = 8
_BLOCK_WORDS = 512


def _words(array: Array) -> UInt32[Array, " n"]:
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    if jnp.iscomplexobj(array):
        array = jnp.stack([array.real, array.imag])
    if array.dtype != bool:
        array = lax.bitcast_convert_type(array, f"uint{min(8 * array.dtype.itemsize, 32)}")
    return array.astype(jnp.uint32).reshape(-1)


def _level_widths(count: int) -> list[int]:
    widths = []
    while count > _PASSES:
        widths.append(min(count, _BLOCK_WORDS))
        count = _PASSES * ceil_div(count, _BLOCK_WORDS)
    return widths


def _absorb(key: Array, words: Array) -> UInt32[Array, " 8"]:
    """The cascade construction: each three words, as a nonce, select the next key."""
    triples = jnp.pad(words, (0, -words.size % 3)).reshape(-1, 3)
    # Made from the words, since under explicit sharding JAX cannot join a constant to a batch.
    use = triples[:, :1] & 0 | np.uint32(Use.BIND)
    return cascade(key, jnp.hstack([triples[:, :1], use, triples[:, 1:]]))


@partial(jax.jit, static_argnums=1)
def _bind(key: Array, label: str, arrays: tuple[Array, ...]) -> Array:
    # The label fixes the length of what follows, which NH and the cascade both require.
    layout = [(array.shape, str(array.dtype)) for array in arrays]
    tag = hashlib.blake2s(repr((label, layout)).encode()).digest()
    labelled = _absorb(jax.random.key_data(key), jnp.asarray(np.frombuffer(tag, "<u4")))
    if not any(array.size for array in arrays):
        return key_from_words(labelled)
    words = jnp.concatenate([_words(array) for array in arrays])
    widths = _level_widths(words.size)
    if widths:
        pads = stream(labelled, Use.BITS, _PASSES * sum(widths)).reshape(_PASSES, -1)
    for width in widths:
        words, pads = nh(pads[:, :width], words), pads[:, width:]
    return key_from_words(_absorb(labelled, words))


def bind_key(key: Array, label: str, *arrays: Array | np.ndarray) -> Array:
    """A secret key that is independent for every label and every content of `arrays`.

    Pass the exact integers or bits that the result will mask, and put the operation and any
    packing in `label`. Pass computed ones through `evaluated_once`, and mask its result too.
    Shapes and types are bound too. With no arrays this derives a subkey.
    """
    return _bind(require_secret_key(key), label, lax.stop_gradient(arrays))
