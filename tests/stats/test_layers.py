"""A mixture as a layer of a model: trained by optimisers, in batches and in narrow floats."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import splinterjax as sj
from tests.mixtures import mixture, moments
from tests.references import gaussians as reference

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
ROWS = np.float32(reference.sample(reference.Mixture64(*moments(RNG, 3, 2, spread=3)), RNG, 300))


def loss(model, rows=ROWS):
    return -model.log_prob(rows).mean()


def trained(model, optimiser, steps, rows=ROWS):
    def step(carry, _):
        value, slopes = jax.value_and_grad(loss)(carry[0], rows)
        updates, state = optimiser.update(slopes, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), value

    (model, _), losses = jax.lax.scan(step, (model, optimiser.init(model)), length=steps)
    return model, losses


def integral(f):
    grid = np.linspace(-20, 20, 4001)
    return np.trapezoid(np.exp(f.log_prob(grid[:, None])), grid)


@pytest.mark.parametrize("covariance", ["full", "diag"])
def test_ten_thousand_steps_of_adam_stay_finite_and_reach_em(covariance):
    fit = sj.fit_mixture(KEY, ROWS, 3, tol=1e-6, covariance=covariance)
    spreads = np.ones((3, 2)) if covariance == "diag" else [np.eye(2)] * 3
    start = sj.Mixture.from_moments(np.ones(3), fit.mixture.means + 1, spreads)
    free, losses = trained(start.unconstrained(), optax.adam(0.01), 10_000)
    assert np.isfinite(losses).all()
    assert -loss(free.mixture) > fit.log_likelihood - 0.002


def test_a_collapsing_component_and_a_weight_of_zero_stay_finite():
    rows = ROWS * np.float32([1, 0])
    start = sj.Mixture.from_moments([1, 1, 0], rows[:3], np.ones((3, 2)))
    free, losses = trained(start.unconstrained(), optax.adamw(0.1), 10_000, rows)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((free, losses)))


def test_the_parameters_give_the_mixture_back_in_any_units(rng):
    weights, means, covariances = moments(rng, 3, 3)
    units = np.array([1e-9, 1, 1e9])
    f = sj.Mixture.from_moments(weights, means * units, covariances * np.outer(units, units))
    back = f.unconstrained().mixture
    for name in ("weights", "means", "covariances"):
        np.testing.assert_allclose(getattr(back, name), getattr(f, name), rtol=1e-4)
    with pytest.raises(ValueError, match="deviations of component 1"):
        sj.Mixture.from_moments([1, 1], [[0], [0]], [[1], [1e-30]]).unconstrained()
    with pytest.raises(TypeError, match="Pass its `mixture`"):
        sj.kl_coupled(f.unconstrained(), f)
    with pytest.raises(ValueError, match="`log_scales`"):
        sj.UnconstrainedMixture(weights, means, covariances).log_prob(means)


@given(st.integers(0, 2**32))
def test_any_parameters_are_a_valid_mixture(seed):
    rng = np.random.default_rng(seed)
    size = 10 ** rng.uniform(-1, 3)
    shapes = (3,), (3, 2), (3, 2), (3, 2, 2)
    free = sj.UnconstrainedMixture(*(size * rng.standard_normal(shape) for shape in shapes))
    f = sj.Mixture.from_factors(free.logits, free.means, free.mixture.factorise()[0])
    assert f.weights.sum() == pytest.approx(1)
    assert np.isfinite(free.sample(KEY, 5)).all()


def test_adam_on_the_mixture_itself_cannot_make_more_than_a_density():
    start = sj.Mixture.from_moments([1, 1, 0.1], [[-1], [1], [9]], np.ones((3, 1)))
    moved, losses = trained(start, optax.adam(0.01), 100, ROWS[:, :1])
    assert moved.weights.min() < 0
    assert losses[-1] < losses[0]
    assert integral(moved) == pytest.approx(1, abs=1e-4)
    assert moved.log_prob([0.5]) == pytest.approx(float(moved.log_prob([[0.5]])[0]), abs=1e-5)
    with pytest.raises(ValueError, match=r"sum to 1.*unconstrained"):
        sj.kl_coupled(start, moved)
    assert np.isnan(jax.jit(sj.kl_coupled)(start, moved))


def test_it_trains_inside_an_equinox_module(rng):
    class Model(eqx.Module):
        density: sj.UnconstrainedMixture

        def log_prob(self, x):
            return self.density.log_prob(x)

    model = Model(mixture(rng, 3, 2).unconstrained())
    slopes = eqx.filter_jit(eqx.filter_grad(loss))(model)
    assert loss(eqx.apply_updates(model, jax.tree.map(lambda x: -0.01 * x, slopes))) < loss(model)


def test_it_trains_inside_an_nnx_module(rng):
    nnx = pytest.importorskip("flax.nnx", exc_type=(ImportError, AttributeError))

    class Model(nnx.Module):
        def __init__(self, start):
            self.density = nnx.data(jax.tree.map(nnx.Param, start.unconstrained()))

    @nnx.jit
    def step(model, optimiser):
        value, slopes = nnx.value_and_grad(lambda model: loss(model.density))(model)
        optimiser.update(model, slopes)
        return value

    model = Model(mixture(rng, 3, 2))
    optimiser = nnx.Optimizer(model, optax.adam(0.05), wrt=nnx.Param)
    losses = [step(model, optimiser) for _ in range(20)]
    assert losses[-1] < losses[0] - 0.5
    assert loss(model.density.mixture) < losses[-1]


def batch_of(rng, shape):
    members = [moments(rng, 3, 2) for _ in range(np.prod(shape))]
    return [np.reshape(part, (*shape, *part[0].shape)) for part in zip(*members, strict=True)]


@pytest.mark.parametrize(
    ("batch", "points"),
    [((4,), (4,)), ((4,), ()), ((4,), (5, 1)), ((4, 1), (4, 5)), ((2, 3), (3,))],
)
def test_a_batch_broadcasts_against_its_points(rng, batch, points):
    parts, x = batch_of(rng, batch), rng.standard_normal((*points, 2))
    one = np.vectorize(
        lambda *given: reference.log_prob(reference.Mixture64(*given[:3]), given[3][None])[0],
        signature="(k),(k,p),(k,p,p),(p)->()",
    )
    f = sj.Mixture.from_moments(*parts)
    np.testing.assert_allclose(f.log_prob(x), one(*parts, x), rtol=1e-5)
    assert f.responsibilities(x).shape == (*np.broadcast_shapes(batch, points), 3)


def test_each_member_of_a_batch_has_its_own_draws_and_moments(rng):
    weights, means, covariances = batch_of(rng, (2, 3))
    f = sj.Mixture.from_factors(np.log(weights[0, 0]), means, np.linalg.cholesky(covariances[:1]))
    draws = np.asarray(f.unconstrained().sample(KEY, (100, 200)))
    assert draws.shape == (100, 200, 2, 3, 2)
    offsets = draws.reshape(-1, 2, 3, 2) - np.asarray(f.mean())[None]
    np.testing.assert_allclose(offsets.mean(axis=0), 0, atol=0.05)
    found = np.einsum("nabi,nabj->abij", offsets, offsets) / len(offsets)
    np.testing.assert_allclose(found, f.covariance(), atol=0.1)
    assert abs(np.corrcoef(offsets[:, 0, 0, 0], offsets[:, 1, 0, 0])[0, 1]) < 0.03


def test_a_bad_member_of_a_batch_is_named_and_spoils_no_other(rng):
    weights, means, covariances = batch_of(rng, (4,))
    covariances[2, 1] *= -1
    with pytest.raises(ValueError, match=r"covariance of component \[2, 1\]"):
        sj.Mixture.from_moments(weights, means, covariances)
    f = jax.jit(sj.Mixture.from_moments)(weights, means, covariances)
    assert np.isnan(f.log_prob(np.zeros(2))).tolist() == [False, False, True, False]
    with pytest.raises(ValueError, match="must broadcast"):
        f.log_prob(np.zeros((3, 2)))
    with pytest.raises(ValueError, match="same leading axes"):
        sj.Mixture.from_moments(weights[:3], means, covariances)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("is_factored", [False, True])
def test_narrow_floats_are_computed_in_float32(rng, dtype, is_factored):
    build = sj.Mixture.from_factors if is_factored else sj.Mixture.from_moments
    means, spreads = rng.standard_normal((3, 384)), rng.uniform(0.5, 2, (3, 384))
    pair = [build([1, 2, 4], means + 0.015 * rng.standard_normal((3, 384)), spreads) for _ in "fg"]
    narrow = jax.tree.map(lambda leaf: leaf.astype(dtype), pair)
    wide = [
        build(
            *(np.float32(x) for x in (f.logits if is_factored else f.weights, f.means, f._spreads))
        )
        for f in narrow
    ]

    def results(f, g):
        return (
            *sj.total_variation(KEY, f, g, draws=1024),
            sj.kl_coupled(f, g),
            f.log_prob(means.astype(dtype)),
            f.sample(KEY, 2),
            f.mean(),
        )

    for found, expected in zip(results(*narrow), results(*wide), strict=True):
        assert found.dtype == np.float32
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4)
