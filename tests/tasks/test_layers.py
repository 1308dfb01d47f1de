"""A Database as a layer of a model: in modules, optimisers and checkpoints, and under `vmap`."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import splinterjax as sj
from splinterjax.kernels.runtime.devices import Device, tracing_for
from splinterjax.keys import require_secret_key
from splinterjax.schemes.messages import Limits

WEIGHTS = np.random.default_rng(0).standard_normal((40, 6), np.float32)
BIAS = np.random.default_rng(1).standard_normal(40, np.float32) * 30
QUERIES = np.random.default_rng(2).standard_normal((16, 6), np.float32)
EXACT = QUERIES @ WEIGHTS.T + BIAS[None]


@pytest.fixture(scope="module")
def layer():
    return sj.Database.from_records(WEIGHTS, bias=BIAS, gradients=True)


class Counting:
    """A server that notes the requests that are really sent, and not those that are only traced."""

    def __init__(self, database, limits=None):
        self.database, self.info, self.limits, self.seen = database, database.info, limits, []

    def respond(self, key, splinters):
        if not isinstance(splinters.seed, jax.core.Tracer):
            self.seen.append((splinters.operation, splinters.slots, splinters.seed.tobytes()))
        return sj.respond(key, self.database, splinters)


def assert_unchanged(copy, layer):
    assert jax.tree.structure(copy) == jax.tree.structure(layer)
    for found, expected in zip(jax.tree.leaves(copy), jax.tree.leaves(layer), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)


def test_a_bias_is_added_and_not_published(key, layer):
    np.testing.assert_allclose(sj.inner_products(key, QUERIES, layer), EXACT, atol=1e-3)
    assert layer.info.bias_bits is None
    for options, message in [({"metric": "l2"}, "dot products"), ({"bias": BIAS[1:]}, "shape")]:
        with pytest.raises(ValueError, match=message):
            sj.Database.from_records(WEIGHTS, **{"bias": BIAS} | options)
    with pytest.raises(TypeError, match="no gradient for its bias"):
        jax.grad(lambda bias: sj.Database.from_records(WEIGHTS, bias=bias).info.radius)(BIAS)


@pytest.mark.parametrize("public", [False, True])
def test_no_copy_changes_a_database(public, key, tmp_path):
    layer = sj.Database.from_records(WEIGHTS, bias=BIAS, gradients=True, public=public)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(layer)} <= {"int16", "int32", "uint32"}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "model", {"layer": layer})
        restored = checkpointer.restore(tmp_path / "model", {"layer": layer})["layer"]
    through_numpy = jax.tree.map(np.asarray, layer)
    for copy in (restored, pickle.loads(pickle.dumps(layer)), through_numpy):
        assert_unchanged(copy, layer)
        np.testing.assert_allclose(sj.inner_products(key, QUERIES, copy), EXACT, atol=1e-3)


def test_an_equinox_model_trains_around_its_layer(key, layer):
    class Model(eqx.Module):
        scales: jax.Array
        layer: sj.Database

    def loss(model):
        return jax.vmap(lambda x: sj.inner_products(key, x * model.scales, model.layer))(
            QUERIES
        ).sum()

    optimizer, model = optax.adamw(0.1, weight_decay=0.5), Model(jnp.ones(6), layer)
    state = optimizer.init(eqx.filter(model, eqx.is_inexact_array))
    for _ in range(2):
        gradients = eqx.filter_grad(loss)(model)
        np.testing.assert_allclose(gradients.scales, QUERIES.sum(0) * WEIGHTS.sum(0), atol=1e-3)
        updates, state = optimizer.update(gradients, state, model)
        model = eqx.apply_updates(model, updates)
    assert_unchanged(model.layer, layer)
    assert np.all(model.scales != 1)


def test_a_vmap_over_queries_sends_one_message_each_way(key, layer):
    def loss(query, server):
        return jnp.tanh(sj.inner_products(key, query, server) / 50).sum()

    expected = (1 - np.tanh(EXACT / 50) ** 2) @ WEIGHTS / 50
    for gradient in (
        lambda server: jax.vmap(jax.grad(loss), (0, None))(QUERIES, server),
        lambda server: jax.grad(lambda x: jax.vmap(loss, (0, None))(x, server).sum())(QUERIES),
    ):
        np.testing.assert_allclose(gradient(server := Counting(layer)), expected, atol=1e-5)
        assert [each[:2] for each in server.seen] == [("scores", 16), ("gradients", 16)]


def test_nested_vmaps_are_packed_and_sliced_at_the_servers_limit(key):
    server = Counting(sj.Database.from_records(WEIGHTS, bias=BIAS), Limits(batch=16))
    queries = np.stack([QUERIES, QUERIES, -QUERIES])
    indices, _ = jax.vmap(jax.vmap(lambda x: sj.nearest(key, x, server, 1)))(queries)
    np.testing.assert_array_equal(indices[..., 0], (queries @ WEIGHTS.T + BIAS).argmax(axis=-1))
    assert [slots for _, slots, _ in server.seen] == [16] * 3
    # The key is bound after packing and slicing, so even equal slices look unrelated.
    assert len({seed for *_, seed in server.seen}) == 3


def test_a_vmap_over_keys_gives_each_its_own_message(key, layer):
    keys = jax.random.split(key, 2)
    scores = jax.vmap(sj.inner_products, (0, 0, None))(keys, np.stack([QUERIES] * 2), layer)
    np.testing.assert_allclose(scores, [EXACT] * 2, atol=1e-3)
    assert np.any(scores[0] != scores[1])


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_every_task_lowers_for_accelerators(platform, key, layer):
    def tasks(key, queries, layer):
        gradient = jax.grad(lambda x: sj.inner_products(key, x, layer).sum())(queries)
        return gradient, sj.nearest(key, queries, sj.Database.from_records(queries, "l2"))

    program = (
        jax.jit(tasks)
        .trace(key, QUERIES[:10], layer)
        .lower(lowering_platforms=(platform,))
        .as_text()
    )
    # A TPU has no 64-bit floats, so there the ring's arithmetic is left to the host.
    assert ('_xla_compute_type = "host"' in program) == (platform == "tpu")
    products = [line for line in program.splitlines() if "dot_general" in line]
    assert all("HIGHEST" in line for line in products)


def test_a_tpus_eager_calls_run_on_its_host(key, layer):
    with tracing_for(Device.TPU):
        scores = sj.inner_products(key, QUERIES, layer)
    np.testing.assert_allclose(scores, EXACT, atol=1e-3)
    assert {device.platform for device in scores.devices()} == {"cpu"}


def test_a_secret_key_survives_pickle_and_its_words_any_checkpoint(key):
    words = np.asarray(jax.random.key_data(key))
    for copy in (pickle.loads(pickle.dumps(key)), sj.secret_key(words.tobytes())):
        assert require_secret_key(copy) == key
