import math

import dp_accounting
import numpy as np
import pytest
from scipy import stats

from splinterjax.tables.privacy.accountant import Accountant


def accountant(epsilon=1.0, delta=1e-6, searches=0):
    return Accountant(bytes(32), epsilon, delta, searches)


@pytest.mark.parametrize("epsilon", [0.1, 1.0, 10.0])
def test_the_whole_budget_is_what_dp_accounting_allows(epsilon):
    deviation = dp_accounting.get_sigma_gaussian(epsilon, 1e-6)
    assert accountant(epsilon).total == pytest.approx(deviation**-2, rel=1e-6)


def test_noise_is_a_rounded_gaussian():
    noise = accountant().release("a test", np.full(200_000, 7), 5.0) - 7
    values = np.arange(-15, 16)
    chances = np.diff(stats.norm.cdf(np.r_[-np.inf, values[:-1] + 0.5, np.inf], scale=5))
    counts = np.bincount((noise.clip(-15, 15) + 15).astype(int))
    assert np.array_equal(noise, noise.round())
    assert stats.chisquare(counts, chances * len(noise)).pvalue > 0.001


def test_counts_must_be_whole():
    with pytest.raises(TypeError):
        accountant().release("a test", np.array([0.5]), 5.0)


def test_a_release_past_the_budget_is_refused():
    budget = accountant()
    deviation = math.sqrt(3 / (0.6 * budget.total))
    budget.release("a test", np.zeros(3, int), deviation, reach=3)
    with pytest.raises(RuntimeError, match="pass the privacy budget"):
        budget.release("a test", np.zeros(3, int), deviation, reach=3)
    with pytest.raises(RuntimeError, match="pass the privacy budget"):
        budget.search("a test", np.zeros(3, int), 0, 1e3)
    assert budget.left == pytest.approx(0.4 * budget.total)


@pytest.mark.parametrize("deviation", [0.3, 5.0, 50.0])
def test_a_value_of_one_row_shows_no_more_often_than_its_share_of_delta(deviation):
    budget = accountant(epsilon=30.0, delta=0.04, searches=2)
    places, _ = budget.search("a test", np.ones(400_000, int), 0, deviation)
    assert budget.ledger[0].delta == 0.01
    assert len(places) / 400_000 < 0.0105
    assert deviation < 50 or len(places) / 400_000 > 0.009
