"""Whole programs lower for GPUs and TPUs, and hold Mosaic kernels only where those may run."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import splinterjax as sj
from splinterjax.kernels import dispatch
from splinterjax.kernels.devices import Device
from splinterjax.schemes import entries
from splinterjax.schemes.lattice.server import answer

MANY, DIM = 1024, 2


def everything(keys, secret, target, rows):
    """Each use of a Mosaic kernel, at sizes that reach it."""
    decoys = jax.vmap(partial(sj.fit_decoy, target=target))(keys).mixture
    divergences = sj.kl_lower, sj.kl_upper, sj.kl_surrogate, jax.grad(sj.kl_symmetric, 1)
    values = [jax.vmap(each, (None, 0))(target, decoys) for each in divergences]
    fit = sj.fit_mixture(keys[0], rows, 2)
    densities = sj.logdet(decoys.covariances), target.log_prob(rows)
    return values, fit, densities, jax.random.bits(secret, (99,))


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
    monkeypatch.setattr(dispatch, "_lowered_for", lambda *_: Device.HOPPER)


def for_cuda(traced):
    return traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_an_unknown_device_gets_no_mosaic_kernel(traced, platform):
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "mosaic" not in text
    assert "lapack" not in text


def test_a_recent_gpu_gets_mosaic_kernels(hopper):
    text = for_cuda(jax.jit(lambda *given: everything(*given)).trace(*arguments("float32")))
    assert text.count("@mosaic_gpu") >= 20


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


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_programs_of_retrieval_and_sets_lower_for_accelerators(platform, key):
    held = sj.ItemTable.from_items([bytes(99)] * 999, public=True).entries
    packing, like = held.grid.layout.packing(1), held.grid.layout.splinters_like(1)

    def fetch(key, rows, table):
        seeds, bodies, secrets = entries._splint_rows(key, rows, packing=packing)
        reply = answer(key, table, dataclasses.replace(like, seed=seeds[0], bodies=bodies))
        return entries._read_rows(seeds[0], secrets, reply, packing=packing)

    traced = jax.jit(fetch).trace(key, np.zeros(1, np.int32), held.table)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert ('_xla_compute_type = "host"' in text) == (platform == "tpu")
