import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.mixture import GaussianMixture

import splinterjax as sj
from benchmarks import reference
from splinterjax.stats import host_rows
from splinterjax.stats.moments import em_loss
from tests.mixtures import mixture

KEY = jax.random.key(0)


def variances(fit):
    return np.diagonal(fit.mixture.covariances, axis1=1, axis2=2)


@pytest.fixture
def problem(rng):
    rows = reference.sample(reference.to_numpy(mixture(rng, 3, 4, spread=2)), rng, 30_011)
    return rows, mixture(rng, 3, 4)


def test_steps_match_scikit_learn(problem):
    rows, start = problem
    fit = sj.fit_mixture(KEY, rows, 3, init=start, max_steps=5, tol=0)
    weights, means, covariances = reference.to_numpy(start)
    model = GaussianMixture(3, max_iter=5, tol=0, means_init=means, reg_covar=0)
    model.set_params(
        weights_init=weights / weights.sum(), precisions_init=np.linalg.inv(covariances)
    )
    with warnings.catch_warnings(action="ignore"):
        model.fit(rows)
    assert (fit.steps, fit.converged) == (5, False)
    np.testing.assert_allclose(fit.mixture.means, model.means_, atol=2e-3)
    np.testing.assert_allclose(fit.mixture.covariances, model.covariances_, atol=5e-3)
    assert fit.log_likelihood == pytest.approx(model.score(rows), abs=1e-3)


def test_streaming_gives_the_same_fit(problem, tmp_path, monkeypatch):
    np.save(tmp_path / "rows.npy", problem[0] + 1000)
    rows, weights = np.load(tmp_path / "rows.npy", mmap_mode="r"), np.arange(30_011) % 3
    resident = sj.fit_mixture(KEY, rows, 3, weights)
    monkeypatch.setattr(host_rows, "_RESIDENT_BYTES", 0)
    monkeypatch.setattr(host_rows, "_BLOCK_BYTES", 2**17)
    streamed = sj.fit_mixture(KEY, rows, 3, weights)
    assert streamed.converged
    assert streamed.steps == resident.steps
    np.testing.assert_allclose(streamed.mixture.means, resident.mixture.means, atol=1e-3)
    exact = reference.log_prob(reference.to_numpy(streamed.mixture), rows)
    assert streamed.log_likelihood == pytest.approx(np.average(exact, weights=weights), abs=1e-4)


def test_offsets_do_not_cancel(rng):
    noise = rng.standard_normal(1000)
    for rows in (np.float32(1e4 + noise), 1e9 + noise):
        assert variances(sj.fit_mixture(KEY, rows, 1)) == pytest.approx(noise.var(), rel=0.01)


def test_tight_distant_clusters(rng):
    rows = np.float32(0.01 * rng.standard_normal(1000) + np.tile([-1000, 1000], 500))
    np.testing.assert_allclose(variances(sj.fit_mixture(KEY, rows, 2)), 1e-4, rtol=0.2)


def test_gross_outliers_cost_no_more_than_in_float64(rng):
    rows = 4000 + 20 * reference.sample(reference.to_numpy(mixture(rng, 2, 3)), rng, 2000)
    rows[[5, 900]] = [[7e5, 4000, 86], [300, 5e5, 4000]]
    fit = sj.fit_mixture(KEY, np.float32(rows), 4)
    assert fit.log_likelihood > GaussianMixture(4, random_state=0).fit(rows).score(rows) - 0.15


def test_fewer_rows_than_dimensions(rng):
    fit = sj.fit_mixture(KEY, np.float32(100 * rng.standard_normal((20, 40))), 2)
    assert np.isfinite(fit.log_likelihood)
    assert np.linalg.eigvalsh(reference.to_numpy(fit.mixture).covariances).min() > 0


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
        np.testing.assert_allclose(1e-6 * large.mixture.means, plain.mixture.means, 1e-3, 1e-3)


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
    tables = rng.standard_normal((2, 200, 2))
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
    found = jax.jit(jax.value_and_grad(em_loss))(start, rows)
    expected = jax.value_and_grad(lambda f: -f.log_prob(rows).mean())(start)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-3 * np.abs(b).max())
