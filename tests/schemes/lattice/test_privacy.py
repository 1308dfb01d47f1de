"""What each party sees. Every check is also shown a message that leaks, and must catch it."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import splinterjax as sj
from splinterjax.kernels.runtime.float64 import to_bits
from splinterjax.schemes.lattice import ring, server
from tests.schemes.lattice.peeking import opened

COUNT, DIM = 2049, 383
QUERY = np.random.default_rng(2).standard_normal(DIM, np.float32)


@pytest.fixture(scope="module")
def database():
    return sj.Database.from_records(np.ones((COUNT, DIM)))


def looks_uniform(words):
    """Whether each byte of 32-bit words passes a chi-squared test."""
    columns = np.ascontiguousarray(words, "<u4").view(np.uint8).reshape(-1, 4).T
    return all(stats.chisquare(np.bincount(c, minlength=256)).pvalue > 1e-5 for c in columns)


def look_unrelated(first, second):
    distinct = not np.intersect1d(first.seed, second.seed).size
    return distinct and looks_uniform(np.asarray(first.bodies) - np.asarray(second.bodies))


def noise_in(splinters, secret):
    """b − a·s, which is the noise alone when the query is zero."""
    return opened(splinters, secret.kept.secrets[0])


@pytest.mark.parametrize(
    "query", [np.zeros(DIM), np.ones(DIM), np.eye(DIM)[0], QUERY * 1e30, QUERY * 1e-30]
)
def test_splinters_are_uniform_whatever_the_query(query, key, database):
    splinters, secret = sj.splint(key, query, database.info)
    assert looks_uniform(splinters.bodies)
    # The coefficients that carry the query are few, so they are also tested alone.
    width = database.info.layout("scores").packing(1).width
    carriers = np.asarray(splinters.bodies)[0, :-1, np.r_[0, ring.DEGREE - width + 1 : ring.DEGREE]]
    assert stats.kstest(carriers.ravel() / 2.0**32, "uniform").pvalue > 1e-4
    assert not looks_uniform(noise_in(splinters, secret).astype(np.uint32))


def test_the_secret_and_the_noise_have_their_distributions(key, database):
    pairs = [sj.splint(k, np.zeros(DIM), database.info) for k in jax.random.split(key, 8)]
    secrets = np.stack([secret.kept.secrets[0] for _, secret in pairs])
    values, counts = np.unique(secrets, return_counts=True)
    assert values.tolist() == [-1, 0, 1]
    assert stats.chisquare(counts).pvalue > 1e-4
    assert len(np.unique(secrets, axis=0)) == 8

    noise = np.concatenate([noise_in(*pair) for pair in pairs])
    assert noise.std() == pytest.approx(np.sqrt(10.5), rel=0.01)
    edges = np.arange(-10, 10)
    expected = np.diff(stats.binom.cdf(edges + 21, 42, 0.5), prepend=0, append=1) * noise.size
    observed = np.bincount(np.searchsorted(edges, noise.ravel()))
    assert stats.chisquare(observed, expected).pvalue > 1e-4
    assert len(np.unique(noise, axis=0)) == len(noise)


@pytest.mark.parametrize("other", [-QUERY, 2 * QUERY, np.roll(QUERY, 1), np.nextafter(QUERY, 9)])
def test_queries_under_one_key_share_no_mask(other, key, database):
    first, again, second = (sj.splint(key, q, database.info)[0] for q in (QUERY, QUERY, other))
    assert look_unrelated(first, second)
    np.testing.assert_array_equal(first.bodies, again.bodies)
    assert not look_unrelated(first, dataclasses.replace(again, seed=second.seed))


def test_one_key_under_vmap_and_jit(key, database):
    queries = np.stack([QUERY, -QUERY, np.full(DIM, np.nan, np.float32)])
    batch, secrets = jax.jit(jax.vmap(lambda q: sj.splint(key, q / 3, database.info)))(queries)
    mapped = [jax.tree.map(lambda leaf, i=i: leaf[i], batch) for i in range(3)]
    assert look_unrelated(mapped[0], mapped[1])
    # Compiled and eager arithmetic may round differently. Then nothing may be shared.
    eager, _ = sj.splint(key, queries[0] / 3, database.info)
    assert np.array_equal(eager.bodies, mapped[0].bodies) or look_unrelated(eager, mapped[0])
    # NaN cannot raise here: it is sent as zeros, and comes back as NaN.
    secret = jax.tree.map(lambda leaf: leaf[2], secrets)
    assert np.abs(noise_in(mapped[2], secret)).max() <= ring.NOISE_COINS
    assert jnp.isnan(sj.unsplint(secret, sj.respond(key, database, mapped[2]))).all()


@pytest.mark.parametrize("count", [2, 70])
def test_every_query_of_a_batch_has_a_secret_of_its_own(count, key, database):
    splinters, secret = sj.splint(key, np.ones((count, DIM)), database.info)
    bodies, secrets = np.asarray(splinters.bodies), np.asarray(secret.kept.secrets)[:count]
    assert len(bodies) == count
    assert looks_uniform(bodies[1:] - bodies[:-1])
    agreement = (secrets[:, None] == secrets[None]).mean(axis=2)[np.triu_indices(count, 1)]
    np.testing.assert_allclose(agreement, 1 / 3, atol=0.05)


def test_padding_does_not_pass_for_a_zero_query(key, database):
    queries = np.vstack([np.ones((69, DIM)), np.zeros(DIM)])
    longer, shorter = (sj.splint(key, rows, database.info)[0] for rows in (queries, queries[:-1]))
    assert look_unrelated(dataclasses.replace(longer, bodies=longer.bodies[:-1]), shorter)


def test_a_servers_radius_and_centre_cannot_make_two_queries_meet(key):
    info = sj.Database.from_records(np.eye(2), "l2").info
    here, there = np.array([[51.2, -0.1], [50.9, 0.3]])

    def sent(query, radius):
        encoding = dataclasses.replace(info.encoding, radius_bits=to_bits(np.float64(radius)))
        splinters, secret = sj.splint(key, query, dataclasses.replace(info, encoding=encoding))
        return splinters, np.rint(noise_in(splinters, secret) / 2**10)

    (first, integers), *others = sent(here, 2.0**60), sent(there, 2.0**60), sent(here, 2.0**61)
    for second, same in others:
        # The integers are equal, so a key that was bound to them alone would send equal splinters.
        np.testing.assert_array_equal(integers, same)
        assert look_unrelated(first, second)


@pytest.mark.parametrize("weak", [jax.random.key(0), jax.random.PRNGKey(0), 0])
def test_an_ordinary_key_is_refused(weak, key, database):
    splinters, _ = sj.splint(key, QUERY, database.info)
    for call in (
        lambda: sj.splint(weak, QUERY, database.info),
        lambda: sj.respond(weak, database, splinters),
        lambda: sj.inner_products(weak, QUERY, database),
        lambda: sj.nearest(weak, QUERY, database),
    ):
        with pytest.raises(TypeError, match="secret_key"):
            call()


def test_a_secret_does_not_print(key, database):
    assert repr(sj.splint(key, QUERY, database.info)[1]) == "LatticeSecret(<hidden>)"


def test_masks_are_uniform_to_the_lowest_bit(key, database, monkeypatch):
    splinters, _ = sj.splint(key, QUERY, database.info)
    for held in (database, sj.Database.from_records(np.zeros((COUNT, DIM)))):
        masks = np.asarray(sj.respond(key, held, splinters).masks)
        assert looks_uniform(masks)
        assert looks_uniform(masks[1:-1] - masks[:-2])
    # Without the server's encryption of zero, blocks of zeros get masks of zeros.
    receive = server._receive

    def without_zeros(*arguments, **options):
        request = receive(*arguments, **options)
        return request._replace(zeros=request.zeros * 0)

    monkeypatch.setattr(server, "_receive", without_zeros)
    bare = np.asarray(sj.respond(key, held, splinters).masks)
    assert not looks_uniform(bare[1:-1] - bare[:-2])


def test_a_servers_reused_key_is_bound_to_request_and_records(key, database):
    zero = np.zeros((COUNT, DIM))
    changed = zero.copy()
    changed[-1, -1] = 1
    nudged = changed * (1 - 2**-10)
    splinters, _ = sj.splint(key, QUERY, database.info)
    altered = dataclasses.replace(splinters, bodies=splinters.bodies.at[0, 0, 0].add(1))

    def first_blocks(records, sent):
        """These blocks are all zero, so their masks are the server's randomness alone."""
        return np.asarray(sj.respond(key, sj.Database.from_records(records), sent).masks)[:-1]

    base = first_blocks(changed, splinters)
    assert looks_uniform(base - first_blocks(nudged, splinters))
    assert looks_uniform(base - first_blocks(changed, altered))
    assert not looks_uniform(base - first_blocks(changed, splinters))


def test_a_reply_holds_one_body_word_for_each_score_asked(key, database):
    packing = database.info.layout("scores").packing(70)
    reply = sj.respond(key, database, sj.splint(key, np.ones((70, DIM)), database.info)[0])
    assert reply.bodies.shape == (70, COUNT)
    assert reply.masks.shape == (-(-COUNT // packing.block), ring.DEGREE)
