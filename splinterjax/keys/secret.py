"""A 256-bit `jax.random` key type on ChaCha20."""

import enum
import math
import secrets
from functools import partial
from typing import Any

import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import UInt32

from splinterjax.kernels.crypto.chacha import keystream

KEY_WORDS = 8


class Use(enum.IntEnum):
    """The first nonce word. It keeps the uses of one key on separate streams."""

    BITS = 0
    SPLIT = 1
    FOLD_IN = 2
    BIND = 3


def stream(words: Array, use: Use, count: int, data: Array | int = 0) -> UInt32[Array, " count"]:
    """Words from the stream that a key keeps for one use."""
    fixed, place = np.array([[use, 0, 0], [0, 1, 0]], np.uint32)
    nonce = fixed + jnp.asarray(data, jnp.uint32) * place
    return keystream(words, nonce, count)


@partial(jax.jit, static_argnums=(1, 2))
def _draw_bits(words: Array, bit_width: int, shape: tuple[int, ...]) -> Array:
    size = math.prod(shape)
    if bit_width == 64:
        pairs = stream(words, Use.BITS, 2 * size).reshape(*shape, 2)
        # This is traced when the caller is lowered, which may be outside its float64 scope.
        with jax.enable_x64(True):
            return lax.bitcast_convert_type(pairs, jnp.uint64)
    bits = stream(words, Use.BITS, math.ceil(size * bit_width / 32))
    return lax.bitcast_convert_type(bits, f"uint{bit_width}").reshape(-1)[:size].reshape(shape)


@partial(jax.jit, static_argnums=(1, 2))
def _draw_keys(words: Array, use: Use, shape: tuple[int, ...], data: Array | int = 0) -> Array:
    return stream(words, use, KEY_WORDS * math.prod(shape), data).reshape(*shape, KEY_WORDS)


# A pickled key names these functions, which pickle could not do if they were jitted.
def _random_bits(words: Array, bit_width: int, shape: tuple[int, ...]) -> Array:
    return _draw_bits(words, bit_width, shape)


def _split(words: Array, shape: tuple[int, ...]) -> Array:
    return _draw_keys(words, Use.SPLIT, shape)


def _fold_in(words: Array, data: Array | int) -> Array:
    return _draw_keys(words, Use.FOLD_IN, (), data)


def _refuse_seed(seed: Array) -> Array:
    raise TypeError("An integer seed can be searched. Make this key with splinterjax.secret_key().")


_CHACHA20: Any = jax.extend.random.define_prng_impl(
    key_shape=(KEY_WORDS,),
    seed=_refuse_seed,
    split=_split,
    random_bits=_random_bits,
    fold_in=_fold_in,
    name="splinterjax_chacha20",
    tag="chacha20",
)


def secret_key(seed: bytes | None = None) -> Array:
    """A 256-bit ChaCha20 key that works wherever `jax.random` takes one.

    Everything that hides data needs such a key. Make it outside `jit`, which would freeze one draw.
    Orbax restores only JAX's own kinds of key, so checkpoint `jax.random.key_data(key)`, whose
    bytes are a seed.

    Args:
        seed: The key's 32 bytes. By default they come from the operating system.

    Returns:
        One key, of shape ().

    >>> first, second = jax.random.split(sj.secret_key())
    >>> jax.random.normal(first, (3,)).shape
    (3,)
    """
    if seed is None:
        seed = secrets.token_bytes(4 * KEY_WORDS)
    if not isinstance(seed, bytes | bytearray):
        raise TypeError(f"`seed` must be 32 bytes or None, not {type(seed).__name__}.")
    if len(seed) != 4 * KEY_WORDS:
        raise ValueError(f"`seed` must be exactly 32 bytes, not {len(seed)}.")
    return key_from_words(jnp.asarray(np.frombuffer(bytes(seed), "<u4")))


def key_from_words(words: UInt32[Array, "... 8"]) -> Array:
    """The inverse of `jax.random.key_data` for secret keys."""
    return jax.random.wrap_key_data(words, impl=_CHACHA20)


def _is_typed_key(key: Any) -> bool:
    return isinstance(key, Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)


def require_key(key: Any, name: str = "key") -> Array:
    """One typed key of any kind; a raw `jax.random.PRNGKey` is wrapped."""
    if isinstance(key, Array | np.ndarray) and key.dtype == np.uint32:
        key = jax.random.wrap_key_data(jnp.asarray(key))
    if not _is_typed_key(key):
        raise TypeError(
            f"`{name}` must come from jax.random.key or splinterjax.secret_key, "
            f"not be {type(key).__name__}."
        )
    if key.shape != ():
        raise ValueError(f"`{name}` must be one key, not {key.shape}; use jax.vmap for a batch.")
    return key


def require_secret_key(key: Any, name: str = "key") -> Array:
    """One key from `secret_key`, or derived from one."""
    if not (_is_typed_key(key) and jax.random.key_impl(key) == _CHACHA20):
        raise TypeError(
            f"`{name}` must come from splinterjax.secret_key(). "
            "An ordinary JAX key has at most 64 bits, which can be searched."
        )
    return require_key(key, name)
