import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn import datasets

import splinterjax as sj
from benchmarks import reference
from tests.mixtures import mixture

KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def target():
    return mixture(np.random.default_rng(1), 3, 4, spread=2)


def true_distance(target, decoy):
    pair = reference.to_numpy(target), reference.to_numpy(decoy)
    return reference.total_variation(*pair, np.random.default_rng(0), 20_000)


def member(batch, index):
    return jax.tree.map(lambda leaf: leaf[index], batch)


def test_a_certified_decoy_is_close_but_no_copy(target):
    run = sj.fit_decoy(KEY, target)
    assert run.converged
    assert 0.001 < true_distance(target, run.mixture) < run.tv_bound <= 0.05
    assert true_distance(target, sj.init_decoy(KEY, target).mixture) > 0.15
    steps = np.arange(500)
    np.testing.assert_array_equal(np.isfinite(run.history.objective), steps < run.steps)
    np.testing.assert_array_equal(
        np.isfinite(run.history.tv), (steps < run.steps) & (steps % 10 == 9)
    )


def test_training_does_not_depend_on_units(target):
    scales = np.array([1e-6, 1, 1e3, 1e6])
    scaled = target.means * scales[None], target.covariances * np.outer(scales, scales)[None]
    run = sj.fit_decoy(KEY, sj.Mixture.from_moments(target.weights, *scaled))
    assert run.tv_bound == pytest.approx(float(sj.fit_decoy(KEY, target).tv_bound), abs=1e-3)


def test_a_target_of_nan_is_not_certified(target):
    run = sj.fit_decoy(KEY, jax.tree.map(lambda leaf: leaf * np.nan, target))
    assert not run.converged
    assert np.isnan(run.tv_bound)


def test_vmap_certifies_overlapping_targets_each_in_its_own_time():
    keys = jax.random.split(KEY, 40)
    targets = jax.vmap(lambda key: sj.random_mixture(key, 10, 8))(keys)
    runs = jax.vmap(sj.fit_decoy)(keys, targets)
    assert runs.converged.all()
    assert runs.steps.min() < 40 < runs.steps.max()
    for index in range(0, 40, 8):
        assert true_distance(member(targets, index), member(runs.mixture, index)) < 0.05


def test_a_real_table_with_discrete_and_constant_columns():
    target = sj.fit_mixture(KEY, datasets.load_digits().data[:, :24], 8).mixture
    for key in jax.random.split(KEY, 3):
        run = sj.fit_decoy(key, target)
        assert run.converged
        assert true_distance(target, run.mixture) < 0.05


def test_chunks_a_saved_state_and_single_steps_take_one_path(target, tmp_path):
    state = stepped = sj.init_decoy(KEY, target)
    for _ in range(3):
        run = sj.fit_decoy(KEY, target, tau=1e-5, max_steps=20, state=state)
        sj.save(tmp_path / "state", run.state)
        state = sj.load(tmp_path / "state")
    objectives = []
    for _ in range(60):
        stepped, objective = sj.step_decoy(stepped, target)
        objectives.append(objective)
    assert (run.steps, run.converged) == (60, False)
    np.testing.assert_allclose(run.history.objective, objectives[40:], atol=1e-3)
    chex.assert_trees_all_close(state.mixture, stepped.mixture, atol=0.02)
    with pytest.raises(ValueError, match="another optimiser"):
        sj.step_decoy(state, target, optimizer=optax.sgd(0.1))


def test_too_few_components_are_not_certified(target):
    run = sj.fit_decoy(KEY, target, components=1, objective=sj.kl_symmetric, max_steps=30)
    assert not run.converged
    assert run.tv_bound > true_distance(target, run.mixture) > 0.05


def test_plain_d_avg_shrinks_the_covariance_and_is_refused():
    target = sj.Mixture.from_moments([1], np.zeros((1, 4)), np.eye(4)[None])
    run = sj.fit_decoy(
        KEY, target, 1, objective=sj.kl_average, optimizer=optax.lbfgs(), max_steps=20
    )
    np.testing.assert_allclose(run.mixture.covariances[0], np.eye(4) / np.sqrt(2), atol=0.01)
    assert not run.converged


def test_the_em_loss_rescues_the_surrogate_under_vmap_of_a_closure(target):
    data = target.sample(KEY, 20_000)

    def train(weight):
        def objective(f, g):
            return sj.kl_surrogate(f, g) / (1 + weight)

        return sj.fit_decoy(
            KEY, target, objective=objective, data=data, em_weight=weight, max_steps=100
        )

    runs = jax.vmap(train)(jnp.array([0.0, 10.0]))
    assert runs.converged.tolist() == [False, True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tau": 0}, "`tau`"),
        ({"components": 0}, "`components`"),
        ({"max_steps": -1}, "`max_steps`"),
        ({"em_weight": 1}, "pass `data`"),
        ({"data": np.ones((5, 3))}, r"\(rows, 4\)"),
        ({"data": np.full((5, 4), np.nan)}, "Row 0"),
    ],
)
def test_bad_options(target, options, message):
    with pytest.raises(ValueError, match=message):
        sj.fit_decoy(KEY, target, **options)
