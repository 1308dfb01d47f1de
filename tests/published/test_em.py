import jax
import numpy as np
import optax
import pytest
from scipy import special, stats

import splinterjax as sj
from splinterjax.audit.leaks import label_test
from splinterjax.published import init_modified_em, modified_em, step_modified_em

KEY = jax.random.key(0)
ROWS = 4000


@pytest.fixture(scope="module")
def target():
    return sj.random_mixture(KEY, dim=3, components=2)


@pytest.fixture(scope="module")
def data(target):
    return np.asarray(target.sample(jax.random.key(1), ROWS))


@pytest.fixture(scope="module")
def labels(data):
    # One class differs in its mean, and a rare one only in its spread.
    return np.where(abs(data[:, 1]) > 2, "wide", np.where(data[:, 0] > 0, "right", "left"))


@pytest.fixture(scope="module")
def run(target, data, labels):
    return modified_em(KEY, target, data, labels=labels)


def log_terms(mixture, rows):
    weights, *moments = (np.asarray(leaf, float) for leaf in jax.tree.leaves(mixture))
    densities = [
        stats.multivariate_normal(*pair).logpdf(rows) for pair in zip(*moments, strict=True)
    ]
    return np.log(weights)[:, None] + densities


def test_the_decoy_is_as_close_as_certified(run, target):
    draws = np.asarray(target.sample(jax.random.key(7), ROWS))
    f, g = (special.logsumexp(log_terms(m, draws), axis=0) for m in (target, run.mixture))
    assert run.converged
    assert np.maximum(1 - np.exp(g - f), 0).mean() < run.tv_bound <= 0.05


def test_each_component_is_the_moments_of_its_samples(run):
    for b, samples in enumerate(np.asarray(run.state.samples, float)):
        np.testing.assert_allclose(samples.mean(axis=0), run.mixture.means[b], atol=1e-4)
        np.testing.assert_allclose(np.cov(samples.T), run.mixture.covariances[b], atol=1e-4)


def test_the_penalty_takes_distance_correlation_to_its_null(run, target, data, labels):
    plain = init_modified_em(KEY, target, data).samples[0]
    without, *hidden = (
        label_test(samples, labels, permutations=4) for samples in (plain, *run.state.samples)
    )
    assert without.score > 10 * without.chance
    assert all(test.score < 1.1 * test.chance for test in hidden)
    assert 0 < run.state.label_dependence <= 1


def test_a_step_has_the_weights_of_em_and_the_papers_objective(target, data):
    state = init_modified_em(KEY, target, data)
    after, value = step_modified_em(state, target, data)
    terms = log_terms(state.mixture, data)
    loss = -special.logsumexp(terms, axis=0).mean()
    np.testing.assert_allclose(after.weights, special.softmax(terms, 0).mean(1), rtol=1e-4)
    np.testing.assert_allclose(value, sj.kl_surrogate(target, state.mixture) + 100 * loss, 1e-5)


def test_the_steps_make_up_the_run(run, target, data, labels):
    state = init_modified_em(KEY, target, data, labels=labels)
    for _ in range(int(run.steps)):
        state, _ = step_modified_em(state, target, data)
    np.testing.assert_allclose(state.mixture.covariances, run.mixture.covariances, atol=1e-3)


def test_a_gradient_is_an_error(target, data):
    with pytest.raises(TypeError, match="no gradient"):
        jax.grad(lambda f: modified_em(KEY, f, data).tv_bound)(target)


def test_the_surrogate_alone_is_not_certified(target, data):
    run = modified_em(KEY, target, data, em_weight=0.0)
    assert not run.converged
    assert run.steps == 500


def test_constant_repeated_and_outlying_values_only_shape_the_start(target, data, labels):
    odd = np.column_stack([data[:, 0].round(), np.full(ROWS, 7), data[:, 0].round()])
    odd[5] = 1e9
    assert modified_em(KEY, target, odd, labels=labels, em_data=data).converged


def test_it_maps_over_keys_with_any_optimiser(target, data):
    def train(key):
        # DCov's objective has a saddle at a distance of 0.06, which can hold a run for 500 steps.
        options = {"tau": 0.1, "em_data": data, "kind": "dcov", "optimizer": adam}
        return modified_em(key, target, data[:20], **options)

    adam = optax.adam(0.02)
    runs = jax.vmap(train)(jax.random.split(KEY, 2))
    assert runs.converged.all()
    assert runs.state.samples.shape == (2, 2, 20, 3)
    assert not np.allclose(*runs.mixture.means)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": np.ones((4, 3))}, "needs 5 rows"),
        ({"data": np.full((9, 3), np.nan)}, "Row 0"),
        ({"labels": np.zeros(5)}, "one a row"),
        ({"labels": np.zeros(ROWS)}, "at least two classes"),
        ({"labels": np.arange(ROWS)}, "into bins"),
        ({"kind": "kl"}, "`kind`"),
        ({"em_weight": -1}, "`em_weight`"),
    ],
)
def test_bad_input_is_named(target, data, options, message):
    with pytest.raises(ValueError, match=message):
        modified_em(KEY, target, **{"data": data} | options)
