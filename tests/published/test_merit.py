import itertools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import splinterjax as sj
from splinterjax import published


def on_a_line(weights, means, variance=1.0):
    means = np.float32(means)[:, None]
    return sj.Mixture(np.float32(weights), means, np.full((len(means), 1, 1), variance, np.float32))


def normal_tv(gap):
    return 2 * stats.norm.cdf(gap / 2) - 1


@pytest.mark.parametrize(
    ("mixture", "least"),
    [
        (on_a_line([0.3, 0.3, 0.4], [0, 5, 5.2]), normal_tv(0.2)),
        (on_a_line([0.01, 0.59, 0.4], [0, 5, 5.2]), 0.01),
        (on_a_line([1], [0]), 1),
    ],
)
def test_the_condition_number_follows_the_least_weight_or_distance(mixture, least):
    assert published.condition_number(jax.random.key(0), mixture) == pytest.approx(1 / least, 0.04)


def test_the_sample_bound_does_not_overflow():
    found = published.log10_sample_bound([1e3, 1e30], 10, 0.01, 0.1, exponent=20)
    np.testing.assert_allclose(found, [20 * 7, 20 * 34], rtol=1e-6)
    with pytest.raises(ValueError, match="`epsilon` and `delta`"):
        published.log10_sample_bound(2, 10, 0, 0.1, 1)


def test_guessing_odds_count_every_guess():
    guesses = [g for g in itertools.product([None, *range(2**3)], repeat=4) if g.count(None) == 2]
    assert published.log2_guessing_odds(2, 2, bits=3) == pytest.approx(-np.log2(len(guesses)))


@given(st.floats(0.001, 10))
def test_pinskers_bound_holds_and_is_tight(gap):
    assert normal_tv(gap) <= published.pinsker_bound(gap**2 / 2) <= 1.5 * normal_tv(gap)


def test_a_negative_estimate_is_no_bound():
    with pytest.raises(ValueError, match="kl_coupled"):
        published.pinsker_bound(-0.2)


def test_mixture_moments_are_weighted():
    mean, covariance = published.mixture_moments(on_a_line([0.75, 0.25], [1000, 1004]))
    np.testing.assert_allclose([mean[0], covariance[0, 0]], [1001, 1 + 3])


@given(st.integers(0, 1000))
def test_the_trace_condition_implies_the_determinants(seed):
    factors = np.random.default_rng(seed).standard_normal((2, 4, 2, 2)) / 4
    covariances = (factors @ factors.mT + np.eye(2) / 100).astype(np.float32)
    f, g = (sj.Mixture(np.float32([0.1, 0.2, 0.3, 0.4]), np.zeros((4, 2)), c) for c in covariances)
    holds = published.convexity_condition(f, g)
    roots = np.sqrt(np.linalg.det(f.covariances[:, None] + g.covariances))
    np.testing.assert_array_equal(holds.determinant, roots <= g.weights)
    assert (holds.determinant >= holds.trace).all()


def test_the_printed_trace_condition_is_not_sufficient():
    f = sj.Mixture(np.float32([0.25, 0.75]), np.zeros((2, 2)), np.stack([0.2 * np.eye(2)] * 2))
    holds = published.convexity_condition(f, f)
    assert np.trace(2 * f.covariances[0]) <= 2 * 0.25 ** (1 / 2)
    assert holds.trace.tolist() == holds.determinant.tolist() == [[False, True]] * 2


def test_skipped_pairs_cannot_change_the_condition_number():
    key = jax.random.key(0)
    _, means, covariances = jax.tree.leaves(sj.random_mixture(key, 3, 4))
    for shrink in (1, 0.3, 0.03):
        close = np.eye(3, dtype=np.float32) + shrink * (np.asarray(covariances) - np.eye(3))
        parts = [
            sj.Mixture.from_moments([1], shrink * means[None, i], close[None, i]) for i in range(4)
        ]
        pairs = itertools.combinations(parts, 2)
        least = min(0.25, *(sj.total_variation(key, *p, draws=2**14).estimate for p in pairs))
        mixture = sj.Mixture.from_moments([0.25] * 4, shrink * means, close)
        assert published.condition_number(key, mixture) == pytest.approx(1 / float(least), 1e-4)


def test_a_bad_condition_is_nan_under_jit():
    assert np.isnan(jax.jit(lambda c: published.log10_sample_bound(c, 10, 0.1, 0.1, 1))(0.5))
