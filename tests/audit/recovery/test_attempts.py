import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.accuracy.recovery import cells, measure, sparse_records
from splinterjax.audit import recovery
from splinterjax.audit.recovery import Oracle, attempt, scaled

ROWS = [
    ("sum_and_difference", "mixture", 100, 2),
    ("triplets", "mixture", 100, 3),
    ("sum_alignment", "mixture", 100, 2),
    ("sum_alignment", "shuffled", 100, 3),
    ("joint_fit", "mixture", 100, 2),
    ("vandermonde", "mixture", 100, 3),
    ("fourier", "mixture", 1000, 5),
    ("least_squares", "labelled", 100, 5),
    ("sparse_recovery", "labelled", 100, 5),
    ("packing", "labelled", 100, 5),
]


@pytest.mark.parametrize("cell", [c for row in ROWS for c in cells(row) if c.noise <= 0.5], ids=str)
def test_cells_of_the_benchmark_are_met(cell):
    wins, queries = measure(cell, trials=20)
    assert wins >= 20 * cell.least
    assert queries == pytest.approx(cell.reference, rel=0.3)


@pytest.mark.parametrize(
    ("method", "mode", "noise", "effort"),
    [
        (recovery.sum_and_difference, "mixture", 0.5, 2),
        (recovery.triplets, "mixture", 0.5, 1),
        (recovery.sum_alignment, "mixture", 0, 1),
        (recovery.joint_fit, "mixture", 20, 125),
        (recovery.vandermonde, "mixture", 0, 2),
        (recovery.least_squares, "labelled", 0, 50),
        (recovery.sparse_recovery, "labelled", 0, 6),
        (recovery.packing, "labelled", 0, 25),
    ],
)
def test_a_starved_method_says_that_it_failed(rng, method, mode, noise, effort):
    result = attempt(Oracle(sparse_records(rng, 2, 100), mode, noise=noise), method, effort)
    assert not result.recovered
    assert result.records is None
    assert result.failure


def test_one_wrong_or_missing_record_is_a_failure():
    oracle = Oracle([[1, 2], [3, 4], [5, 0]], "mixture")
    assert attempt(oracle, lambda *_: np.array([[5, 0], [1.2, 2], [3, 4]]), 1).recovered
    for wrong in ([[5, 0], [1, 2], [3, 3]], [[5, 0], [1, 2], [1, 2]], [[np.nan] * 2] * 3):
        assert not attempt(oracle, lambda *_, w=wrong: np.array(w), 1, tolerance=0.01).recovered


def test_learning_a_shared_offset_is_not_recovery(rng):
    oracle = Oracle(rng.normal(1e6, 1, (20, 8)))
    assert attempt(oracle, recovery.least_squares, 1, tolerance=0.01).error > 0.5
    assert attempt(oracle, recovery.least_squares, 8, tolerance=0.01).recovered


@given(st.integers(0, 999), st.integers(1, 4), st.integers(1, 30), st.integers(-9, 0))
def test_exact_methods_return_any_small_table(seed, count, dim, low):
    rng = np.random.default_rng(seed)
    records = rng.integers(low, 10, (count, dim)) * (rng.random((count, dim)) < 0.2)
    records[0, -1] = 1
    distinct = np.unique(records, axis=0) / 4
    for method, effort in ((recovery.vandermonde, 1), (recovery.fourier, dim)):
        result = attempt(Oracle(records / 4, "shuffled"), method, effort)
        np.testing.assert_allclose(result.records, distinct)
    result = attempt(Oracle(records / 4, noise=3), recovery.packing, 7)
    np.testing.assert_allclose(result.records, records / 4)


def test_an_offset_does_not_protect_shuffled_replies(rng):
    oracle = Oracle(rng.normal(1e6, 1, (50, 8)), "shuffled")
    assert attempt(oracle, recovery.fourier, 8, tolerance=0.01).recovered


def test_fourier_rows_separate_adjacent_non_zeros():
    records = np.zeros((2, 1000))
    records[0, 500:505], records[1, :2] = [1, -2, 3, -4, 5], 1
    assert attempt(Oracle(records, "mixture", cap=1), recovery.fourier, 11).recovered


@pytest.mark.parametrize(
    ("method", "mode", "effort"),
    [
        (recovery.least_squares, "labelled", 100),
        (recovery.sum_alignment, "mixture", 11),
        (recovery.fourier, "mixture", 11),
    ],
)
def test_noise_is_worthless_without_a_cap(rng, method, mode, effort):
    records = sparse_records(rng, 2, 100)
    assert attempt(Oracle(records, mode, noise=100), scaled(method), effort).recovered
    assert "cap" in attempt(Oracle(records, mode, noise=100, cap=9), scaled(method), effort).failure
