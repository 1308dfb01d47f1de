"""Whole programs lower for GPUs and TPUs, and hold Mosaic kernels only where those may run."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest

import splinterjax as sj
from splinterjax.kernels.runtime import dispatch
from splinterjax.kernels.runtime.devices import Device

MANY, DIM = 1024, 2


def many(function):
    """`function` of the target and each of a batch of mixtures."""

    def call(keys, secret, target, rows):
        batch = jax.vmap(partial(sj.random_mixture, dim=DIM, components=4))(keys)
        return jax.vmap(function, (None, 0))(target, batch)

    return call


# Each use of a Mosaic kernel, at sizes that reach it.
USES = {
    "fit_decoy": lambda keys, _, f, rows: jax.vmap(sj.fit_decoy, (0, None))(keys, f).mixture,
    "kl_lower": many(sj.kl_lower),
    "kl_upper": many(sj.kl_upper),
    "kl_surrogate": many(sj.kl_surrogate),
    "kl_symmetric's gradient": many(jax.grad(sj.kl_symmetric, 1)),
    "logdet": many(lambda _, g: sj.logdet(g.covariances)),
    "fit_mixture": lambda keys, _, f, rows: sj.fit_mixture(keys[0], rows, 2),
    "log_prob": lambda keys, _, f, rows: f.log_prob(rows),
    "secret bits": lambda keys, secret, *_: jax.random.bits(secret, (99,)),
}


def everything(*given):
    return [use(*given) for use in USES.values()]


def arguments(dtype):
    like = partial(jax.ShapeDtypeStruct, dtype=dtype)
    target = sj.Mixture(like((2,)), like((2, DIM)), like((2, DIM, DIM)))
    return jax.random.split(jax.random.key(0), MANY), sj.secret_key(), target, like((2**16, DIM))


@pytest.fixture(scope="module")
def traced():
    return jax.jit(everything).trace(*arguments("float32"))


@pytest.fixture
def hopper(monkeypatch):
    """Lower as if every GPU were an H100."""
    monkeypatch.setattr(dispatch, "_lowered_for", lambda *_: Device.MOSAIC)


def for_cuda(traced):
    return traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_an_unknown_device_gets_no_mosaic_kernel(traced, platform):
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "mosaic" not in text
    assert "lapack" not in text


@pytest.mark.parametrize("use", USES)
def test_a_recent_gpu_gets_mosaic_kernels(use, hopper):
    assert "@mosaic_gpu" in for_cuda(jax.jit(USES[use]).trace(*arguments("float32")))


def test_float64_and_second_derivatives_lower_for_a_recent_gpu(hopper, x64):
    def curvature(target, means):
        return jax.hessian(
            lambda m: sj.kl_average(target, sj.Mixture(target.weights, m, target.covariances))
        )(means)

    for dtype in ("float64", "float32"):
        target, means = arguments(dtype)[2], jnp.zeros((MANY, 2, DIM), dtype)
        text = for_cuda(jax.jit(jax.vmap(curvature, (None, 0))).trace(target, means))
        assert dtype == "float32" or "mosaic" not in text


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_matrix_and_statistical_tasks_lower_for_accelerators(platform, key):
    def tasks(key, matrix, target):
        database = sj.Database.from_records(matrix, public=True)
        scores = sj.inner_products(key, matrix[0], database, sj.Statistical(target))
        server = sj.Inverter()
        return scores, sj.inverse(key, matrix, server), sj.solve(key, matrix, matrix[0], server)

    traced = jax.jit(tasks).trace(key, jnp.eye(DIM), arguments("float32")[2])
    assert "lapack" not in traced.lower(lowering_platforms=(platform,)).as_text()
