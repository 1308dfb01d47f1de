import numpy as np
import pytest
from scipy import stats

from splinterjax.audit.leaks import classifier_test


@pytest.mark.parametrize("gap", [0, 1])
def test_it_reaches_the_best_accuracy_despite_imbalance_and_offsets(rng, gap):
    real, decoys = np.split(1e9 + rng.standard_normal((10_000, 3)), [2000])
    test = classifier_test(real, decoys + gap / 3**0.5, confidence=0.99)
    assert test.low < stats.norm.cdf(gap / 2) < test.high < test.low + 0.07


def test_it_sees_a_difference_that_lies_across_the_columns(rng):
    along = rng.standard_normal((2, 1000, 1))
    real, decoys = along + rng.standard_normal((2, 1000, 6)) * [[[1e-3]], [[3e-3]]]
    assert classifier_test(real, decoys).low > 0.85


def test_a_perfect_score_still_has_an_interval():
    test = classifier_test(np.zeros((60, 1)), np.ones((60, 1)))
    assert test.low < test.accuracy == test.high == 1


@pytest.mark.parametrize(
    ("decoys", "message"),
    [(np.ones((9, 2)), "50 rows"), (np.ones((60, 3)), "one width"), ([[np.inf, 0]] * 60, "Row 0")],
)
def test_bad_input_is_named(decoys, message):
    with pytest.raises(ValueError, match=message):
        classifier_test(np.ones((60, 2)), decoys)


@pytest.mark.parametrize("unit", [1e-50, 1e50])
def test_a_column_counts_in_any_units(rng, unit):
    real, decoys = rng.standard_normal((2, 300, 2))
    assert classifier_test(real * [unit, 1], (decoys + np.array([3, 0])) * [unit, 1]).low > 0.8
