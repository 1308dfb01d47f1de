"""A network that answers with a mixture, for a question that has two answers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import splinterjax as sj

COMPONENTS, HIDDEN = 3, 32

# Given x, the target is near +√x a quarter of the time, and otherwise near −√x.
rng = np.random.default_rng(0)
xs = rng.uniform(1, 4, 1024)
ys = rng.choice([1, -1], 1024, p=[0.25, 0.75]) * np.sqrt(xs) + 0.05 * rng.standard_normal(1024)


def predict(layers, xs):
    """A batch with one mixture for each x."""
    hidden = jnp.tanh(jnp.outer(xs - 2.5, layers["first"]) + layers["shift"][None])
    logits, means, log_deviations = jnp.split(hidden @ layers["second"].T, 3, axis=1)
    return sj.UnconstrainedMixture(logits, means[..., None], log_deviations[..., None])


def loss(layers):
    return -predict(layers, xs).log_prob(ys[:, None]).mean()


optimiser = optax.adam(optax.cosine_decay_schedule(0.02, 1000))


@jax.jit
def step(layers, state):
    updates, state = optimiser.update(jax.grad(loss)(layers), state)
    return optax.apply_updates(layers, updates), state


layers = {
    "first": rng.normal(size=HIDDEN),
    "shift": rng.normal(size=HIDDEN),
    "second": rng.normal(scale=0.1, size=(3 * COMPONENTS, HIDDEN)),
}
layers = jax.device_put(layers)
state = optimiser.init(layers)
for _ in range(1000):
    layers, state = step(layers, state)

draws = np.asarray(predict(layers, np.array([2.25])).sample(jax.random.key(0), 2000))
size, positive = np.median(np.abs(draws)), np.mean(draws > 0)
print(f"At x = 2.25 the answer is ±{size:.2f}, and it is positive {positive:.0%} of the time.")
assert abs(size - 1.5) < 0.05
assert abs(positive - 0.25) < 0.08
