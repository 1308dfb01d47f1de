"""Train an encoder so that the clusters that EM finds in its codes agree with a few labels."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import splinterjax as sj

# The first column tells the two classes apart, and the others are noise.
rng = np.random.default_rng(0)
classes = rng.integers(2, size=400)
rows = rng.standard_normal((400, 3)) * [1, 2, 2] + np.outer(classes, [5, 0, 0])
LABELLED = 80


def shares(encoder):
    """Each row's chance of the upper cluster. EM sees every row, and no label."""
    codes = rows @ encoder
    mixture = sj.fit_mixture(jax.random.key(0), codes, 2, tol=1e-6, covariance="diag").mixture
    return mixture.responsibilities(codes)[:, mixture.means.argmax()]


def loss(encoder):
    found = shares(encoder)
    return jnp.mean((found[:LABELLED] - classes[:LABELLED]) ** 2), found


optimiser = optax.adam(0.05)


@jax.jit
def step(encoder, state):
    slopes, found = jax.grad(loss, has_aux=True)(encoder)
    updates, state = optimiser.update(slopes, state)
    return optax.apply_updates(encoder, updates), state, jnp.mean((found > 0.5) == classes)


encoder = jnp.full((3, 1), 0.5, jnp.float32)
state, accuracies = optimiser.init(encoder), []
for _ in range(40):
    encoder, state, accuracy = step(encoder, state)
    accuracies.append(float(accuracy))

print(f"The clusters matched {accuracies[0]:.0%} of the classes, and now {accuracies[-1]:.0%}.")
assert accuracies[0] < 0.85
assert accuracies[-1] > 0.95
