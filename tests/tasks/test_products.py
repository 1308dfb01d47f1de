import jax
import jax.numpy as jnp
import numpy as np
import pytest

import splinterjax as sj
from tests.watching import Watched

RECORDS = np.random.default_rng(0).standard_normal((40, 6), np.float32)
QUERIES = np.random.default_rng(1).standard_normal((3, 6), np.float32)
WEIGHTS = np.random.default_rng(2).standard_normal(40, np.float32)
PLAIN = {
    "dot": lambda x: RECORDS @ x,
    "cosine": lambda x: RECORDS @ x / (jnp.linalg.norm(x) * np.linalg.norm(RECORDS, axis=1)),
    "l2": lambda x: -jnp.sum((RECORDS - x[None]) ** 2, axis=1),
}


@pytest.fixture(scope="module")
def layer():
    return sj.Database.from_records(RECORDS, gradients=True)


@pytest.mark.parametrize("metric", PLAIN)
def test_scores_and_gradients_match_the_plain_ones(metric, key):
    database = sj.Database.from_records(RECORDS, metric, gradients=True)
    scores, pull_back = jax.vjp(lambda x: sj.inner_products(key, x, database), QUERIES[0])
    exact, exact_pull_back = jax.vjp(PLAIN[metric], QUERIES[0])
    np.testing.assert_allclose(scores, exact, atol=2e-5 * np.abs(exact).max())
    (gradient,), (expected,) = pull_back(WEIGHTS), exact_pull_back(WEIGHTS)
    np.testing.assert_allclose(gradient, expected, atol=3e-5 * np.abs(expected).max())


def test_each_gradient_entry_is_accurate_for_its_own_column(key):
    records = RECORDS * np.logspace(-6, 6, 6, dtype=np.float32)
    database = sj.Database.from_records(records, gradients=True)
    gradient = jax.grad(lambda x: sj.inner_products(key, x, database) @ WEIGHTS)(QUERIES[0])
    sizes = np.linalg.norm(WEIGHTS) * np.linalg.norm(records, axis=0)
    assert np.all(np.abs(gradient - WEIGHTS @ records.astype(float)) <= 3e-5 * sizes)


def test_jit_vmap_scan_checkpoint_and_grad_together(key, layer):
    def loss(product, query):
        @jax.checkpoint
        def step(state, _):
            return jnp.tanh(product(state)[:6]), None

        return jax.lax.scan(step, query, length=2)[0].sum()

    def private(query, database):
        return loss(jax.jit(lambda x: sj.inner_products(key, x, database)), query)

    assert not jax.config.jax_enable_x64
    ours = jax.jit(jax.vmap(jax.value_and_grad(private), (0, None)))(QUERIES, layer)
    plain = jax.vmap(jax.value_and_grad(lambda query: loss(PLAIN["dot"], query)))(QUERIES)
    for found, expected in zip(ours, plain, strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-4)


def test_the_backward_pass_is_private_too(key, layer):
    server = Watched(layer)
    for query in QUERIES[:2]:
        gradient = jax.grad(lambda x: sj.inner_products(key, x, server) @ WEIGHTS)(query)
        np.testing.assert_allclose(gradient, WEIGHTS @ RECORDS, atol=1e-3)
    assert [each.operation for each in server.seen] == ["scores", "gradients"] * 2
    # The key and the cotangent were the same both times, yet the server cannot tell.
    difference = np.asarray(server.seen[1].bodies) - np.asarray(server.seen[3].bodies)
    assert np.unpackbits(difference.view(np.uint8)).mean() == pytest.approx(0.5, abs=0.01)


def test_a_gradient_that_is_not_given_is_an_error(key, layer):
    closed = sj.Database.from_records(RECORDS)

    def through(database):
        return lambda x: sj.inner_products(key, x, database).sum()

    def three_steps(x):
        splinters, secret = sj.splint(key, x, layer.info)
        return sj.unsplint(secret, sj.respond(key, layer, splinters)).sum()

    for loss in (through(closed), jax.jit(through(closed)), three_steps):
        with pytest.raises(TypeError, match="gradients=True"):
            jax.eval_shape(jax.grad(loss), QUERIES[0])
    with pytest.raises(TypeError, match="forward-mode"):
        jax.eval_shape(jax.jacfwd(through(layer)), QUERIES[0])
    with pytest.raises(TypeError, match="once"):
        jax.eval_shape(jax.hessian(lambda x: through(layer)(x) ** 2), QUERIES[0])


@pytest.mark.parametrize("options", [{}, {"gradients": True}, {"public": True, "metric": "l2"}])
def test_records_have_no_gradient(options, key):
    def loss(records, query):
        return sj.inner_products(key, query, sj.Database.from_records(records, **options)).sum()

    with pytest.raises(TypeError, match="no gradient for the records"):
        jax.eval_shape(jax.grad(loss), RECORDS, QUERIES[0])


def test_other_parameters_train_behind_a_layer_without_gradients(key):
    database = sj.Database.from_records(RECORDS, public=True)
    gradient = jax.grad(lambda w: sj.inner_products(key, QUERIES[0], database) @ w)(WEIGHTS)
    np.testing.assert_allclose(gradient, RECORDS @ QUERIES[0], atol=1e-4)


def test_a_bad_record_under_jit_scores_nan(key):
    records = RECORDS.copy()
    records[7, 2] = np.nan
    scores = sj.inner_products(key, QUERIES[0], jax.jit(sj.Database.from_records)(records))
    np.testing.assert_allclose(scores, records @ QUERIES[0], atol=1e-4)


def test_bad_arguments(key, layer):
    with pytest.raises(ValueError, match=r"shape \(\.\.\., 6\)"):
        sj.inner_products(key, np.ones(5), layer)
    with pytest.raises(TypeError, match="Expected a server"):
        sj.inner_products(key, QUERIES, RECORDS)
    with pytest.raises(TypeError, match="must be a scheme"):
        sj.inner_products(key, QUERIES, layer, scheme=sj.Lattice)


def test_the_backward_request_is_sent_whatever_the_scores_were(key, layer):
    """A server that could see it fail to come would learn the sign of a score."""
    server = Watched(layer)
    gradients = [
        jax.grad(lambda x: jnp.sqrt(sj.inner_products(key, x, server)[0]))(query)
        for query in (RECORDS[0], -RECORDS[0])
    ]
    assert [each.operation for each in server.seen] == ["scores", "gradients"] * 2
    assert np.isfinite(gradients[0]).all()
    assert np.isnan(gradients[1]).all()
