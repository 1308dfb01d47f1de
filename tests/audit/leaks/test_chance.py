import numpy as np
import pytest
from scipy import stats
from scipy.spatial import distance

from splinterjax.audit.leaks import cosine_test, label_test, pairing_test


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
    sides = distance.cdist(rows, rows), 1.0 * (labels[:, None] != labels)
    a, b = (d - d.mean(0) - d.mean(1)[:, None] + d.mean() for d in sides)
    test = label_test(rows, labels)
    assert test.score**2 == pytest.approx(
        np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b), 1e-4
    )
    assert test.broken
    assert not label_test(rows, rng.permutation(labels)).broken


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pairing_test(np.ones((2, 3))), "square"),
        (lambda: cosine_test(np.ones((2, 3)), np.ones((2, 4))), "`truths` is"),
        (lambda: label_test(np.ones((4, 2)), [0, 1]), "pair up"),
        (lambda: label_test(np.ones((2, 2)), [0.0, np.nan]), "Row 1 of `labels`"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
