import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import splinterjax as sj
from tests.mixtures import mixture, moments
from tests.references import gaussians as reference

DIM = 14


@pytest.fixture
def records(rng):
    return rng.standard_normal((9, DIM), np.float32)


@pytest.fixture
def database(records):
    return sj.Database.from_records(records, public=True)


@pytest.fixture
def scheme(key):
    return sj.Statistical(
        sj.random_mixture(key, DIM, 8), sj.random_mixture(jax.random.key(1), DIM, 8)
    )


def worst_error(scores, queries, records):
    queries, records = np.float64(queries), np.float64(records)
    scale = np.linalg.norm(queries, axis=-1, keepdims=True) * np.linalg.norm(records, axis=-1)
    return np.max(np.abs(scores - queries @ records.T) / scale)


@jax.jit
def with_fresh_sets(key, queries, database, scheme):
    keys = jax.random.split(key, len(queries))
    return jax.vmap(sj.inner_products, (0, 0, None, None))(keys, queries, database, scheme)


def test_the_worst_of_100_000_fresh_sets(key, rng, records, database, scheme):
    queries = rng.standard_normal((100_000, DIM)) * 10 ** rng.uniform(-8, 8, (100_000, DIM))
    assert worst_error(with_fresh_sets(key, queries, database, scheme), queries, records) < 1e-5

    # Like a raw sensor table: a large offset, small spread, and rare gross outliers.
    weights, means, covariances = moments(rng, 8, DIM)
    weights[:3], means[:3, :4] = 1e-4, means[:3, :4] * 2e4
    raw = sj.Mixture.from_moments(weights, 4000 + 10 * means, 30 * covariances)
    bulk = reference.Mixture64(*(leaf[3:] for leaf in reference.to_numpy(raw)))
    queries = reference.sample(bulk, rng, 100_000)
    scores = with_fresh_sets(key, queries, database, sj.Statistical(raw, raw))
    assert worst_error(scores, queries, records) < 1e-5


def test_fresh_sets_hold_one_tile_of_replies_at_a_time(key, scheme):
    database = sj.Database.from_records(np.ones((500, DIM)), public=True)
    program = with_fresh_sets.lower(key, jnp.ones((4000, DIM)), database, scheme).compile()
    memory = program.memory_analysis()
    if jax.default_backend() == "cpu":
        assert memory.temp_size_in_bytes < 3 * memory.output_size_in_bytes


def test_splinters_do_not_depend_on_the_query(key, rng, database, scheme):
    queries = rng.standard_normal((2, DIM)), np.zeros((2, DIM))
    (first, secret), (second, _) = (sj.splint(key, q, database.info, scheme) for q in queries)
    assert [leaf.shape for leaf in jax.tree.leaves(first)] == [(72, DIM)]
    np.testing.assert_array_equal(first.vectors, second.vectors)
    assert repr(secret) == "VectorSecret(<hidden>)"


def test_decoys_are_shuffled_in_from_every_mixture_and_carry_no_weight(key, rng):
    def at(mean):
        return sj.Mixture.from_moments(jnp.ones(1), jnp.full((1, 1), mean), jnp.ones((1, 1, 1)))

    scheme = sj.Statistical(at(0.0), jax.vmap(at)(jnp.array([-50.0, 50.0])), decoys=6)
    info = sj.Database.from_records([[1.0]], public=True).info
    splinters, secrets = jax.vmap(lambda k: sj.splint(k, [1.0], info, scheme))(
        jax.random.split(key, 2000)
    )
    values = np.asarray(splinters.vectors[..., 0])
    is_decoy = np.abs(values) > 25
    assert (is_decoy.sum(axis=1) == 6).all()
    np.testing.assert_array_equal(secrets.coefficients[:, 0] == 0, is_decoy)
    assert stats.chisquare(is_decoy.sum(axis=0)).pvalue > 0.001
    assert stats.chisquare(np.sort(is_decoy).sum(axis=0)).pvalue < 1e-9  # unshuffled
    assert stats.kstest(values[~is_decoy], "norm").pvalue > 0.001
    assert np.mean(values[is_decoy] > 0) == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("metric", ["dot", "cosine", "l2"])
def test_metrics_and_batch_shapes(key, rng, records, metric):
    queries = rng.standard_normal((2, 3, DIM))
    lengths = np.linalg.norm(queries, axis=-1, keepdims=True) * np.linalg.norm(records, axis=-1)
    expected = {
        "dot": queries @ records.T,
        "cosine": queries @ records.T / lengths,
        "l2": -((queries[..., None, :] - records) ** 2).sum(axis=-1),
    }
    database = sj.Database.from_records(records, metric, public=True)
    scores = sj.inner_products(key, queries, database, sj.Statistical())
    np.testing.assert_allclose(scores, expected[metric], atol=5e-5)


def test_gradients_reach_queries_and_records(key, rng, records):
    def total(query, records):
        database = sj.Database.from_records(records, public=True)
        return sj.inner_products(key, query, database, sj.Statistical()).sum()

    query = rng.standard_normal(DIM)
    slopes = jax.jit(jax.grad(total, (0, 1)))(query, records)
    np.testing.assert_allclose(slopes[0], records.sum(axis=0), atol=1e-5)
    np.testing.assert_allclose(slopes[1], np.tile(query, (9, 1)), atol=1e-5)


def test_a_query_unlike_the_target_is_refused_and_spares_the_rest(key, rng, records, database):
    _, means, covariances = moments(rng, 1, DIM)
    scheme = sj.Statistical(sj.Mixture.from_moments([1], 1e5 + means, covariances))
    queries = np.stack([np.full(DIM, 1e5), np.eye(DIM)[0], np.zeros(DIM)])
    with pytest.raises(ValueError, match=r"query 1 .* unlike the splinters"):
        sj.inner_products(key, queries, database, scheme)
    scores = jax.jit(sj.inner_products)(key, queries, database, scheme)
    assert worst_error(scores[:1], queries[:1], records) < 1e-5
    np.testing.assert_array_equal(scores[1:, 0], [np.nan, 0])


def test_refusals(key, rng, records, database, scheme):
    queries = np.ones((2, DIM))
    with pytest.raises(ValueError, match="public=True"):
        sj.inner_products(key, queries, sj.Database.from_records(records), scheme)
    with pytest.raises(TypeError, match="secret_key"):
        sj.inner_products(jax.random.key(0), queries, database, scheme)
    with pytest.raises(ValueError, match="`target` must have dimension 14"):
        sj.inner_products(key, queries, database, sj.Statistical(mixture(rng, 3, 2)))
    queries[1, 0] = np.inf
    with pytest.raises(ValueError, match="Query 1 holds NaN"):
        sj.inner_products(key, queries, database, scheme)


def test_a_decoy_that_holds_nan_is_named(key, records, database, scheme):
    batch = jax.tree.map(lambda leaf: np.stack([leaf] * 3), scheme.decoy)
    batch.covariances[1, 4, 0, 0] = np.nan
    with pytest.raises(ValueError, match="Decoy 1 of `decoy` holds NaN"):
        sj.splint(key, records, database.info, sj.Statistical(scheme.target, batch))


def test_distances_with_a_target_fitted_to_rows_far_from_the_origin(key, rng, scheme):
    weights, means, covariances = moments(rng, 8, DIM)
    raw = sj.Mixture.from_moments(weights, 40_000 + 10 * means, 30 * covariances)
    records, queries = reference.sample(reference.to_numpy(raw), rng, 40).reshape(2, 20, DIM)
    database = sj.Database.from_records(records, metric="l2", public=True)
    distances = np.sum((queries[:, None] - records[None]) ** 2, axis=-1)
    for each in (sj.Statistical(raw, raw), scheme):  # a target at the origin must stay there
        scores = sj.inner_products(key, queries, database, each)
        np.testing.assert_allclose(-scores, distances, rtol=1e-3)


def test_diagonal_and_factored_mixtures_give_splinters(key, rng, records, database):
    means, deviations = rng.standard_normal((2, 3, DIM), np.float32)
    target = sj.Mixture.from_moments(np.ones(3), means, 1 + deviations**2)
    decoys = jax.vmap(sj.Mixture.from_factors)(np.zeros((2, 3)), *np.ones((2, 2, 3, DIM)))
    scores = sj.inner_products(key, records, database, sj.Statistical(target, decoys))
    assert worst_error(scores, records, records) < 1e-5


def test_an_older_info_gets_scores_for_the_records_that_it_knew(key):
    older = sj.Database.from_records(np.eye(2), "cosine", public=True)
    splinters, secret = sj.splint(key, [3, 4], older.info, sj.Statistical())
    scores = sj.unsplint(secret, sj.respond(key, older.add([[1, 1]]), splinters))
    np.testing.assert_allclose(scores, [0.6, 0.8], atol=1e-4)
