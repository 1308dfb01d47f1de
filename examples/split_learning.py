"""Train a Flax model on the client, around a frozen layer that only the server holds.

The server sees neither activations nor gradients. A client that trains for long enough does learn
the layer, which is why its owner has to allow gradients.
"""

import flax.linen as nn
import jax
import numpy as np
import optax
from sklearn.datasets import load_digits

import splinterjax as sj

STEPS, BATCH, WIDTH = 100, 64, 32
rng = np.random.default_rng(0)
images, labels = load_digits(return_X_y=True)
images = images.astype(np.float32) / 16

# The server: one record for each output of its layer.
weights = rng.standard_normal((2 * WIDTH, WIDTH), np.float32) / np.sqrt(WIDTH)
layer = sj.Database.from_records(weights, gradients=True)


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, images, middle):
        hidden = nn.gelu(nn.Dense(WIDTH, name="before")(images))
        return nn.Dense(10, name="after")(nn.gelu(middle(hidden)))


def in_the_clear(hidden):
    return hidden @ weights.T


model, optimizer = Classifier(), optax.adam(1e-2)


def loss(params, middle, images, labels):
    logits = model.apply(params, images, middle)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


@jax.jit
def step(params, state, key, images, labels):
    def in_private(hidden):
        return sj.inner_products(key, hidden, layer)

    gradients = jax.grad(loss)(params, in_private, images, labels)
    updates, state = optimizer.update(gradients, state)
    return optax.apply_updates(params, updates), state


start = params = jax.jit(model.init, static_argnums=2)(jax.random.key(0), images, in_the_clear)
state = optimizer.init(params)
for _ in range(STEPS):
    batch = rng.choice(1500, BATCH)
    params, state = step(params, state, sj.secret_key(), images[batch], labels[batch])

# The layer in the clear is used only to judge the result.
logits = jax.jit(model.apply, static_argnums=2)(params, images[1500:], in_the_clear)
accuracy = np.mean(np.argmax(logits, axis=1) == labels[1500:])
moved = sum(layer.info.traffic(BATCH, backward).total for backward in (False, True))
print(f"Accuracy {accuracy:.3f} on held-out digits, at {moved / 1e3:.0f} kB a step.")
assert accuracy > 0.85
assert (
    np.abs(params["params"]["before"]["kernel"] - start["params"]["before"]["kernel"]).max() > 0.1
)
