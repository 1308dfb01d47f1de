import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_breast_cancer
from sklearn.mixture import GaussianMixture

import splinterjax as sj
from splinterjax.kernels.runtime import host_rows
from splinterjax.stats.em.moments import em_loss
from tests.mixtures import mixture, moments
from tests.references import gaussians as reference

KEY = jax.random.key(0)


def variances(fit):
    return np.diagonal(fit.mixture.covariances, axis1=1, axis2=2)


@pytest.fixture
def problem(rng):
    rows = reference.sample(reference.to_numpy(mixture(rng, 3, 4, spread=2)), rng, 30_011)
    return rows, mixture(rng, 3, 4)


@pytest.mark.parametrize("covariance", ["full", "diag", "tied", "spherical"])
def test_steps_match_scikit_learn(problem, covariance):
    rows, (weights, means, _) = problem[0], reference.to_numpy(problem[1])
    start = sj.Mixture.from_moments(weights, means, [np.eye(4)] * 3)
    fit = sj.fit_mixture(KEY, rows, 3, init=start, max_steps=5, tol=0, covariance=covariance)
    ones = {
        "full": [np.eye(4)] * 3,
        "diag": np.ones((3, 4)),
        "tied": np.eye(4),
        "spherical": [1] * 3,
    }
    model = GaussianMixture(3, covariance_type=covariance, max_iter=5, tol=0, means_init=means)
    model.set_params(weights_init=weights / weights.sum(), precisions_init=ones[covariance])
    with warnings.catch_warnings(action="ignore"):
        expected = sj.Mixture.from_sklearn(model.fit(rows))
    assert (fit.steps, fit.converged) == (5, False)
    np.testing.assert_allclose(fit.mixture.means, expected.means, atol=2e-4)
    np.testing.assert_allclose(fit.mixture.covariances, expected.covariances, atol=5e-4)
    assert fit.log_likelihood == pytest.approx(model.score(rows), abs=1e-4)
    assert fit.mixture.to_sklearn().covariance_type == covariance


def test_a_converged_start_has_converged_after_one_step(problem):
    rows, start = problem
    fit = sj.fit_mixture(KEY, rows, 3, init=start)
    assert fit.converged
    assert sj.fit_mixture(KEY, rows, 3, init=fit.mixture, max_steps=1).converged
    assert not sj.fit_mixture(KEY, rows, 3, init=start, max_steps=1).converged


def test_restarts_keep_the_best_run(rng):
    rows = rng.standard_normal((300, 40)) + 2 * rng.standard_normal((30, 40)).repeat(10, axis=0)
    fit = partial(sj.fit_mixture, data=rows, components=8, covariance="diag")
    gains = [fit(key, restarts=5)[1] - fit(key)[1] for key in jax.random.split(KEY, 5)]
    assert min(gains) > -1e-4
    assert max(gains) > 0.1
    best = fit(KEY, restarts=5)
    exact = reference.log_prob(reference.to_numpy(best.mixture), rows).mean()
    assert best.log_likelihood == pytest.approx(exact, abs=1e-3)
    with pytest.raises(ValueError, match="restart from `init`"):
        fit(KEY, restarts=2, init=best.mixture)


def two_clusters(rng):
    rows = rng.standard_normal((1000, 2))
    rows[:400, 0] += 12
    return rows


def score_and_own_score(rows, components):
    fit, rows = sj.fit_mixture(KEY, rows, components), np.asarray(rows, float)
    return fit.log_likelihood, reference.log_prob(reference.to_numpy(fit.mixture), rows).mean()


@given(st.integers(0, 2**31 - 1))
def test_units_offsets_and_order_do_not_change_the_fit(seed):
    rng, key = np.random.default_rng(seed), jax.random.key(seed)
    rows = reference.sample(reference.Mixture64(*moments(rng, 3, 3, spread=3)), rng, 2000)
    scales, order = 10 ** rng.uniform(-6, 6, 3), rng.permutation(3)
    offsets = rng.choice([0, 1e3], 3) * scales
    plain = sj.fit_mixture(key, rows, 4)
    changed = sj.fit_mixture(key, (rows * scales + offsets)[:, order], 4)
    means = (np.float64(changed.mixture.means)[:, np.argsort(order)] - offsets) / scales
    np.testing.assert_allclose(means, plain.mixture.means, atol=0.01)
    score = changed.log_likelihood + np.log(scales).sum()
    assert score == pytest.approx(float(plain.log_likelihood), abs=1e-3)


def test_clusters_are_found_beside_a_wider_column_for_every_key(rng):
    rows = two_clusters(rng) * [1, 100]
    for key in jax.random.split(KEY, 50):
        means = sj.fit_mixture(key, rows, 2).mixture.means
        np.testing.assert_allclose(np.sort(means[:, 0]), [0, 12], atol=0.2)


def test_an_offset_is_fitted_and_scored_honestly_or_refused(rng):
    rows = two_clusters(rng)
    found, own = score_and_own_score(rows + np.array([0, 1e6]), 2)
    assert found == pytest.approx(own, abs=1e-4)
    assert own == pytest.approx(score_and_own_score(rows, 2)[1], abs=0.005)
    rows[:, 1] = 1_700_000_050 + rng.uniform(0, 20, 1000)
    with pytest.raises(ValueError, match=r"Column 1 of `data`.*Subtract its mean"):
        sj.fit_mixture(KEY, rows, 2)


def test_floors_do_not_blur_a_thin_direction(rng, x64):
    a = 100 * rng.standard_normal(1000)
    rows = np.column_stack([a, a + 0.05 * rng.standard_normal(1000), 1.7e9 + 20 * rng.random(1000)])
    covariance = np.asarray(sj.fit_mixture(KEY, rows, 1).mixture.covariances[0])
    assert np.sqrt(covariance @ [1, -1, 0] @ [1, -1, 0]) == pytest.approx(0.05, rel=0.05)
    np.testing.assert_allclose(covariance, np.cov(rows.T, bias=True), rtol=1e-6)


def test_held_out_rows_of_breast_cancer_score_no_worse_than_in_scikit_learn(rng):
    gains = []
    for seed in range(5):
        seen, unseen = np.split(rng.permutation(load_breast_cancer().data), [450])
        theirs = GaussianMixture(2, random_state=seed).fit(seen).score(unseen)
        ours = reference.to_numpy(sj.fit_mixture(jax.random.key(seed), seen, 2).mixture)
        gains.append(reference.log_prob(ours, unseen).mean() - theirs)
    assert np.mean(gains) > 0


def test_a_data_frame_of_dummies_is_fitted(rng):
    frame = pd.get_dummies(pd.DataFrame({"colour": rng.choice(list("rgb"), 2000)}))
    found, own = score_and_own_score(frame, 4)
    assert found == pytest.approx(own, abs=0.05)


def test_streaming_gives_the_same_fit(problem, tmp_path, monkeypatch):
    np.save(tmp_path / "rows.npy", problem[0] + 1000)
    rows, weights = np.load(tmp_path / "rows.npy", mmap_mode="r"), np.arange(30_011) % 3
    resident = sj.fit_mixture(KEY, rows, 3, weights)
    monkeypatch.setattr(host_rows, "_WHOLE_BYTES", 0)
    monkeypatch.setattr(host_rows, "_CPU_BLOCK_BYTES", 2**17)
    streamed = sj.fit_mixture(KEY, rows, 3, weights)
    assert streamed.converged
    assert streamed.steps == resident.steps
    np.testing.assert_allclose(streamed.mixture.means, resident.mixture.means, atol=1e-3)
    exact = reference.log_prob(reference.to_numpy(streamed.mixture), rows)
    assert streamed.log_likelihood == pytest.approx(np.average(exact, weights=weights), abs=1e-4)


@pytest.mark.parametrize(("spare", "is_sent_once"), [(1, True), (0, False)])
def test_blocks_are_sent_once_if_the_device_has_room(problem, monkeypatch, spare, is_sent_once):
    sent, take = [], host_rows.HostRows.take
    monkeypatch.setattr(host_rows.HostRows, "take", lambda *x: sent.append(x[1]) or take(*x))
    monkeypatch.setattr(host_rows, "_spare_bytes", lambda device: spare)
    monkeypatch.setattr(host_rows, "_WHOLE_BYTES", 0)
    monkeypatch.setattr(host_rows, "_CPU_BLOCK_BYTES", 2**17)
    sj.fit_mixture(KEY, problem[0], 3, np.arange(30_011) % 3, max_steps=3)
    starts = [span.start for span in sent if isinstance(span, slice)]
    assert len(set(starts)) == 8
    assert (len(starts) == 8) == is_sent_once


def test_an_offset_or_distant_clusters_do_not_cancel_in_float32(rng):
    rows = [1, 0.01] * rng.standard_normal((1000, 2)) + np.tile([[1e4, -1e3], [1e4, 1e3]], (500, 1))
    fit = sj.fit_mixture(KEY, np.float32(rows), 2)
    np.testing.assert_allclose(variances(fit), [[1, 1e-4]] * 2, rtol=0.2)


def test_gross_outliers_cost_no_more_than_in_float64(rng):
    rows = 4000 + 20 * reference.sample(reference.to_numpy(mixture(rng, 2, 3)), rng, 2000)
    rows[[5, 900]] = [[7e5, 4000, 86], [300, 5e5, 4000]]
    fit = sj.fit_mixture(KEY, np.float32(rows), 4)
    assert fit.log_likelihood > GaussianMixture(4, random_state=0).fit(rows).score(rows) - 0.15


def test_fewer_rows_than_dimensions(rng):
    fit = sj.fit_mixture(KEY, np.float32(100 * rng.standard_normal((20, 40))), 2)
    assert np.isfinite(fit.log_likelihood)
    assert np.linalg.eigvalsh(reference.to_numpy(fit.mixture).covariances).min() > 0


@pytest.mark.parametrize(
    ("shrinkage", "used", "share"),
    [(None, 20, 0.75 * 5 / 6), (None, 120, 0), (0, 20, 0), (0.3, 120, 0.3), (1, 120, 1)],
)
def test_a_covariance_shrinks_by_its_support_or_as_asked(rng, shrinkage, used, share):
    rows, weights = (
        rng.standard_normal((120, 40)) + rng.standard_normal((120, 1)),
        np.arange(120) < used,
    )
    plain = np.cov(rows[:used].T, bias=True)
    found = sj.fit_mixture(KEY, rows, 1, 7.0 * weights, shrinkage=shrinkage).mixture.covariances[0]
    expected = (1 - share) * plain + share * np.diag(np.diag(plain))
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_components_with_fewer_rows_than_columns_give_new_rows_a_usable_density(rng):
    seen, unseen = np.split(rng.standard_normal((400, 40)) + np.tile([[0], [5]], (200, 1)), [40])
    truth = -20 * np.log(2 * np.pi * np.e) - np.log(2)
    assert sj.fit_mixture(KEY, seen, 2).mixture.log_prob(unseen).mean() > truth - 20
    assert sj.fit_mixture(KEY, seen, 2, shrinkage=0).mixture.log_prob(unseen).mean() < truth - 1e4
    for bad in (-0.1, 2, np.nan, [0.1, 0.2]):
        with pytest.raises(ValueError, match="`shrinkage` must be"):
            sj.fit_mixture(KEY, seen, 2, shrinkage=bad)


@pytest.mark.parametrize(("usual", "rare"), [(94110, 94107), (94110, 94110), (0, 1e-3)])
def test_a_column_that_is_all_but_constant_is_no_wider_than_it_is(rng, usual, rare):
    rows = np.column_stack([1e5 * rng.standard_normal((4000, 2)), np.full(4000, usual)])
    rows[[1, 3], 2] = rare  # which the sample of the columns misses
    deviation = np.sqrt(sj.fit_mixture(KEY, rows, 2).mixture.covariance()[2, 2])
    assert deviation < max(1.3 * rows[:, 2].std(), 6e-7 * usual)


def test_a_constant_column_is_wide_enough_for_a_decoy(rng):
    rows = np.column_stack([two_clusters(rng)[:, 0], np.full(1000, 94110)])
    target = sj.fit_mixture(KEY, rows, 2).mixture
    assert all(sj.fit_decoy(key, target).converged for key in jax.random.split(KEY, 8))


def test_a_constant_column_does_not_widen_a_spherical_fit(rng):
    rows = np.column_stack([two_clusters(rng), np.zeros(1000)])
    plain, *others = (
        sj.fit_mixture(KEY, rows + np.array([0, 0, constant]), 2, covariance="spherical").mixture
        for constant in (0, 1e5, 1e8)
    )
    np.testing.assert_allclose(plain.covariances, 2 / 3, rtol=0.15)
    for other in others:
        np.testing.assert_allclose(other.covariances, plain.covariances, rtol=1e-4)


@pytest.mark.parametrize("degrees", [10, 45])
def test_thin_parallel_clusters_are_found_at_any_tilt(rng, degrees):
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    upright = rng.standard_normal((1000, 2)) * [100, 1] + np.tile([[0, 0], [0, 10]], (500, 1))
    fit = sj.fit_mixture(KEY, upright @ [[cos, sin], [-sin, cos]], 2, restarts=10)
    assert fit.log_likelihood == pytest.approx(-np.log(2 * np.pi * np.e * 100 * 2), abs=0.1)


def test_repeated_constant_and_zero_columns_in_any_units(rng):
    a = np.concatenate([rng.standard_normal(1999), [1e6]])
    rows = np.column_stack([a, a, np.full(2000, 7)])
    for table in (rows, rows * [1, 1, 0]):
        small, plain, large = (
            sj.fit_mixture(KEY, np.float32(table * s), 4, max_steps=20) for s in (1e-6, 1, 1e6)
        )
        assert np.isfinite(plain.log_likelihood)
        assert variances(plain)[plain.mixture.weights.argmax()].max() < 1
        np.testing.assert_allclose(1e12 * variances(small), variances(plain), rtol=0.01)
        np.testing.assert_allclose(1e-6 * large.mixture.means, plain.mixture.means, 1e-3, 1e-2)


def test_more_components_than_distinct_rows():
    fit = sj.fit_mixture(KEY, np.tile(np.float32([[0, 0, 1], [1, 1, 1]]), (1000, 1)), 4)
    assert fit.converged
    np.testing.assert_allclose(np.sort(fit.mixture.weights), [0, 0, 0.5, 0.5], atol=1e-6)


def test_sample_weights():
    fit = sj.fit_mixture(KEY, [0, 1, 5], 1, sample_weights=[3, 1, 0])
    assert fit.mixture.means == pytest.approx(0.25)
    assert variances(fit) == pytest.approx(0.1875, rel=1e-3)
    for weights, message in [([1, -1, 1], "Entry 1"), ([0, 0, 0], "all zero"), ([1], "shape")]:
        with pytest.raises(ValueError, match=message):
            sj.fit_mixture(KEY, [0, 1, 5], 1, sample_weights=weights)


def test_nan_is_named_or_not_converged(rng):
    tables = rng.standard_normal((2, 1000, 2))
    tables[1, 17, 1] = np.nan
    with pytest.raises(ValueError, match="Row 17 of `data` holds NaN"):
        sj.fit_mixture(KEY, tables[1], 2)
    fits = jax.jit(jax.vmap(lambda rows: sj.fit_mixture(KEY, rows, 2)))(tables)
    assert fits.converged.tolist() == [True, False]


def test_ten_million_rows_need_little_memory():
    rows = jax.ShapeDtypeStruct((10**7, 14), np.float32)
    compiled = jax.jit(lambda rows: sj.fit_mixture(KEY, rows, 8)).lower(rows).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**26


def test_the_em_loss_has_the_likelihood_s_value_and_gradient(problem):
    rows, start = jnp.asarray(problem[0]), problem[1]
    value, slopes = jax.jit(jax.value_and_grad(em_loss))(start, rows)
    shares = start.responsibilities(rows).mean(axis=0)
    np.testing.assert_allclose(-start.weights * slopes.weights, shares, atol=1e-4)
    found = value, sj.Mixture(slopes.weights + 1, slopes.means, slopes.covariances)
    expected = jax.value_and_grad(lambda f: -f.log_prob(rows).mean())(start)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-3 * np.abs(b).max())
