"""Every task over HTTP, beside the same task in process."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import splinterjax as sj
from splinterjax.schemes.matrix import MatrixSplinters
from splinterjax.schemes.statistical.vectors import VectorSplinters
from splinterjax.service.client.remote import RemoteServer

RECORDS = np.random.default_rng(1).normal(size=(50, 6)).astype(np.float32) + 3
QUERIES = np.random.default_rng(2).normal(size=(11, 6)).astype(np.float32) + 3
DISTANCES = -np.sum((QUERIES[:, None].astype(float) - RECORDS[None]) ** 2, axis=-1)
ITEMS = ["", "naïve", *(f"item {number}" * number for number in range(48))]
MATRICES = np.random.default_rng(3).normal(size=(2, 19, 19)) + 9 * np.eye(19)[None]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    database = sj.Database.from_records(RECORDS, "l2", gradients=True)
    members = sj.ItemSet.from_items(sj.secret_key(), ITEMS)
    held = [database, sj.ItemTable.from_items(ITEMS), members, sj.Inverter()]
    state = tmp_path_factory.mktemp("state")
    with sj.serve({"": held, "layer/0": database}, state, budget=1000, max_batch=20) as running:
        yield running


@pytest.fixture
def remote(server, request):
    return sj.connect(server.url, token=server.state.create_token(request.node.name[:60]))


def test_scores_match_those_in_process(remote, key):
    scores = sj.inner_products(key, QUERIES[0], remote)
    local = sj.inner_products(key, QUERIES[0], sj.Database.from_records(RECORDS, "l2"))
    np.testing.assert_allclose(scores, local, atol=1e-3)
    np.testing.assert_allclose(scores, DISTANCES[0], atol=1e-3)
    assert remote.remaining() == 999


def test_padding_is_neither_returned_nor_charged(remote, key):
    indices, scores = sj.nearest(key, QUERIES, remote, k=3)
    np.testing.assert_array_equal(indices, np.argsort(-DISTANCES)[:, :3])
    np.testing.assert_allclose(scores, -np.sort(-DISTANCES)[:, :3], atol=1e-3)
    assert remote.remaining() == 1000 - 11


def test_retrieval_and_sets_are_exact(remote, key):
    assert sj.retrieve(key, [1, 0, 49], remote) == [ITEMS[i].encode() for i in (1, 0, 49)]
    assert sj.contains(key, ["naïve", "naive", ""], remote).tolist() == [True, False, True]
    assert (remote.remaining(), remote.remaining("items")) == (1000 - 3, 1000 - 3)


def test_a_named_collection_stands_in_for_its_local_server(remote, key):
    layer, local = remote["layer/0"], sj.Database.from_records(RECORDS, "l2", gradients=True)
    assert (list(remote), layer is remote["layer/0"]) == (["layer/0"], True)
    assert jax.tree.structure(layer.info) == jax.tree.structure(local.info)
    for info in (layer.info, remote.info):
        assert (info.count, info.dim, info.traffic(3)) == (50, 6, local.info.traffic(3))
    np.testing.assert_allclose(sj.inner_products(key, QUERIES[0], layer), DISTANCES[0], atol=1e-3)
    with pytest.raises(KeyError, match="layer/0"):
        remote["layer/1"]
    with pytest.raises(TypeError, match="ItemTableInfo"):
        sj.retrieve(key, 0, layer)


def test_a_batch_of_float64_inverses_keeps_its_digits(remote, key, x64):
    inverses = jax.jit(sj.inverse)(key, MATRICES, remote)
    np.testing.assert_allclose(inverses, np.linalg.inv(MATRICES), atol=1e-13)
    assert remote.remaining() == 1000 - 2


def test_a_reply_of_several_pieces_arrives_whole(remote, key):
    scales = np.arange(1, 21, dtype=np.float32)[:, None, None]
    large, small = (scales * np.eye(n, dtype=np.float32)[None] for n in (200, 4))
    reply = sj.respond(key, remote, MatrixSplinters(large, small))
    np.testing.assert_allclose(reply.large, large / scales**2, rtol=1e-6)


def test_solve_under_jit_and_grad(remote, key):
    def total(matrix, server):
        return sj.solve(key, matrix, jnp.ones(19), server).sum()

    step, inverse = jax.jit(jax.value_and_grad(total)), np.linalg.inv(MATRICES[0])
    value, gradient = step(MATRICES[0], remote)
    np.testing.assert_allclose(value, inverse.sum(), rtol=1e-5)
    np.testing.assert_allclose(gradient, -np.outer(inverse.sum(0), inverse.sum(1)), atol=1e-6)
    assert np.isnan(step(np.zeros((19, 19)), remote)[0])


def test_a_layer_under_jit_grad_and_checkpoint_pays_once_each_way(remote, key):
    layer = jax.checkpoint(lambda query: jnp.sum(sj.inner_products(key, query, remote) ** 2))
    value, gradient = jax.jit(jax.value_and_grad(layer))(QUERIES[0])
    expected = -4 * DISTANCES[0] @ (QUERIES[:1] - RECORDS)
    np.testing.assert_allclose(value, np.sum(DISTANCES[0] ** 2), rtol=1e-4)
    np.testing.assert_allclose(gradient, expected, atol=1e-4 * np.linalg.norm(expected))
    assert remote.remaining() == 1000 - 2


def test_vmap_sends_one_batch_in_slices_that_the_server_takes(remote, key, monkeypatch):
    ask, sent = RemoteServer._ask, []

    def counted(server, splinters, expected):
        sent.append(splinters.slots)
        return ask(server, splinters, expected)

    monkeypatch.setattr(RemoteServer, "_ask", counted)
    queries, distances = (np.tile(part, (3, 1)) for part in (QUERIES, DISTANCES))
    scores = jax.jit(jax.vmap(lambda query: sj.inner_products(key, query, remote)))(queries)
    np.testing.assert_allclose(scores, distances, atol=1e-3)
    assert len(sent) == 2
    assert remote.remaining() == 1000 - sum(sent) == 1000 - 33


def test_a_traced_request_is_sent_only_when_it_runs(remote, key):
    splinters, _ = sj.splint(key, QUERIES[0], remote.info)

    @jax.jit
    def maybe(go):
        return jax.lax.cond(go, lambda: sj.respond(key, remote, splinters).bodies.any(), lambda: go)

    assert not maybe(False)
    assert remote.remaining() == 1000
    assert maybe(True)
    assert remote.remaining() == 999


def test_a_fault_under_jit_gives_nan_and_keeps_its_cause(server, remote, key, request, caplog):
    scores = jax.jit(lambda query: sj.inner_products(key, query, remote))
    assert np.isfinite(scores(QUERIES[0])).all()
    remote.raise_if_failed()
    server.state.revoke_token(request.node.name[:60])
    assert np.isnan(scores(QUERIES[1])).all()
    assert "missing, unknown or revoked" in caplog.text
    with pytest.raises(PermissionError, match="revoked"):
        remote.raise_if_failed()


def test_a_gradient_that_the_server_cannot_give_is_an_error(remote, key):
    splinters, _ = sj.splint_matrix(key, jnp.eye(1))

    def through(scale):
        return sj.respond(key, remote, jax.tree.map(lambda z: scale * z, splinters)).large.sum()

    with pytest.raises(TypeError, match="no gradient"):
        jax.grad(through)(1.0)


def test_what_the_server_would_refuse_is_not_sent(remote, key):
    with pytest.raises(PermissionError, match="public=True"):
        sj.respond(key, remote, VectorSplinters(QUERIES))
    with pytest.raises(ValueError, match="limit of 20"):
        jax.eval_shape(lambda: sj.inner_products(key, np.ones((21, 6)), remote))
    assert remote.remaining() == 1000
