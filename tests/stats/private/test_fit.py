import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dp_accounting import GaussianDpEvent
from dp_accounting.pld import PLDAccountant
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.mixture import GaussianMixture

import splinterjax as sj
from splinterjax.stats.private import fit as module
from splinterjax.stats.private import (
    fit_private_classes,
    fit_private_mixture,
    fit_standardised,
    schedule,
)
from splinterjax.stats.private.mechanism import ROUNDING_MARGIN, release

KEY = sj.secret_key(bytes(32))
KEYS = jax.random.split(KEY, 10)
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
    others = [means(rows=nudged), means(rows=ROWS[[0, *range(len(ROWS))]]), means(epsilon=1.00001)]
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

    def fits(keys, rows, excess):
        monkeypatch.setattr(module, "signal_for", lambda *_: excess * true_signal)
        options = {"norm": 1, "covariance": "diag"}
        fit = jax.vmap(lambda key, x: fit_private_mixture(key, x, 1, **options))(keys, rows)
        return fit.means[:, 0, 0]

    def least_epsilon(excess):
        # In a trace a NaN row is left out, so both tables share one program.
        tables = (jnp.tile(jnp.array([0, 0, 0, last]), (trials, 1)) for last in (np.nan, 1.0))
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


@pytest.mark.parametrize(("count", "looseness"), [(3000, 1), (3000, 1e30), (400, 1e30)])
def test_the_rounds_compose_to_the_whole_budget(monkeypatch, count, looseness):
    spent = []

    def watched(key, sums, deviations):
        jax.debug.callback(spent.append, sum(deviation**-2 for deviation in deviations))
        return release(key, sums, deviations)

    monkeypatch.setattr(schedule, "release", watched)
    advance = jax.jit(lambda *given: schedule.advance.__wrapped__(*given), static_argnums=0)
    monkeypatch.setattr(module, "advance", advance)
    rows = ROWS[:count] / looseness
    fit = fit_private_classes(KEY, rows, LABELS[:count], 3, bounds=(-20, 20), covariance="diag")
    jax.block_until_ready(fit)
    jax.effects_barrier()
    accountant = PLDAccountant(value_discretization_interval=5e-4)
    for signal in spent:
        accountant.compose(GaussianDpEvent(float(signal) ** -0.5 / ROUNDING_MARGIN))
    assert accountant.get_epsilon(1e-6) == pytest.approx(1, rel=2e-3)
    assert (len(spent) > 12) == (looseness > 1) or count < 3000


@pytest.mark.parametrize("covariance", ["full", "diag", "tied", "spherical"])
@given(st.integers(0, 2**32))
def test_it_finds_its_rows_anywhere_in_bounds_up_to_a_million_times_too_wide(covariance, seed):
    rng = np.random.default_rng(seed)
    skew, epsilon = rng.choice([1e-3, 0.3, 0.6]), rng.choice([1, 10, 1000])
    rows = np.expm1(skew * rng.standard_normal((10_000, 2))) / skew
    rows = (rows + rng.uniform(-1e3, 1e3, 2)) * 10 ** rng.uniform(-3, 3)
    spare = np.ptp(rows, axis=0) * 10 ** rng.choice([0, 3, 6], 2)
    below = rng.choice([0, rng.random(), 1], 2)
    bounds = rows.min(axis=0) - below * spare, rows.max(axis=0) + (1 - below) * spare
    fit = fit_private_mixture(KEY, rows, 3, epsilon, bounds=bounds, covariance=covariance)
    assert (np.abs(fit.mean() - rows.mean(axis=0)) < 0.1 * rows.std(axis=0)).all()
    np.testing.assert_allclose(np.diag(fit.covariance()) ** 0.5, rows.std(axis=0), rtol=0.15)


def flagged(rate):
    """Normal columns, a flag and a skewed column."""
    rows = np.random.default_rng(1).standard_normal((20_000, 6))
    rows[:, 2], rows[:, 4] = rows[:, 2] > stats.norm.isf(rate), np.exp(rows[:, 4])
    return rows, ([-6, -6, 0, -6, 0, -6], [6, 6, 1, 6, 100, 6])


@pytest.mark.parametrize("components", [1, 3])
@pytest.mark.parametrize(("epsilon", "error"), [(1e3, 0.02), (1e7, 0.002)])
def test_the_bias_vanishes_as_epsilon_grows(components, epsilon, error):
    rows, bounds = flagged(0.05)
    fit = fit_private_mixture(KEY, rows, components, epsilon, bounds=bounds)
    assert (np.abs(fit.mean() - rows.mean(axis=0)) < error / 5 * rows.std(axis=0)).all()
    np.testing.assert_allclose(np.diag(fit.covariance()), rows.var(axis=0), rtol=error)


@pytest.mark.parametrize("components", [1, 3])
def test_a_flag_of_one_percent_keeps_its_mean(components):
    rows, bounds = flagged(0.01)
    fits = [fit_private_mixture(key, rows, components, bounds=bounds) for key in KEYS]
    kept = np.array([fit.mean()[2] for fit in fits]) / rows[:, 2].mean()
    assert kept.min() > 1 / 2
    assert abs(kept.mean() - 1) < 1 / 3


def test_classes_that_are_far_apart_for_their_size_are_each_found():
    rows = (ROWS + 1e3 * CENTRES[LABELS])[:6000]
    fit = fit_private_classes(KEY, rows, LABELS[:6000], 3, bounds=(-1e5, 1e5), covariance="diag")
    np.testing.assert_allclose(fit.mixtures.means[:, 0], 1001 * CENTRES, atol=0.3)
    np.testing.assert_allclose(fit.mixtures.covariances[:, 0], [[1, 0.74]] * 3, rtol=0.3)


@pytest.mark.parametrize("covariance", ["full", "diag"])
def test_moving_rows_within_their_tiles_changes_no_bit(covariance):
    """Removing a row shifts all the later ones. With float sums, their rounding would show it."""
    rows = np.tile(ROWS[:1001], (100, 1))
    fits = [
        fit_private_mixture(KEY, table, 3, 1e6, bounds=(-20, 20), covariance=covariance)
        for table in (rows, np.roll(rows, 1, axis=0), RNG.permutation(rows))
    ]
    for fit in fits[1:]:
        jax.tree.map(np.testing.assert_array_equal, fit, fits[0])


def test_no_program_is_compiled_for_a_count_of_rows(caplog):
    def fit(rows, labels):
        fit_private_classes(KEY, rows, labels, 3, bounds=(-20, 20), covariance="diag")

    fit(ROWS, LABELS)
    on_device = jax.device_put((ROWS[:4321], LABELS[:4321]))
    with jax.log_compiles():
        fit(*on_device)
        fit(ROWS[:0], LABELS[:0])
        fit(np.tile(ROWS, (3, 1)), np.tile(LABELS, 3))
        assert not caplog.text
        jax.jit(jnp.sum)(on_device[0])
    assert "4321" in caplog.text


def test_standardised_rows_need_no_finding_and_may_be_nearly_collinear(rng):
    rows = np.float32(rng.standard_normal((20_000, 2)) @ [[1, 1], [0, 0.02]])
    fit = fit_standardised(KEY, rows, 3, signal=0.02)
    plain = stats.multivariate_normal(cov=np.cov(rows.T)).logpdf(rows).mean()
    assert fit.log_prob(rows).mean() == pytest.approx(plain, abs=0.05)


def test_a_table_with_no_rows_is_fitted_too():
    fit = fit_private_mixture(KEY, np.ones((0, 2)), 3, bounds=(-20, 20))
    assert np.isfinite(fit.log_prob(ROWS)).all()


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
        ({"epsilon": 1e-12, "delta": 1e-30}, ValueError, "too small"),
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
