from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from splinterjax.kernels.runtime import dispatch
from splinterjax.kernels.runtime.devices import Device, device
from splinterjax.kernels.runtime.dispatch import batch_length, kernel, per_device
from splinterjax.kernels.runtime.references import references_only


@pytest.mark.parametrize(("platform", "kind"), [("cpu", "CPU"), ("cuda", "GPU"), ("tpu", "TPU")])
def test_the_form_follows_the_platform_that_is_lowered_for(platform, kind):
    def marked(x):
        return x * (1000 + device().value)

    for form in (per_device(marked), kernel(jnp.negative)(marked)):
        traced = jax.jit(jax.vmap(form)).trace(jnp.arange(3))
        assert (
            f"<{1000 + Device[kind].value}>"
            in traced.lower(lowering_platforms=(platform,)).as_text()
        )


def test_the_default_device_is_traced_once():
    traces = []
    jax.jit(per_device(lambda x: traces.append(1) or x + 1))(1.0)
    assert len(traces) == 1


@pytest.fixture
def scaled():
    def tuned(x, y, power):
        tuned.batches.append((batch_length(x, y), len(y)))
        return x * y**power

    tuned.batches = []
    return kernel(lambda x, y, power: x * y**power)(tuned)


@pytest.mark.parametrize(("most_bytes", "longest"), [(2**27, 35), (80, 10)])
def test_nested_batches_join_within_a_bound(scaled, monkeypatch, most_bytes, longest):
    monkeypatch.setattr(dispatch, "_MOST_REPEATED_BYTES", most_bytes)
    x, y = jnp.arange(5.0), jnp.arange(7.0)
    table = jax.vmap(jax.vmap(partial(scaled, power=2), (0, None)), (None, 0))(x, y)
    np.testing.assert_array_equal(table, np.outer(y**2, x))
    assert max(scaled.batches)[0] == longest


def test_a_shared_argument_is_not_repeated_and_a_batch_may_be_empty(scaled):
    batched = jax.vmap(lambda x: scaled(x, jnp.float32(2), 3))
    assert batched(jnp.ones(4)).tolist() == [8] * 4
    assert scaled.batches == [(4, 1)]
    assert batched(jnp.ones(0)).shape == (0,)


def test_derivatives_of_any_order_come_from_the_reference(scaled):
    slope = jax.grad(lambda y: scaled(jnp.float32(2), y, 3))
    assert (slope(5.0), jax.jacfwd(slope)(5.0), jax.grad(slope)(5.0)) == (150, 60, 60)


def test_references_only_and_a_symbolic_batch_run_no_tuned_form():
    doubled = jax.jit(jax.vmap(kernel(lambda x: 2 * x)(lambda x: 3 * x)))
    assert doubled(jnp.ones(2)).tolist() == [3, 3]
    with references_only():
        assert doubled(jnp.ones(2)).tolist() == [2, 2]
        assert "splinterjax_tuned" not in str(jax.make_jaxpr(doubled)(jnp.ones(2)))
    any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b"), jnp.float32)
    assert jax.export.export(doubled)(any_batch).call(jnp.ones(3)).tolist() == [2, 2, 2]


def test_debug_nans_reports_a_kernels_nan_without_recursing():
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        jax.jit(per_device(jnp.log))(-jnp.ones(3))


def test_a_float64_scope_reaches_batching_and_lowering(scaled):
    @jax.jit
    def tiny_difference(x):
        with jax.enable_x64(True):
            return (scaled(x.astype(float), jnp.float64(1 + 2**-40), 1) - x).astype(jnp.float32)

    assert tiny_difference(jnp.float32(1)) == 2**-40
