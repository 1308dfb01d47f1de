"""Every public array function in every one of JAX's modes.

Each cell gives what a plain call gives, or raises our own error for a reason in docs/transforms.md.
"""

import dataclasses
import functools
import inspect
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import splinterjax as sj
from splinterjax import published
from tests.mixtures import mixture

ROWS, DIM, DEVICES = 48, 2, 2
BOUNDS = {"epsilon": 1e3, "bounds": (-8, 8)}


class Inputs(NamedTuple):
    secret: Any
    key: Any
    f: Any
    g: Any
    rows: Any
    queries: Any
    matrices: Any


# These have a batch axis of their own. A batch of any other input goes through `vmap`.
BATCHED = {"rows", "queries", "matrices"}


@functools.cache
def inputs(seed):
    rng = np.random.default_rng(seed)
    rows = rng.standard_normal((ROWS, DIM)) + 4 * (np.arange(ROWS) % 2)[:, None] - 2
    matrices = rng.standard_normal((DEVICES, 3, 3)) / 4 + np.eye(3)
    arrays = (jnp.asarray(array, jnp.float32) for array in (rows, rows[:DEVICES], matrices))
    f, g = mixture(rng, 2, DIM, spread=3), mixture(rng, 2, DIM, spread=3)
    return Inputs(sj.secret_key(bytes([seed]) * 32), jax.random.key(seed), f, g, *arrays)


@functools.cache
def database(**options):
    with jax.ensure_compile_time_eval():
        return sj.Database.from_records(np.asarray(inputs(9).rows[:8]), **options)


def three_steps(secret_key, server, splinters, secret):
    return sj.unsplint(secret, sj.respond(secret_key, server, splinters))


def step_decoy(a):
    return sj.step_decoy(sj.init_decoy(a.key, a.f), a.f)[0].mixture


def fit_decoy(a):
    run = sj.fit_decoy(a.key, a.f, tau=0.3, max_steps=8)
    return run.mixture, run.converged


def fit_decoy_with_an_objective(a):
    def objective(target, decoy):
        return sj.kl_symmetric(target, decoy)

    return sj.fit_decoy(a.key, a.f, tau=0.3, objective=objective, max_steps=2).mixture


def fit_mixture(a):
    return sj.fit_mixture(a.key, a.rows, 2, max_steps=3).mixture


def fit_private_classes(a):
    labels = (a.rows[:, 0] > 0).astype(jnp.int32)
    return sj.fit_private_classes(a.secret, a.rows, labels, 2, 1, **BOUNDS).mixtures


def batch_of_mixtures(a):
    """One diagonal mixture for each row, as a network's head gives."""
    means = jnp.stack([a.rows, -a.rows], axis=1)
    mixtures = sj.Mixture.from_factors(a.rows, means, jnp.exp(means / 9))
    return mixtures.log_prob(a.rows), mixtures.sample(a.key)


def merit(a):
    kappa, bound = (
        published.condition_number(a.key, a.f, draws=64),
        published.pinsker_bound(a.f.weights),
    )
    return kappa, bound, published.convexity_condition(a.f, a.g), published.mixture_moments(a.f)


def step_modified_em(a):
    state = published.init_modified_em(a.key, a.f, a.rows)
    return published.step_modified_em(state, a.f, a.rows)[1]


def as_printed(a):
    scores = sj.inner_products(
        a.secret, a.rows[0], database(public=True), published.GaussianSplinters()
    )
    return scores, three_steps(
        a.secret, sj.Inverter(), *published.splint_matrix(a.secret, a.matrices[0])
    )


def gradient(function, name):
    def loss(value, a):
        return function(a._replace(**{name: value})).sum()

    return lambda a: jax.grad(loss)(getattr(a, name), a)


def log_prob(a):
    return a.f.log_prob(a.rows)


def solve(a):
    return sj.solve(a.secret, a.matrices, np.ones(3, np.float32), sj.Inverter())


def inner_products(a):
    return sj.inner_products(a.secret, a.queries, database(gradients=True))


def statistical(a):
    return sj.inner_products(a.secret, a.queries, database(public=True), sj.Statistical())


def divergence(name):
    return lambda a: getattr(sj, name)(a.f, a.g)


DIVERGENCES = ["kl_lower", "kl_upper", "kl_average", "kl_symmetric", "kl_coupled", "kl_surrogate"]
# Each case's input that differs between devices, or along a batch, and its function.
CASES = {
    "random_mixture": ("key", lambda a: sj.random_mixture(a.key, DIM, 2)),
    "from_moments": ("f", lambda a: a.f.from_moments(a.f.weights, a.f.means, a.f.covariances)),
    "from_factors": ("f", lambda a: a.f.from_factors(a.f.weights, a.f.means, a.g.means**2)),
    "log_prob": ("rows", log_prob),
    "log_prob-mixtures": ("f", log_prob),
    "log_prob-gradient": ("f", gradient(log_prob, "f")),
    "log_prob-rows-gradient": ("rows", gradient(log_prob, "rows")),
    "responsibilities": ("rows", lambda a: a.f.responsibilities(a.rows)),
    "bic": ("rows", lambda a: a.f.bic(a.rows)),
    "mean-covariance-as_full": ("f", lambda a: (a.f.mean(), a.f.covariance(), a.f.as_full())),
    "factorise": ("f", lambda a: a.f.factorise()),
    "sample": ("key", lambda a: a.f.sample(a.key, 4)),
    "expectation": ("f", lambda a: a.f.expectation(a.key, jnp.square, 4)),
    "marginal-condition": ("f", lambda a: (a.f.marginal(0), a.f.condition(0, 0.5))),
    "unconstrained": ("f", lambda a: a.f.unconstrained().log_prob(a.rows)),
    "batch_of_mixtures": ("rows", batch_of_mixtures),
    "logdet": ("f", lambda a: sj.logdet(a.f.covariances)),
    **{name: ("f", divergence(name)) for name in DIVERGENCES},
    "kl_average-gradient": ("g", gradient(divergence("kl_average"), "g")),
    "total_variation": ("g", lambda a: sj.total_variation(a.key, a.f, a.g, draws=64)),
    "distance_covariance": ("rows", lambda a: sj.distance_covariance(a.rows, a.rows**2)),
    "distance_correlation": ("rows", lambda a: sj.distance_correlation(a.rows[:, 0], a.rows[:, 1])),
    "fit_mixture": ("rows", fit_mixture),
    "fit_private_mixture": (
        "rows",
        lambda a: sj.fit_private_mixture(a.secret, a.rows, 1, **BOUNDS),
    ),
    "fit_private_classes": ("rows", fit_private_classes),
    "init_decoy-step_decoy": ("f", step_decoy),
    "fit_decoy": ("key", fit_decoy),
    "fit_decoy-objective": ("f", fit_decoy_with_an_objective),
    "inner_products": ("queries", inner_products),
    "inner_products-gradient": ("queries", gradient(inner_products, "queries")),
    "inner_products-statistical": ("queries", statistical),
    "nearest": ("queries", lambda a: sj.nearest(a.secret, a.queries, database(gradients=True), 2)),
    "splint-respond-unsplint": (
        "queries",
        lambda a: three_steps(
            a.secret, held := database(gradients=True), *sj.splint(a.secret, a.queries, held.info)
        ),
    ),
    "inverse": ("matrices", lambda a: sj.inverse(a.secret, a.matrices, sj.Inverter())),
    "solve": ("matrices", solve),
    "solve-gradient": ("matrices", gradient(solve, "matrices")),
    "splint_matrix": (
        "secret",
        lambda a: three_steps(a.secret, sj.Inverter(), *sj.splint_matrix(a.secret, a.matrices[0])),
    ),
    "condition_number-convexity_condition-mixture_moments-pinsker_bound": ("f", merit),
    "init_modified_em-step_modified_em": ("key", step_modified_em),
    "modified_em": ("key", lambda a: published.modified_em(a.key, a.f, a.rows, max_steps=1).steps),
    "published-splinters": ("secret", as_printed),
}
# What takes or gives files, bytes, tables or another library's objects.
NOT_OF_ARRAYS = {"connect", "serve", "save", "load", "load_run", "train_decoys", "secret_key"}
NOT_OF_ARRAYS |= {"references_only", "run_job", "log10_sample_bound", "log2_guessing_odds"}
NOT_OF_ARRAYS |= {"retrieve", "contains", "fit_table", "fit_target"}
NOT_OF_ARRAYS |= {"from_sklearn", "to_sklearn", "to_numpyro"}


def stack(*trees):
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


@dataclasses.dataclass(frozen=True)
class Case:
    """A function of the input that varies and of all the others, and two values of the first."""

    varying: str
    function: Any

    def __call__(self, value, others):
        return self.function(others._replace(**{self.varying: value}))

    @property
    def values(self):
        return [getattr(inputs(seed), self.varying) for seed in range(DEVICES)]

    def plainly(self, count=1):
        results = [self(value, inputs(0)) for value in self.values[:count]]
        return results[0] if count == 1 else stack(*results)

    def as_batch(self):
        """The function of a batch, a batch, and the results that plain calls give for it."""
        if self.varying in BATCHED:
            return self, self.values[0], self.plainly()
        return jax.vmap(self, (0, None)), stack(*self.values), self.plainly(DEVICES)


def under(setting):
    def mode(case):
        expected = case.plainly()
        with setting():
            return case.plainly(), expected

    return mode


def checked(case):
    expected = case.plainly()
    error, result = jax.jit(checkify.checkify(case, checkify.all_checks))(case.values[0], inputs(0))
    error.throw()
    return result, expected


def exported(case):
    """With mixtures as arguments, and through bytes. JAX cannot store a secret key's type."""
    given, expected = inputs(0), case.plainly()

    def function(words, *others):
        secret = jax.random.wrap_key_data(words, impl=jax.random.key_impl(given.secret))
        return jax.tree.leaves(case.function(Inputs(secret, *others)))

    arguments = jax.random.key_data(given.secret), *given[1:]
    stored = jax.export.export(jax.jit(function))(*arguments).serialize()
    return jax.export.deserialize(stored).call(*arguments), expected


def symbolic(case):
    function, batch, expected = case.as_batch()
    shapes = jax.export.symbolic_args_specs(batch, "batch, ...")
    return jax.export.export(jax.jit(function))(shapes, inputs(0)).call(batch, inputs(0)), expected


def on_each_device(case):
    def of_device(part, others):
        return stack(case(jax.tree.map(lambda leaf: leaf[0], part), others))

    expected, mesh = case.plainly(DEVICES), jax.make_mesh((DEVICES,), ("parts",))
    batch = jax.device_put(stack(*case.values), jax.NamedSharding(mesh, jax.P("parts")))
    specs = {"in_specs": (jax.P("parts"), jax.P()), "out_specs": jax.P("parts")}
    return jax.jit(jax.shard_map(of_device, mesh=mesh, **specs))(batch, inputs(0)), expected


def explicitly_sharded(case):
    function, batch, expected = case.as_batch()
    with jax.set_mesh(jax.make_mesh((DEVICES,), ("parts",), (jax.sharding.AxisType.Explicit,))):
        return function(jax.device_put(batch, jax.P("parts")), inputs(0)), expected


MODES = {
    "debug_nans": under(lambda: jax.debug_nans(True)),
    "strict_promotion": under(lambda: jax.numpy_dtype_promotion("strict")),
    "disable_jit": under(jax.disable_jit),
    "references_only": under(sj.references_only),
    "checkify": checked,
    "export": exported,
    "symbolic_batch": symbolic,
}
MESH_MODES = {"shard_map": on_each_device, "explicit_sharding": explicitly_sharded}
# Devices are fixed when JAX starts, so the cells that need several run in a program of their own.
HAS_DEVICES = os.environ.get("JAX_NUM_CPU_DEVICES") == str(DEVICES)
AVAILABLE = MODES | MESH_MODES if HAS_DEVICES else MODES

# The cells that we refuse, and the words of the error, which the docs repeat.
QUERIES = [name for name, (varying, _) in CASES.items() if varying == "queries"]
MATRICES = ["inverse", "solve", "solve-gradient"]
FITS = ["fit_mixture", "fit_private_mixture", "fit_private_classes"]
REFUSED = {
    (name, "symbolic_batch"): "must know its sizes when it is traced"
    for name in [*FITS, *QUERIES, *MATRICES, "distance_covariance", "distance_correlation"]
}


@pytest.mark.parametrize("mode", AVAILABLE)
@pytest.mark.parametrize("name", CASES)
def test_cell(name, mode):
    run = functools.partial(AVAILABLE[mode], Case(*CASES[name]))
    if reason := REFUSED.get((name, mode)):
        assert reason in (Path(__file__).parents[1] / "docs/transforms.md").read_text()
        with pytest.raises(TypeError, match=reason):
            run()
        return
    found, expected = map(jax.tree.leaves, run())
    for ours, plain in zip(found, expected, strict=True):
        assert ours.dtype == plain.dtype
        np.testing.assert_allclose(ours, plain, rtol=1e-3, atol=1e-3, equal_nan=False)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("mode", [] if HAS_DEVICES else MESH_MODES)
def test_the_cells_that_need_several_devices(mode):
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(DEVICES)}
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", __file__, "-k", mode]
    subprocess.run(command, env=os.environ | settings, check=True)


def test_no_public_function_is_left_out():
    named = [(name, getattr(home, name)) for home in (sj, published) for name in home.__all__]
    named += inspect.getmembers(sj.Mixture)
    public = {name for name, value in named if inspect.isroutine(value) and name[0] != "_"}
    assert public - NOT_OF_ARRAYS <= {part for name in CASES for part in name.split("-")}
