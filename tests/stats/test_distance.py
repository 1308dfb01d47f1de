import jax
import numpy as np
import pytest

import splinterjax as sj
from tests.references.gaussians import distance_statistics


@pytest.mark.parametrize(("rows", "dims"), [(2, (1, 1)), (1301, (7, 1)), (90, (70, 3))])
def test_values_match_the_full_matrices(rng, rows, dims):
    x, noise = (rng.standard_normal((rows, dim), np.float32) for dim in dims)
    outlying = x.copy()
    outlying[0] = 1e5
    for pair in [
        (x, noise),
        (x, x[:, :1] ** 2 + noise),
        (outlying, noise),
        (1e-25 * x, 1e25 * noise),
    ]:
        found = sj.distance_covariance(*pair), sj.distance_correlation(*pair)
        np.testing.assert_allclose(found, distance_statistics(*pair), rtol=1e-4)


@pytest.mark.parametrize(("index", "name"), [(0, "covariance"), (1, "correlation")])
def test_gradients_match_finite_differences_even_with_repeated_rows(rng, index, name):
    x, y, dx, dy = rng.standard_normal((4, 600, 3))
    y += np.sin(2 * x)
    x[1], dx[1] = x[0], dx[0]
    slopes = jax.grad(getattr(sj, f"distance_{name}"), (0, 1))(x, y)
    up, down = (distance_statistics(x + h * dx, y + h * dy)[index] for h in (1e-6, -1e-6))
    found = np.vdot(slopes[0], dx) + np.vdot(slopes[1], dy)
    assert found == pytest.approx((up - down) / 2e-6, rel=1e-3)


def test_offsets_and_constants():
    steps = np.arange(100)
    for x, y in [np.float32([1e6 + steps, 1e6 + 2 * steps]), (1e12 + steps, 10**12 + 2 * steps)]:
        assert 1 - 1e-6 < sj.distance_correlation(x, y) <= 1
    value, slope = jax.value_and_grad(sj.distance_correlation)(np.full(100, 7.0), steps)
    assert value == 0
    assert not slope.any()


def test_the_gradient_holds_no_square_matrix():
    x = jax.ShapeDtypeStruct((25_000, 5), np.float32)
    compiled = jax.jit(jax.grad(sj.distance_correlation, (0, 1))).lower(x, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 25_000**2 / 20


def test_bad_input():
    x = np.arange(100.0)
    with pytest.raises(ValueError, match="100 rows and `y` has 99"):
        sj.distance_correlation(x, x[1:])
    x[3] = np.nan
    with pytest.raises(ValueError, match="Row 3 of `y`"):
        sj.distance_correlation(np.arange(100), x)
    assert np.isnan(jax.jit(sj.distance_correlation)(x, x))
