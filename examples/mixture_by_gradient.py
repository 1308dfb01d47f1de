"""Fit a mixture with Adam, to a loss that EM cannot minimise: the rows were rounded to a grid."""

import jax
import numpy as np
import optax

import splinterjax as sj

# Two overlapping groups, of which only the nearest whole number was recorded.
rng = np.random.default_rng(0)
recorded = np.round(rng.normal(rng.choice([0.2, 2.6], 5000), 0.5))[:, None]
values, counts = np.unique(recorded, return_counts=True)
within_cell = np.linspace(-0.45, 0.45, 10)


def loss(free):
    """Each value's chance is the density's integral over its cell."""
    log_densities = free.log_prob(np.add.outer(values, within_cell)[..., None])
    return -jax.nn.logsumexp(log_densities, axis=1) @ (counts / counts.sum())


optimiser = optax.adam(0.02)


@jax.jit
def step(free, state):
    updates, state = optimiser.update(jax.grad(loss)(free), state)
    return optax.apply_updates(free, updates), state


start = sj.Mixture.from_moments([1, 1], [[-1], [4]], [[1], [1]])
free = start.unconstrained()
state = optimiser.init(free)
for _ in range(600):
    free, state = step(free, state)

deviations = np.sqrt(free.mixture.covariances[:, 0])
print(f"The groups have deviations of {deviations.round(2)} before rounding.")
np.testing.assert_allclose(deviations, 0.5, atol=0.03)
