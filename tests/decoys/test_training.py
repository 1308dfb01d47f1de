import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import checkify

import splinterjax as sj
from tests.mixtures import mixture, moments
from tests.references import gaussians as reference
from tests.references import runnalls

KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def target():
    return mixture(np.random.default_rng(1), 3, 4, spread=2)


def true_distance(target, decoy, draws=20_000):
    pair = reference.to_numpy(target), reference.to_numpy(decoy)
    return reference.total_variation(*pair, np.random.default_rng(0), draws)


def test_a_certified_decoy_is_close_but_no_copy(target):
    run = sj.fit_decoy(KEY, target)
    assert run.converged
    assert run.stop == sj.Stop.CERTIFIED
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


@pytest.mark.parametrize("factors", [(3, 1, 1), (np.nan, 1, 1), (1, np.nan, 1), (1, 1, -1)])
def test_a_malformed_target_is_not_certified(target, factors):
    run = sj.fit_decoy(KEY, sj.Mixture(*map(jnp.multiply, jax.tree.leaves(target), factors)))
    assert (run.converged, run.stop) == (False, sj.Stop.MALFORMED)
    assert np.isnan(run.tv_bound)


@pytest.mark.parametrize("weight", [1e-2, 1e-4, 1e-9])
def test_a_rare_component_stays_rare(weight):
    _, means, covariances = moments(np.random.default_rng(2), 3, 4)
    means[0], covariances[0] = 1000, 1e-2 * np.eye(4)
    target = sj.Mixture.from_moments([weight, 0.7 - weight, 0.3], means, covariances)
    for key in jax.random.split(KEY, 5):
        for decoy in (sj.init_decoy(key, target).mixture, sj.fit_decoy(key, target).mixture):
            weights, is_near = np.asarray(decoy.weights), np.asarray(decoy.means)[:, 0] > 500
            assert weight / 2 < weights[is_near].sum() < 2 * weight


def test_the_default_objective_bounds_kl_and_falls(target):
    f, state = reference.to_numpy(target), sj.init_decoy(KEY, target)
    rows = reference.sample(f, np.random.default_rng(0), 50_000)
    kl = reference.log_prob(f, rows) - reference.log_prob(reference.to_numpy(state.mixture), rows)
    objectives = np.asarray(sj.fit_decoy(KEY, target).history.objective)[:10]
    assert kl.mean() < objectives[0] < 4 * kl.mean()
    assert (objectives[1:] < objectives[:-1]).all()


def test_vmap_certifies_overlapping_targets_to_a_small_tau():
    keys = jax.random.split(KEY, 20)
    targets = jax.vmap(lambda key: sj.random_mixture(key, 1, 8))(keys)
    runs = jax.vmap(lambda *pair: sj.fit_decoy(*pair, tau=0.003))(keys, targets)
    assert runs.converged.all()
    assert runs.steps.min() < runs.steps.max()
    assert all(true_distance(targets[i], runs.mixture[i]) < 0.003 for i in range(0, 20, 4))


def test_tau_can_be_mapped(target):
    taus = np.float32([0.3, 0.02, 0.002])
    runs = jax.vmap(lambda tau: sj.fit_decoy(KEY, target, tau=tau))(taus)
    assert runs.converged.all()
    assert runs.steps[0] < runs.steps[2]
    for index, tau in enumerate(taus):
        alone = sj.fit_decoy(KEY, target, tau=tau)
        assert true_distance(target, runs.mixture[index]) < runs.tv_bound[index] <= tau
        assert runs.tv_bound[index] == pytest.approx(float(alone.tv_bound), rel=0.01)


def test_other_limits_compile_nothing(target, caplog):
    sj.fit_decoy(KEY, target)
    with jax.log_compiles():
        runs = [sj.fit_decoy(KEY, target, tau=0.1 / n, max_steps=7 * n) for n in (1, 9, 30)]
        assert not caplog.records
        assert [len(run.history.tv) for run in runs] == [7, 63, 210]
        assert caplog.records


@pytest.mark.parametrize("is_diagonal", [False, True])
def test_the_cold_start_knows_only_draws_and_is_certified(target, is_diagonal, tmp_path):
    overall = np.cov(
        reference.sample(reference.to_numpy(target), np.random.default_rng(0), 10**5).T
    )
    if is_diagonal:
        variances = np.diagonal(target.covariances, axis1=1, axis2=2)
        target, overall = sj.Mixture(target.weights, target.means, variances), np.diag(overall)
    sj.save(tmp_path / "state", sj.init_decoy(KEY, target, start="cold"))
    state = sj.load(tmp_path / "state")
    np.testing.assert_allclose(state.mixture.covariances, [overall] * 6, rtol=0.03, atol=0.1)
    assert true_distance(target.as_full(), state.mixture.as_full()) > 0.5
    run = sj.fit_decoy(KEY, target, state=state)
    assert true_distance(target.as_full(), run.mixture.as_full()) < run.tv_bound <= 0.05
    started = jax.eval_shape(lambda: sj.fit_decoy(KEY, target, start="cold"))
    assert started.state.is_cold


def test_a_cold_start_finds_components_of_very_unlike_sizes():
    def target_of(seed):
        weights, means, covariances = moments(np.random.default_rng(seed), 8, 4, spread=3)
        return sj.Mixture.from_moments(
            weights, means, np.geomspace(1e-3, 9, 8)[:, None, None] * covariances
        )

    for seed in range(10):
        assert sj.fit_decoy(jax.random.key(seed), target_of(seed), start="cold").converged


def squared_gap(f, g):
    return jnp.sum((f.mean() - g.mean()) ** 2)


def test_a_users_objective_is_traced_in_the_users_context(target):
    def objective(f, g):
        return jnp.sum(f.means @ g.means.T) + squared_gap(f, g)

    train = jax.jit(lambda: sj.fit_decoy(KEY, target, objective=objective))
    with jax.default_matmul_precision("high"):
        assert "precision = [HIGH, HIGH]" in train.lower().as_text()


def test_checkify_sees_into_a_users_objective(target):
    def objective(f, g):
        checkify.check(squared_gap(f, g) < 0, "planted")
        return squared_gap(f, g)

    error, _ = checkify.checkify(lambda: sj.fit_decoy(KEY, target, objective=objective))()
    assert "planted" in error.get()


def test_a_users_objective_may_average_over_a_named_axis(target):
    def first_objective(shift):
        def objective(f, g):
            return squared_gap(f, g) + jax.lax.pmean(shift, "parts")

        return sj.fit_decoy(KEY, target, objective=objective, max_steps=1).history.objective[0]

    found = jax.vmap(first_objective, axis_name="parts")(jnp.array([1.0, 5.0]))
    expected = squared_gap(target, sj.init_decoy(KEY, target).mixture) + 3
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_a_healthy_run_holds_no_nan(target):
    with jax.debug_nans():
        run = sj.fit_decoy(KEY, target)
        assert np.isnan(np.asarray(run.history.tv)[0])
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(run))


def test_a_whole_run_is_saved(target, tmp_path):
    sj.save(tmp_path / "run", run := sj.fit_decoy(KEY, target, max_steps=30))
    loaded = sj.load(tmp_path / "run")
    assert jax.tree.structure(loaded) == jax.tree.structure(run)
    chex.assert_trees_all_equal(loaded, run)


def test_a_diagonal_decoy_holds_no_matrix(rng, tmp_path):
    means = rng.standard_normal((4, 768)) * np.array([[0.02], [0.02], [1], [1]])
    deviations = np.exp(means / 2)
    target = sj.Mixture.from_factors(np.arange(4.0), means, deviations)
    compiled = jax.jit(sj.fit_decoy).lower(KEY, target).compile()
    assert "768,768]" not in compiled.as_text()
    run = compiled(KEY, target)
    assert run.converged
    sj.save(tmp_path / "state", run.state)
    decoy = sj.load(tmp_path / "state").mixture
    assert decoy.covariances.shape == (8, 768)

    def log_prob(f, rows):
        parts = zip(*(np.float64(x) for x in (f.weights, f.means, f.covariances)), strict=True)
        terms = [np.log(w) - ((rows - m) ** 2 / v + np.log(v)).sum(1) / 2 for w, m, v in parts]
        return np.logaddexp.reduce(terms)

    chosen = rng.choice(4, 2000, p=np.exp(range(4)) / np.exp(range(4)).sum())
    rows = rng.normal(means[chosen], deviations[chosen])
    assert np.maximum(-np.expm1(log_prob(decoy, rows) - log_prob(target, rows)), 0).mean() < 0.05


def test_wide_and_highly_correlated_columns_certify_in_float32(rng):
    # Every direction but one is as thin as EM allows, so rounding alone sets the distance.
    common = rng.uniform(0.5, 1, 256)
    covariance = np.outer(common, common) + np.diag(1e-4 * common**2)
    target = sj.Mixture.from_moments([1], np.zeros((1, 256)), covariance[None])
    run = sj.fit_decoy(KEY, target, tau=0.025, max_steps=20)
    assert true_distance(target, run.mixture, 1000) < run.tv_bound < 0.05


def test_chunks_a_saved_state_and_single_steps_take_one_path(target, tmp_path):
    state = stepped = sj.init_decoy(KEY, target)
    for _ in range(2):
        run = sj.fit_decoy(KEY, target, tau=1e-3, max_steps=6, state=state)
        sj.save(tmp_path / "state", run.state)
        state = sj.load(tmp_path / "state")
    objectives = []
    for _ in range(12):
        stepped, objective = sj.step_decoy(stepped, target)
        objectives.append(objective)
    assert (run.steps, run.converged, run.stop) == (12, False, sj.Stop.OUT_OF_STEPS)
    np.testing.assert_allclose(run.history.objective, objectives[6:], atol=1e-5)
    chex.assert_trees_all_close(state.mixture, stepped.mixture, atol=1e-4)


@pytest.mark.parametrize("other", [optax.sgd(0.1), optax.adabelief(lambda step: 0.1)])
def test_another_optimiser_is_refused(target, other):
    with pytest.raises(ValueError, match="another optimiser"):
        sj.step_decoy(sj.init_decoy(KEY, target), target, optimizer=other)


def test_a_diverging_decoy_recovers_or_says_so(target):
    optimizer = optax.inject_hyperparams(optax.sgd)(learning_rate=0.1)
    start = sj.init_decoy(KEY, target, optimizer=optimizer)

    def train(rate):
        own = optax.tree.set(start.optimizer_state, learning_rate=jnp.float32(rate))
        state = dataclasses.replace(start, optimizer_state=own)
        return sj.fit_decoy(KEY, target, optimizer=optimizer, state=state)

    recovered, lost = train(30), train(1e12)
    assert recovered.state.setbacks > 0
    assert true_distance(target, recovered.mixture) < recovered.tv_bound <= 0.05
    assert (lost.converged, lost.stop) == (False, sj.Stop.DIVERGED)
    assert "diverged" in sj.Stop(int(lost.stop)).cause
    chex.assert_trees_all_close(lost.mixture, start.mixture)
    assert true_distance(target, lost.mixture) < lost.tv_bound


def test_a_smaller_decoy_never_loses_to_greedy_merging(rng):
    for spread, stop in ((0.5, None), (1, None), (10, sj.Stop.TOO_FEW_COMPONENTS)):
        target = mixture(rng, 12, 2, spread)
        merged = sj.Mixture(*runnalls.merge_down(reference.to_numpy(target), 4))
        start = sj.init_decoy(KEY, target, 4).mixture
        np.testing.assert_allclose(start.covariances, merged.covariances, rtol=1e-3, atol=1e-4)
        run = sj.fit_decoy(KEY, target, 4)
        assert true_distance(target, run.mixture) < min(true_distance(target, merged), run.tv_bound)
        assert stop in (None, run.stop)


@pytest.mark.parametrize(("dtype", "components"), [(np.float32, 2), (np.float64, 6)])
def test_a_run_keeps_the_targets_type(x64, target, dtype, components):
    typed = jax.tree.map(lambda leaf: leaf.astype(dtype), target)
    run = jax.eval_shape(lambda f: sj.fit_decoy(KEY, f, components), typed)
    assert {leaf.dtype for leaf in jax.tree.leaves((run.mixture, run.tv_bound))} == {
        np.dtype(dtype)
    }


def test_a_gradient_is_an_error(target):
    def mean(target):
        return sj.fit_decoy(KEY, target).mixture.means.mean()

    with pytest.raises(TypeError, match="no gradient"):
        jax.grad(mean)(target)
    slope = jax.grad(lambda f: mean(jax.lax.stop_gradient(f)) * f.weights[0])(target)
    assert slope.weights[0] == mean(target)


def test_plain_d_avg_shrinks_the_covariance_and_is_refused():
    target = sj.Mixture.from_moments([1], np.zeros((1, 4)), np.eye(4)[None])
    run = sj.fit_decoy(
        KEY, target, 1, objective=sj.kl_average, optimizer=optax.lbfgs(), max_steps=20
    )
    np.testing.assert_allclose(run.mixture.covariances[0], np.eye(4) / np.sqrt(2), atol=0.01)
    assert (run.converged, run.stop) == (False, sj.Stop.WRONG_OBJECTIVE)
    assert "not least at the target" in sj.Stop(int(run.stop)).cause


def test_a_sound_objective_that_runs_out_of_steps_is_not_blamed(target):
    run = sj.fit_decoy(KEY, target, objective=sj.kl_symmetric, max_steps=2)
    assert run.stop == sj.Stop.OUT_OF_STEPS


def test_the_em_loss_rescues_the_surrogate_under_vmap_of_a_closure(target):
    data = target.sample(KEY, 20_000)

    def train(weight):
        def objective(f, g):
            return sj.kl_surrogate(f, g) / (1 + weight)

        return sj.fit_decoy(
            KEY, target, objective=objective, data=data, em_weight=weight, max_steps=100
        )

    runs = jax.vmap(train)(jnp.array([0.0, 10.0]))
    assert runs.stop.tolist() == [sj.Stop.WRONG_OBJECTIVE, sj.Stop.CERTIFIED]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tau": 0}, "`tau`"),
        ({"tau": 1e-9}, "the limit is 0.0002"),
        ({"tau": np.ones(2) / 2}, "jax.vmap"),
        ({"start": "hot"}, "`start`"),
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


@pytest.mark.parametrize("float_steps", [2, 4, 16])
def test_a_column_only_a_few_float_steps_wide_is_certified(target, float_steps):
    scales = np.array([1, 1, 1, 2 * float_steps])  # float32 has steps of 2 near 2·10⁷
    means = np.column_stack([target.means[:, :3], np.full(3, 20240100)])
    covariances = np.array(target.covariances)
    covariances[:, 3], covariances[:, :, 3], covariances[:, 3, 3] = 0, 0, 1
    narrow = sj.Mixture.from_moments(
        target.weights, means, covariances * np.outer(scales, scales)[None]
    )
    for key in jax.random.split(KEY, 10):
        run = sj.fit_decoy(key, narrow)
        assert true_distance(narrow, run.mixture) < run.tv_bound <= 0.05


@pytest.mark.parametrize(
    "options", [{}, {"start": "cold"}, {"components": 2}, {"objective": squared_gap}]
)
def test_a_target_may_lie_on_a_mesh_with_explicit_axes(target, options):
    mesh = jax.make_mesh((1,), ("parts",), (jax.sharding.AxisType.Explicit,))
    placed = jax.device_put(target, jax.NamedSharding(mesh, jax.P()))
    run = jax.eval_shape(lambda f: sj.fit_decoy(KEY, f, **options), placed)
    assert run.mixture.dim == target.dim
