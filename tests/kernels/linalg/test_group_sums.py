import jax
import numpy as np
import pytest

from splinterjax.kernels.linalg.group_sums import group_sums


def scaled_sum(scale, rows, counted):
    return scale * (rows * counted).sum()


@pytest.mark.parametrize("count", [1, 3])
def test_each_group_gets_its_own_rows_with_more_digits_than_float32(rng, count):
    rows, groups = rng.integers(0, 2000, 10**5 + 1), rng.choice([-1, 0, 0, 2, 3], 10**5 + 1)
    scales = np.float32([1, 2, 4])[:count]
    total, rest = jax.jit(group_sums, static_argnums=(0, 4))(
        scaled_sum, scales, np.float32(rows), groups, 4
    )
    exact = [int(scale) * rows[groups == group].sum() for group, scale in enumerate(scales)]
    assert exact[0] > 2**25
    assert (np.float64(total) + np.float64(rest)).tolist() == exact
