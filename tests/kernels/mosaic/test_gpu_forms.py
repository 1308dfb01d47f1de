"""The GPU's forms against their references: Mosaic's in Pallas's interpreter, and XLA's."""

import inspect
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.pallas import mosaic_gpu

from benchmarks.gpu.kernels import assert_close, cases
from splinterjax.kernels.crypto import chacha
from splinterjax.kernels.gaussian import densities, formulas, row_tiles
from splinterjax.kernels.gaussian.pairs import ComponentPairs, MatrixPairs
from splinterjax.kernels.linalg import decompositions
from splinterjax.kernels.mosaic import component_kernels, row_kernels
from splinterjax.kernels.mosaic import launch as mosaic
from splinterjax.kernels.mosaic.pair_tables import LanePairs
from splinterjax.kernels.runtime import dispatch
from splinterjax.kernels.runtime.devices import Device, tracing_for
from splinterjax.kernels.runtime.dispatch import each_item
from tests.mixtures import mixture

if jax.__version_info__ < (0, 11):  # which has the interpreter, and does not export it yet
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams
else:
    InterpretGPUParams = mosaic_gpu.InterpretGPUParams

# The counts leave a last block that is nearly empty. ChaCha20 has no dimension.
CASES = {dim: cases(dim, count=130, rows=258) for dim in (1, row_tiles.LANE_DIM)}
KERNELS = [(name, dim) for dim in CASES for name in CASES[dim] if dim == 1 or "key" not in name]


@pytest.fixture(autouse=True)
def _lanes_at_any_size(monkeypatch):
    monkeypatch.setattr(mosaic, "interpret", InterpretGPUParams())
    monkeypatch.setattr(row_kernels, "_MIN_SUMMED_TILES", 2)
    monkeypatch.setattr(row_tiles, "_MIN_LANE_WORK", 0)
    for name in ("_MOSAIC_LIMITS", "_XLA_LIMITS"):
        monkeypatch.setattr(decompositions, name, (getattr(decompositions, name)[0], 0))
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def check(case, kind):
    with tracing_for(kind):
        tuned = jax.jit(partial(case.call, inspect.unwrap(case.kernel))).trace(*case.arrays)
    reference = partial(each_item, partial(case.call, case.reference))
    # A long lane program runs operation by operation in less time than it takes to compile.
    is_long = case.kernel.__module__ == component_kernels.__name__
    expected = (reference if is_long else jax.jit(reference))(*case.arrays)
    assert_close(tuned.lower().compile()(*case.arrays), expected)


@pytest.mark.parametrize(("name", "dim"), KERNELS)
def test_a_mosaic_kernel_agrees_with_its_reference(name, dim, monkeypatch):
    launches, launch = [], mosaic.launch
    monkeypatch.setattr(mosaic, "launch", lambda *given: launches.append(1) or launch(*given))
    check(CASES[dim][name], Device.MOSAIC)
    assert launches


def test_the_kernels_make_up_the_log_densitys_whole_gradient(monkeypatch):
    def directly(plain, tuned, joins, given):
        """The interpreter's callbacks cannot pass through the primitive."""
        args = jax.tree.map(lambda x: x if isinstance(x, bool) else x[None], given[0])
        return jax.tree.map(lambda x: x[0], tuned(*args))

    mixture, columns = jax.tree.map(lambda x: x[0], cases(2, 1, 258)["log density"].arrays)
    given, weights = (mixture, columns.T), jnp.sin(columns[0])
    slopes, in_rows = jax.vjp(formulas.log_density, *given)[1](weights)
    monkeypatch.setattr(dispatch, "_dispatch", directly)
    with tracing_for(Device.MOSAIC):
        found = jax.jit(partial(densities._slopes, (True, True)))(*given, weights)
    assert_close(found, (slopes._replace(whiteners=jnp.tril(slopes.whiteners)), in_rows))


def test_the_mosaic_kernel_for_chacha_passes_its_own_check():
    assert chacha._gives_test_block(chacha._by_mosaic, Device.MOSAIC, jax.devices("cpu")[0])


@pytest.mark.parametrize(
    "name", ["factor, whitener and inverse", "gaussian terms", "log ratios", "moments"]
)
def test_xlas_forms_for_a_gpu_agree_with_their_references(name, monkeypatch):
    monkeypatch.delattr(mosaic, "launch")
    check(cases(dim=7, count=130, rows=258)[name], Device.GPU)


@pytest.mark.parametrize(
    ("form", "rows", "moving"),
    [
        (MatrixPairs, 2, (0, 1)),
        (partial(LanePairs, moving=(True, True)), 2, (0, 1)),
        (partial(LanePairs, moving=(False, True)), 2, (1,)),
        (partial(LanePairs, moving=(False, True)), 5, (1,)),
    ],
)
def test_pair_tables_and_their_gradients_agree_with_the_reference(rng, form, rows, moving):
    parts, weights = (mixture(rng, 2, 3), mixture(rng, 3, 3)), rng.standard_normal((2, rows, 5))

    def weighted(form, *parts):
        # Only the symmetric part of a covariance's gradient has a meaning.
        pairs = form(
            *(type(x)(x.weights, x.means, (x.covariances + x.covariances.mT) / 2) for x in parts)
        )
        tables = jnp.stack([pairs.cross_entropies(rows), pairs.log_overlaps(rows)])
        return jnp.sum(weights * tables), tables

    found, expected = (
        jax.jit(jax.grad(partial(weighted, each), moving, has_aux=True))(*parts)
        for each in (form, ComponentPairs)
    )
    assert_close(found, expected)
