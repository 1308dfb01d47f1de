import numpy as np
import pytest
from scipy import stats

from splinterjax.audit.recovery import lower_bound, paper_bound, proof_constants, signal_to_noise


@pytest.mark.parametrize("count", [1, 2, 3, 5, 1000])
@pytest.mark.parametrize("probability", [0.05, 0.6])
def test_lower_bound_is_a_negative_binomial_quantile(count, probability):
    assert lower_bound(5, count, probability) == 10 + stats.nbinom.ppf(probability, 10, 1 / count)


def test_signal_to_noise_matches_a_simulation(rng):
    record, shape = np.array([3, 0, -4]), (200_000, 3)
    queries = rng.choice([-1, 1], shape) + 9 * rng.integers(-4, 5, shape)
    assert signal_to_noise(5, 2, 0.5) == pytest.approx(np.mean((queries @ record) ** 2) * 4, 0.02)


def test_proof_constants_are_the_least_that_meet_the_proof():
    for count in (2, 3, 5):
        alpha, z = proof_constants(count)
        spoiled = [count**3 * (3 / u - 1 / u**2) for u in (4 * z + 1, 4 * z - 3)]
        assert spoiled[0] <= 1 - alpha**-0.5 < spoiled[1]
    assert 1.0011 < alpha < 1.0012


def test_the_paper_sets_no_limit_on_a_fine_grid():
    assert paper_bound(5, 2, 100, noise=1e9) == np.inf


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="`probability`"):
        lower_bound(5, 3, probability=5)
    with pytest.raises(ValueError, match="`count`"):
        paper_bound(5, 0, 100)
