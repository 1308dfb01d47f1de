import jax
import numpy as np
import pytest
from scipy.optimize import linprog

from benchmarks.accuracy.recovery import sparse_records
from splinterjax.audit.recovery import basis_pursuit, subspace_pursuit


@pytest.mark.parametrize(("height", "width"), [(12, 100), (22, 100), (40, 1000), (63, 1000)])
def test_basis_pursuit_reaches_the_objective_of_highs(rng, height, width):
    rows = rng.choice([-1.0, 1.0], (height, width))
    values = rows @ sparse_records(rng, 5, width).T
    values[:, 0] = rng.normal(size=height)
    both = np.hstack([rows, -rows])
    best = np.array([linprog(np.ones(2 * width), A_eq=both, b_eq=y).fun for y in values.T])
    for unit in (1, 1e-30, 1e30):
        found = basis_pursuit(rows, values * unit) / unit
        np.testing.assert_allclose(np.abs(found).sum(axis=1), best, rtol=1e-6)
        np.testing.assert_allclose(rows @ found.T, values, atol=1e-6)
    assert not basis_pursuit(rows, 0 * values).any()
    assert not jax.config.jax_enable_x64


def test_subspace_pursuit_is_least_squares_on_the_true_support(rng):
    rows, records = rng.choice([-1.0, 1.0], (60, 100)), sparse_records(rng, 5, 100)
    values = rng.normal(rows @ records.T, 0.5)
    for found, record, y in zip(subspace_pursuit(rows, values, 5), records, values.T, strict=True):
        assert (np.flatnonzero(found) == np.flatnonzero(record)).all()
        expected = np.linalg.lstsq(rows[:, record != 0], y)[0]
        np.testing.assert_allclose(found[record != 0], expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("values", "sparsity", "message"),
    [([1, 2], 1, "`values` must be one matrix"), ([[1]], 1, "2 rows"), ([[1], [2]], 3, "at most")],
)
def test_bad_input_is_named(values, sparsity, message):
    with pytest.raises(ValueError, match=message):
        subspace_pursuit([[1, 0], [0, 1]], values, sparsity)
