"""The GPU's forms against their references: Mosaic's in Pallas's interpreter, and XLA's."""

import inspect
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.pallas import mosaic_gpu

from benchmarks.gpu.kernels import assert_close, cases
from splinterjax.kernels.gaussian import row_tiles
from splinterjax.kernels.gaussian.pairs import MatrixPairs, Pairs
from splinterjax.kernels.linalg import decompositions
from splinterjax.kernels.mosaic import launch as mosaic
from splinterjax.kernels.mosaic import row_kernels
from splinterjax.kernels.mosaic.pair_tables import LanePairs
from splinterjax.kernels.runtime.devices import Device, tracing_for
from splinterjax.kernels.runtime.dispatch import each_item
from tests.mixtures import mixture

if jax.__version_info__ < (0, 11):  # which has the interpreter, and does not export it yet
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams
else:
    InterpretGPUParams = mosaic_gpu.InterpretGPUParams

# The counts leave a last tile that is nearly empty.
CASES = cases(dim=3, count=130, rows=258)


@pytest.fixture(autouse=True)
def _lanes_at_any_size(monkeypatch):
    monkeypatch.setattr(mosaic, "interpret", InterpretGPUParams())
    monkeypatch.setattr(row_kernels, "_MIN_SUMMED_TILES", 2)
    monkeypatch.setattr(row_tiles, "_MIN_LANE_WORK", 0)
    monkeypatch.setattr(decompositions, "_MOSAIC_LIMITS", (20, 0))
    monkeypatch.setattr(decompositions, "_XLA_LIMITS", (20, 0))
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def check(case, kind):
    with tracing_for(kind):
        tuned = jax.jit(partial(case.call, inspect.unwrap(case.kernel))).trace(*case.arrays)
    reference = jax.jit(partial(each_item, partial(case.call, case.reference)))
    assert_close(tuned.lower().compile()(*case.arrays), reference(*case.arrays))


@pytest.mark.parametrize("name", CASES)
def test_a_mosaic_kernel_agrees_with_its_reference(name, monkeypatch):
    launches, launch = [], mosaic.launch
    monkeypatch.setattr(mosaic, "launch", lambda *given: launches.append(1) or launch(*given))
    check(CASES[name], Device.MOSAIC)
    assert launches


@pytest.mark.parametrize("name", ["factor, whitener and inverse", "gaussian terms"])
def test_xla_runs_the_same_lane_programs(name, monkeypatch):
    monkeypatch.delattr(mosaic, "launch")
    check(CASES[name], Device.GPU)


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
        for each in (form, Pairs)
    )
    assert_close(found, expected)
