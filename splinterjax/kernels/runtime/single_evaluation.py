"""The guard that makes hashing and encryption see the same bits. It is for privacy, not speed."""

from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from splinterjax.kernels.runtime import loops

T = TypeVar("T")


@jax.jit
def evaluated_once(values: T) -> T:
    """`values`, computed a single time for all of their uses, on every device.

    XLA may copy a computation into each of its uses, and the copies can round differently. A key
    bound to one copy could then encrypt two messages, which would show their difference.
    """
    # On a CPU a barrier alone does not stop that, but even a loop that never runs does.
    never = lax.optimization_barrier(np.False_)
    blank = partial(jax.tree.map, jnp.zeros_like)
    return lax.optimization_barrier(loops.while_loop(lambda now: now[0], blank, (never, values))[1])
