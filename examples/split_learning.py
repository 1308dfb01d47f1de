"""Train a model on the client, around two frozen layers that only the server holds.

The server sees neither activations nor gradients. A client that trains for long enough does learn
the layers, which is why their owner has to allow gradients. Halfway, the model and its secret key
are checkpointed and restored. It is written with Equinox; in Flax NNX, wrap a layer in `nnx.data`.
"""

import tempfile
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from sklearn.datasets import load_digits

import splinterjax as sj

STEPS, BATCH, WIDTH = 80, 64, 32
rng = np.random.default_rng(0)
images, labels = load_digits(return_X_y=True)
images = images.astype(np.float32) / 16


def private_layer():
    """The server's side: one record for each output."""
    weights = rng.standard_normal((WIDTH, WIDTH), np.float32) * np.sqrt(2 / WIDTH)
    return sj.Database.from_records(weights, bias=rng.normal(0, 0.1, WIDTH), gradients=True)


class Classifier(eqx.Module):
    before: eqx.nn.Linear
    middle: tuple[sj.Database, sj.Database]
    after: eqx.nn.Linear

    def __call__(self, key, image):
        hidden = self.before(image)
        for layer in self.middle:
            hidden = sj.inner_products(key, jax.nn.gelu(hidden), layer)
        return self.after(jax.nn.gelu(hidden))


def loss(model, key, images, labels):
    # The whole batch travels as one message for each layer and direction.
    logits = jax.vmap(model, (None, 0))(key, images)
    mean = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
    return mean, (logits.argmax(axis=1) == labels).mean()


optimizer = optax.adamw(1e-2)


# The key and the layers are arguments: a closure would compile them into the program.
@eqx.filter_jit
def step(state, images, labels):
    key, next_key = jax.random.split(state["key"])
    gradients, accuracy = eqx.filter_grad(loss, has_aux=True)(state["model"], key, images, labels)
    updates, moments = optimizer.update(gradients, state["optimizer"], state["model"])
    model = eqx.apply_updates(state["model"], updates)
    return {"model": model, "optimizer": moments, "key": next_key}, accuracy


def train(state):
    for _ in range(STEPS):
        batch = rng.choice(1500, BATCH)
        state, _ = step(state, images[batch], labels[batch])
    return state


first, last = jax.random.split(jax.random.key(0))
layers = private_layer(), private_layer()
model = Classifier(eqx.nn.Linear(64, WIDTH, key=first), layers, eqx.nn.Linear(WIDTH, 10, key=last))
moments = optimizer.init(eqx.filter(model, eqx.is_inexact_array))
start = {"model": model, "optimizer": moments, "key": sj.secret_key()}

# Orbax knows only JAX's own kinds of key, so it gets the key's words. Keep that folder private.
halfway = train(start)
halfway["key"] = jax.random.key_data(halfway["key"])
with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
    checkpointer.save(Path(folder) / "halfway", halfway)
    restored = checkpointer.restore(Path(folder) / "halfway", halfway)
state = train(restored | {"key": sj.secret_key(restored["key"].tobytes())})

held_out = np.split(np.arange(1500, 1500 + 4 * BATCH), 4)
accuracy = np.mean([step(state, images[batch], labels[batch])[1] for batch in held_out])
moved = sum(each.info.traffic(BATCH, back).total for each in layers for back in (False, True))
print(f"Accuracy {accuracy:.3f} on held-out digits, at {moved / 1e3:.0f} kB a step.")
assert accuracy > 0.8
assert eqx.tree_equal(state["model"].middle, layers)
