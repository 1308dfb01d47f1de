import jax
import jax.numpy as jnp
import pytest

from splinterjax.kernels.runtime.single_evaluation import evaluated_once


@pytest.mark.parametrize("is_guarded", [True, False])
def test_rounding_is_not_copied_into_each_use(is_guarded):
    def two_uses(x):
        integers = jnp.round(x * 3.7).astype(jnp.int32)
        integers = evaluated_once(integers) if is_guarded else integers
        return integers[::2] * 7, integers[::-1] + 1

    on_cpu = jax.device_put(jnp.ones(1000), jax.devices("cpu")[0])
    roundings = jax.jit(two_uses).lower(on_cpu).compile().as_text().count(" round-nearest-even(")
    assert roundings == (1 if is_guarded else 2)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_guard_stays_on_other_devices(platform):
    lowered = jax.jit(evaluated_once).trace(jnp.ones(3)).lower(lowering_platforms=(platform,))
    assert "optimization_barrier" in lowered.as_text()
