import jax
import jax.numpy as jnp
import numpy as np
import pytest

from splinterjax.schemes.lattice import ring

N, Q = ring.DEGREE, 2**ring.MODULUS_BITS


def exact_product(words, ternary):
    """The negacyclic product in Python integers."""
    words, total = words.astype(object), 0
    for shift in np.flatnonzero(ternary):
        rotated = np.concatenate([-words[N - shift :], words[: N - shift]])
        total = total + int(ternary[shift]) * rotated
    return total


@pytest.mark.parametrize("bits", [ring.REPLY_BITS, ring.EXACT_BITS, ring.MODULUS_BITS])
def test_products_agree_with_python_integers(bits, rng):
    edges = rng.choice([0, 2**23, 2 ** (bits - 1) - 1, 2 ** (bits - 1), 2**bits - 1], N)
    words = np.stack([rng.integers(2**bits, size=N), edges, np.full(N, 2 ** (bits - 1))])
    ternary = rng.integers(-1, 2, N)
    with jax.enable_x64(True):
        multiply = jax.jit(lambda a, s: ring.times_ternary(a, ring.to_spectrum(s[None]), bits))
        products = np.asarray(multiply(words, ternary))
    for row, product in zip(words, products, strict=True):
        assert (product % 2**bits).tolist() == (exact_product(row, ternary) % 2**bits).tolist()


def test_packing_words_keeps_all_48_bits(rng, x64):
    words = rng.integers(-Q, 2 * Q, (3, N))
    packed = jax.jit(ring.pack)(words)
    assert packed.nbytes == 6 * words.size
    np.testing.assert_array_equal(jax.jit(ring.unpack)(packed), words % Q)


def test_overlapping_tiles_cover_every_slice():
    def columns(start, length):
        return (start + jnp.arange(length))[None]

    assert ring.in_tiles(columns, 11, 4, axis=1).tolist() == [list(range(11))]


def test_wide_code_sees_64_bits_and_the_caller_does_not():
    def high_word(value):
        return ring.wide(lambda v: (v.astype(jnp.int64) ** 2 >> 32).astype(jnp.int32), value)

    assert jax.vmap(jax.jit(high_word))(jnp.array([2**20, 2**30])).tolist() == [2**8, 2**28]
    assert not jax.config.jax_enable_x64
