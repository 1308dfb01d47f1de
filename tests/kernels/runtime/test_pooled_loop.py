import jax
import jax.numpy as jnp
import numpy as np
import pytest

from splinterjax.kernels.runtime.pooled_loop import pooled_loop


@pytest.mark.parametrize(("item_bytes", "width"), [(2**19, 4), (4, 300)])
def test_a_slow_member_costs_only_a_narrow_tile(item_bytes, width):
    lanes = []

    def count_to(goal):
        def turn(goal, count):
            jax.debug.callback(lambda _: lanes.append(1), count)
            return count + jnp.arange(item_bytes // 4)[0] + 1, count + 1 < goal

        return pooled_loop(turn, goal, jnp.int32(0))

    goals = np.append(40, np.arange(299) % 2 + 1)
    np.testing.assert_array_equal(jax.jit(jax.vmap(count_to))(goals), goals)
    jax.effects_barrier()
    assert goals.sum() <= len(lanes) < goals.sum() + width + 40 * max(4, width // 8)
