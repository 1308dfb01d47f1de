"""Exact sums, against Python's integers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from splinterjax.kernels.linalg.exact_sums import exact_gram, exact_sum
from splinterjax.kernels.linalg.group_sums import group_sums, tiles_from_host, tiles_in_place


def moments(scale, columns, counted):
    columns = jnp.where(counted[None], scale * columns, 0)
    return exact_sum(columns), exact_gram(columns)


def as_integers(digits):
    return sum(np.asarray(digit, np.int64) << 16 * place for place, digit in enumerate(digits))


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("is_traced", [False, True])
def test_each_group_gets_the_exact_sums_of_its_own_rows(rng, count, is_traced):
    rows = np.float32(rng.uniform([-1, 0.99, -1], [1, 1, -0.5], (10**5 + 1, 3)))
    rows[:1000] = [1, 1, -1]
    groups = np.int32(rng.choice([-1, 0, 0, count - 1], len(rows)))
    scales = np.float32([1, 0.5, 0.25])[:count]

    def sums(rows, groups):
        tiles = (tiles_in_place if is_traced else tiles_from_host)(rows, groups, count, 1)
        return group_sums(moments, scales, tiles)

    first, second = map(as_integers, (jax.jit(sums) if is_traced else sums)(rows, groups))
    for group, scale in enumerate(scales):
        fine, coarse = (np.int64(scale * rows[groups == group] * 2**bits) for bits in (22, 16))
        np.testing.assert_array_equal(first[group], fine.sum(axis=0) << 10)
        np.testing.assert_array_equal(second[group], coarse.T @ coarse)
