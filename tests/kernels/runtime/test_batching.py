import threading

import jax
import jax.numpy as jnp
import numpy as np

from splinterjax.kernels.runtime.batching import in_threads


def test_calls_keep_their_order_and_the_callers_settings(x64):
    found = in_threads(lambda n: jnp.arange(n) / 2, [(3,), (1,), (2,)])
    assert [len(each) for each in found] == [3, 1, 2]
    assert all(each.dtype == np.float64 for each in found)


def test_only_values_leave_the_callers_thread():
    threads = set()

    def doubled(x):
        threads.add(threading.get_ident())
        return 2 * x

    def both(x):
        return sum(in_threads(doubled, [(x,), (x,)]))

    assert jax.grad(both)(1.0) == 4
    assert threads == {threading.get_ident()}
    assert both(1.0) == 4
    assert len(threads) > 1 or jax.default_backend() != "cpu"
