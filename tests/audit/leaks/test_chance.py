import numpy as np
import pytest
from scipy import stats
from scipy.spatial import distance

from splinterjax.audit.leaks import cosine_test, label_test, pairing_test
from splinterjax.kernels.linalg.distances import shuffled_statistics
from splinterjax.stats.distance import correlation_from


def correlation(x, y):
    sides = distance.cdist(x, x), distance.cdist(y, y)
    a, b = (d - d.mean(0) - d.mean(1)[:, None] + d.mean() for d in sides)
    return np.sqrt(np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b))


def test_p_values_are_uniform_when_nothing_leaks(rng):
    tests = [pairing_test(rng.random((9, 9)), permutations=199, seed=s) for s in range(300)]
    assert stats.kstest([test.p_value for test in tests], "uniform").pvalue > 0.01


def test_rows_that_look_alike_raise_the_chance_level(rng):
    rows = 100 + rng.standard_normal((50, 8))
    guess = cosine_test(np.ones_like(rows), rows)
    assert guess.score == pytest.approx(guess.chance) == pytest.approx(1, abs=1e-3)
    assert guess.p_value == 1
    assert cosine_test(rows, rows).broken


def test_the_label_test_matches_the_definition(rng):
    rows = 1e9 + rng.standard_normal((128, 2))
    labels = np.where(abs(rows[:, 0] - 1e9) > 0.7, "far", "near")
    test = label_test(rows, labels)
    assert test.score == pytest.approx(correlation(rows, labels[:, None] == "far"), 1e-4)
    assert test.broken
    assert not label_test(rows, rng.permutation(labels)).broken


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pairing_test(np.ones((2, 3))), "square"),
        (lambda: cosine_test(np.ones((2, 3)), np.ones((2, 4))), "`truths` is"),
        (lambda: label_test(np.ones((4, 2)), [0, 1]), "pair up"),
        (lambda: label_test(np.ones((4, 2)), np.eye(4, dtype=int)), "one class or some floats"),
        (lambda: cosine_test([[1], [np.nan]], [[1], [2]]), "Row 1 of `estimates`"),
        (lambda: label_test(np.ones((2, 2)), [0.0, np.nan]), "Row 1 of `labels`"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_large_offset_does_not_hide_a_perfect_estimate(rng):
    rows = 1e4 + rng.standard_normal((50, 8))
    assert cosine_test(rows, rows).broken


@pytest.mark.parametrize(("count", "permutations"), [(6, 1999), (50, 199)])
def test_a_test_that_could_find_nothing_gives_no_verdict(rng, count, permutations):
    rows = rng.standard_normal((count, 8))
    with pytest.raises(ValueError, match="whatever leaked"):
        _ = cosine_test(rows, rows, permutations=permutations).broken


def test_one_odd_label_is_too_few(rng):
    assert not label_test(rng.standard_normal((128, 2)), np.arange(128) == 0).conclusive


def test_whole_numbers_taken_as_classes_never_pass_for_independent():
    assert not label_test(np.arange(20), np.arange(20)).conclusive
    with pytest.raises(ValueError, match="Pass numbers as floats"):
        label_test(np.arange(128), np.arange(128))


@pytest.mark.parametrize("classes", [False, True])
def test_every_shuffle_scores_as_the_definition_says(rng, classes):
    rows = rng.standard_normal((531, 3), np.float32)
    labels = np.eye(5, dtype=np.float32)[rng.integers(5, size=531)] if classes else rows[:, :2] ** 2
    orders = np.stack([np.arange(531), rng.permutation(531), rng.permutation(531)])
    wanted = [correlation(rows, labels[order]) for order in orders]
    np.testing.assert_allclose(
        shuffled_statistics(correlation_from, rows, labels, orders, classes), wanted, 1e-4
    )
