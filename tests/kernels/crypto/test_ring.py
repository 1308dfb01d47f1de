"""The ring's kernels against the schoolbook product in exact integers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from splinterjax.kernels.crypto import ring, ring_table
from splinterjax.kernels.linalg.sums import checksum
from splinterjax.kernels.runtime.float64 import in_float64
from splinterjax.kernels.runtime.padding import resize


def exact_product(words, small):
    """The product modulo X^n + 1 and 2^64, in which int64 wraps."""
    full = np.append(np.convolve(words.astype(np.int64), small.astype(np.int64)), 0)
    return full[: len(words)] - full[len(words) :]


@pytest.mark.parametrize(("bits", "every"), [(48, 1), (40, 1), (40, 16), (32, 2048)])
def test_products_with_a_ternary_polynomial_are_exact(bits, every, rng, x64):
    edges = rng.choice([0, 2**23, 2 ** (bits - 1) - 1, 2 ** (bits - 1), 2**bits - 1], 2048)
    words = np.stack([rng.integers(2**bits, size=2048), edges, np.full(2048, 2 ** (bits - 1))])
    ternary = rng.integers(-1, 2, 2048)

    @jax.jit
    def multiply(words, ternary):
        spectrum = ring.to_spectrum(ternary[None])
        if bits == 48:
            return ring.times_ternary(words, spectrum)
        return ring.from_spectrum(
            ring.to_spectrum(ring.signed_residues(words, bits)) * spectrum, every
        )

    exact = np.stack([exact_product(row, ternary)[::every] for row in words])
    np.testing.assert_array_equal(multiply(words, ternary) % 2**bits, exact % 2**bits)


@pytest.mark.parametrize(("count", "width"), [(3, 2), (8, 4), (8, 64)])
def test_chosen_coefficients_of_many_products(count, width, rng, x64):
    words, small = rng.integers(-(2**31), 2**31, (count, 64)), rng.integers(-1, 2, (5, 64))

    @jax.jit
    def multiply(words, small):
        return ring.map_products(lambda times, x: times(ring.to_spectrum(x)), words, width, small)

    exact = np.array([[exact_product(row, other) for row in words] for other in small])
    np.testing.assert_array_equal(multiply(words, small) % 2**48, exact[..., ::width] % 2**48)


@pytest.mark.parametrize(("width", "is_stored"), [(4, True), (4, False), (64, False)])
def test_a_table_times_ciphertexts(width, is_stored, rng, x64):
    words = rng.integers(-(2**40), 2**40, (3, 5, 64))
    table = rng.integers(-99, 99, (6, 5, 64))

    @jax.jit
    def multiply(words, table):
        stored = ring_table.transform_table(table, lambda blocks: blocks, shards=2)
        operands = ring_table.transform_ciphertexts(words, lambda x: x, width, is_stored)
        return ring_table.multiply_table(table, lambda blocks: blocks, stored, operands, width)

    exact = np.array([[sum(map(exact_product, row, block)) for row in words] for block in table])
    scores = exact[:, 1:, ::width]
    for found, expected in zip(multiply(words, table), (exact[:, 0], scores), strict=True):
        errors = np.asarray(found) - (expected.reshape(found.shape) + 2**15 >> 16).astype(np.uint32)
        assert np.abs(errors.view(np.int32)).max() <= 1


def test_wide_code_sees_64_bits_and_the_caller_does_not():
    def high_word(value):
        return in_float64(lambda v: (v.astype(jnp.int64) ** 2 >> 32).astype(jnp.int32), value)

    assert jax.vmap(jax.jit(high_word))(jnp.array([2**20, 2**30])).tolist() == [2**8, 2**28]
    assert not jax.config.jax_enable_x64


def test_a_checksum_adds_up_over_parts_and_sees_changes_that_a_plain_sum_misses(rng):
    words, total = rng.integers(2**32, size=(4, 6), dtype=np.uint32), jax.jit(checksum)
    left = words * (np.arange(6) < 2)
    np.testing.assert_array_equal(total(words), total(left) + total(words[:, 2:], 0, 2))
    signs = words ^ np.pad(np.full((1, 2), 2**31, np.uint32), ((0, 3), (0, 4)))
    for changed in (signs, words[::-1], words[:, ::-1]):
        assert total(changed)[0] != total(words)[0]


@pytest.mark.parametrize(("start", "shape"), [(0, (2, 3)), (2, (5, 2)), (3, (9, 4)), (4, (2, 3))])
def test_resizing_on_the_host_and_under_jit_agree(start, shape, rng):
    parts = [rng.integers(1, 9, (rows, 3), np.int32) for rows in (3, 1, 4)]
    expected = np.pad(np.vstack(parts), (0, 9))[start:][: shape[0], : shape[1]]
    np.testing.assert_array_equal(resize(parts, shape, start=start), expected)
    np.testing.assert_array_equal(
        jax.jit(lambda xs: resize(xs, shape, start=start))(parts), expected
    )
