import jax
import jax.numpy as jnp
import numpy as np
import pytest

from splinterjax.kernels.tiles import in_tiles
from splinterjax.schemes.lattice import ring

N, Q = ring.DEGREE, 2**ring.MODULUS_BITS


def exact_product(words, ternary):
    """The negacyclic product in Python integers."""
    words, total = words.astype(object), 0
    for shift in np.flatnonzero(ternary):
        rotated = np.concatenate([-words[N - shift :], words[: N - shift]])
        total = total + int(ternary[shift]) * rotated
    return total


@pytest.mark.parametrize(
    ("bits", "every"),
    [(ring.MODULUS_BITS, 1), (ring.EXACT_BITS, 1), (ring.EXACT_BITS, 16), (ring.REPLY_BITS, N)],
)
def test_products_agree_with_python_integers(bits, every, rng, x64):
    edges = rng.choice([0, 2**23, 2 ** (bits - 1) - 1, 2 ** (bits - 1), 2**bits - 1], N)
    words = np.stack([rng.integers(2**bits, size=N), edges, np.full(N, 2 ** (bits - 1))])
    ternary = rng.integers(-1, 2, N)

    @jax.jit
    def multiply(words, ternary):
        spectrum = ring.to_spectrum(ternary[None])
        if bits > ring.EXACT_BITS:
            return ring.times_ternary(words, spectrum)
        return ring.from_spectrum(ring.to_spectrum(ring.centred(words, bits)) * spectrum, every)

    for row, product in zip(words, np.asarray(multiply(words, ternary)), strict=True):
        exact = exact_product(row, ternary)[::every]
        assert (product % 2**bits).tolist() == (exact % 2**bits).tolist()


def test_packing_words_keeps_all_48_bits(rng, x64):
    words = rng.integers(-Q, 2 * Q, (3, N))
    packed = jax.jit(ring.pack)(words)
    assert packed.nbytes == 6 * words.size
    np.testing.assert_array_equal(jax.jit(ring.unpack)(packed), words % Q)


def test_overlapping_tiles_cover_every_slice():
    def columns(start, length):
        return (start + jnp.arange(length))[None]

    assert in_tiles(columns, 11, 4, axis=1).tolist() == [list(range(11))]


def test_wide_code_sees_64_bits_and_the_caller_does_not():
    def high_word(value):
        return ring.wide(lambda v: (v.astype(jnp.int64) ** 2 >> 32).astype(jnp.int32), value)

    assert jax.vmap(jax.jit(high_word))(jnp.array([2**20, 2**30])).tolist() == [2**8, 2**28]
    assert not jax.config.jax_enable_x64
