import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dp_accounting import get_sigma_gaussian
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.mixture import GaussianMixture

import splinterjax as sj
from splinterjax.stats.private import fit as module
from splinterjax.stats.private import fit_private_classes, fit_private_mixture
from splinterjax.stats.private.mechanism import release

KEY = sj.secret_key(bytes(32))
RNG = np.random.default_rng(0)
LABELS = RNG.choice(3, 20_000, p=[0.5, 0.3, 0.2])
CENTRES = np.array([[0, 0], [9, 2], [-2, 8]])
ROWS = CENTRES[LABELS] + RNG.standard_normal((len(LABELS), 2)) @ [[1, 0.5], [0, 0.7]]


@pytest.mark.parametrize("covariance", ["full", "tied"])
def test_it_nears_the_plain_fit_from_loose_bounds(covariance):
    bounds = [-100, -300], [200, 100]
    ours = fit_private_mixture(KEY, ROWS, 3, bounds=bounds, covariance=covariance)
    plain = GaussianMixture(3, covariance_type=covariance, random_state=0).fit(ROWS)
    assert ours.log_prob(ROWS).mean() == pytest.approx(plain.score(ROWS), abs=0.03)


@given(st.integers(0, 2**32))
def test_units_offsets_and_order_do_not_matter(seed):
    rng = np.random.default_rng(seed)
    units, order = 10 ** rng.uniform(-6, 6, 2), rng.permutation(2)
    offsets = units * rng.uniform(-1e4, 1e4, 2)
    rows = ROWS[:, order] * units + offsets
    fit = fit_private_mixture(KEY, rows, 3, bounds=(offsets - 20 * units, offsets + 20 * units))
    assert fit.log_prob(rows).mean() + np.log(units).sum() == pytest.approx(-3.51, abs=0.03)


@pytest.mark.parametrize("rows", [0 * ROWS, ROWS[:, [0, 0]], 1e300 * ROWS])
@pytest.mark.parametrize("epsilon", [1e-4, 1e6])
def test_degenerate_tables_give_valid_mixtures(rows, epsilon):
    fit = fit_private_mixture(KEY, rows, 3, epsilon, bounds=(-20, 20))
    assert np.isfinite(fit.log_prob(ROWS)).all()


def test_the_noise_is_new_for_any_other_table_option_or_key():
    def means(key=KEY, rows=ROWS, epsilon=1.0, bounds=(-20, 20)):
        return np.sort(fit_private_mixture(key, rows, 3, epsilon, bounds=bounds).means, axis=0)

    nudged = ROWS.copy()
    nudged[-1, 0] += 1e-4
    others = [means(rows=nudged), means(rows=ROWS[::-1]), means(epsilon=1.00001)]
    others += [means(bounds=(-20, 20.0001)), means(jax.random.fold_in(KEY, 1))]
    np.testing.assert_array_equal(means(), means())
    assert all(np.abs(other - means()).max() > 0.01 for other in others)


def test_classes_get_noisy_counts_and_unlisted_rows_are_dropped():
    labels = np.where(LABELS == 2, 2**40, LABELS)
    fit = fit_private_classes(KEY, ROWS, labels, 3, bounds=([-9, -99], 20), covariance="spherical")
    counts = np.bincount(LABELS) * [1, 1, 0]
    assert (np.abs(fit.counts - counts) < 50).all()
    assert (fit.counts != counts).all()
    np.testing.assert_allclose(fit.joint.means[:2], CENTRES[:2], atol=0.1)
    variances = np.reshape(fit.joint.covariances, (3, -1))[:2, [0, -1]]
    np.testing.assert_allclose(variances, (1 + 0.5**2 + 0.7**2) / 2, rtol=0.15)
    np.testing.assert_allclose(fit.joint.weights, fit.counts / fit.counts.sum(), rtol=1e-5)


def test_one_planted_row_shows_no_more_than_epsilon_allows(monkeypatch):
    """Tell a table from the same with one far row, and turn the error rates into a least ε."""
    trials, keys = 2000, jax.random.split(KEY, 4000)

    @jax.jit
    def fits(keys, rows, excess):
        signal = excess * true_signal
        monkeypatch.setattr(module, "signal_for", lambda *_: signal)
        fit = jax.vmap(lambda key: fit_private_mixture(key, rows, 1, norm=1))(keys)
        return fit.means[:, 0, 0]

    def least_epsilon(excess):
        # Under jit a NaN row is left out, so both tables share one program.
        tables = (np.append(np.zeros(3), last) for last in (np.nan, 1))
        without, planted = map(fits, keys.reshape(2, -1), tables, [excess] * 2)
        assert np.isfinite(without).all()
        cuts = np.quantile(without, [0.5, 0.9, 0.99, 0.999])
        false, true = (
            (np.asarray(x)[:, None] > cuts[None]).sum(axis=0) for x in (without, planted)
        )
        low = stats.beta.ppf(1e-3, true + 1e-9, trials - true + 1)
        return np.log(max(low / stats.beta.isf(1e-3, false + 1, trials - false)))

    true_signal = module.signal_for(1, 1e-6)
    assert least_epsilon(1.0) < 1
    assert least_epsilon(2500.0) > 1


def test_a_planted_row_moves_all_the_releases_together_by_what_epsilon_allows(monkeypatch):
    """Sums add, so those of a table of one row are what that row adds to any table."""
    moved = []

    def watched(key, sums, deviations):
        scaled = jax.tree.map(lambda x, y: jnp.sum((x / y) ** 2), sums.total, deviations)
        jax.debug.callback(moved.append, sum(scaled))
        return release(key, sums, deviations)

    monkeypatch.setattr(module, "release", watched)
    options = {"bounds": (-1, 1), "covariance": "spherical"}
    jax.block_until_ready(fit_private_classes(KEY, np.ones((1, 40)), [1], 2, 2, **options))
    jax.effects_barrier()
    assert 0.4 < sum(moved) * get_sigma_gaussian(1, 1e-6) ** 2 < 1


def test_a_table_with_no_rows_is_fitted_too():
    shapes = jax.eval_shape(lambda key: fit_private_mixture(key, np.ones((0, 2)), 3, norm=1), KEY)
    assert shapes.means.shape == (3, 2)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"key": jax.random.key(0)}, TypeError, "secret_key"),
        ({"bounds": None}, TypeError, "either `bounds"),
        ({"norm": 1}, TypeError, "either `bounds"),
        ({"bounds": None, "norm": 0}, ValueError, "`norm` must be finite"),
        ({"bounds": 3}, ValueError, r"must be \(lower, upper\)"),
        ({"bounds": (0, [1, 2, 3])}, ValueError, "or 2 of them"),
        ({"bounds": (0, [1, 0])}, ValueError, "not for column 1"),
        ({"bounds": (-np.inf, np.inf)}, ValueError, "must be finite"),
        ({"bounds": (1.7e9, 1.7e9 + 100)}, ValueError, "cannot hold the range of column 0"),
        ({"epsilon": 0}, ValueError, "`epsilon`"),
        ({"epsilon": np.inf}, ValueError, "`epsilon`"),
        ({"delta": 0}, ValueError, "`delta`"),
        ({"covariance": "round"}, ValueError, "`covariance`"),
        ({"components": 0}, ValueError, "`components`"),
        ({"data": np.ones((2, 2, 2))}, ValueError, "must have shape"),
        ({"data": [[0, 1], [np.nan, 1]]}, ValueError, "Row 1"),
        ({"labels": [0.0, 1.0]}, ValueError, "must be 2 integers"),
    ],
)
def test_bad_input_is_named(changes, error, message):
    given = {"key": KEY, "data": np.eye(2), "labels": [0, 1], "classes": 2, "bounds": (0, 1)}
    with pytest.raises(error, match=message):
        fit_private_classes(**given | changes)


def test_a_gradient_is_refused():
    with pytest.raises(TypeError, match="no gradient"):
        jax.grad(lambda x: fit_private_mixture(KEY, x, 1, norm=1).means.sum())(jnp.eye(2))


def test_sharded_rows_stay_on_their_devices():
    program = """
import re, jax, numpy as np
jax.config.update("jax_num_cpu_devices", 2)
import splinterjax as sj
from splinterjax.stats.private import fit_private_classes
labels = np.arange(9002) % 2
rows = np.random.default_rng(0).standard_normal((9002, 2)) + 3 * labels[:, None]
fit = jax.jit(lambda *x: fit_private_classes(*x, 2, bounds=(-9, 9), covariance="diag"))
split = jax.NamedSharding(jax.make_mesh((2,), ("rows",)), jax.P("rows"))
inputs = sj.secret_key(bytes(32)), *jax.device_put((rows, labels), split)
compiled = fit.lower(*inputs).compile()
assert not re.search(r"\\[9002.* all-gather", compiled.as_text())
np.testing.assert_allclose(compiled(*inputs).mixtures.means[:, 0], [[0, 0], [3, 3]], atol=0.1)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
