import jax
import numpy as np
import pytest
from scipy import stats

import splinterjax as sj
from splinterjax.published import DecoySplinters, GaussianSplinters, MixtureSplinters
from splinterjax.published.vectors import draw_coefficients

RECORDS, QUERIES = np.split(np.random.default_rng(0).standard_normal((1007, 2), np.float32), [7])
QUERIES += np.sign(QUERIES)  # a query near zero would be refused, as lost in the masks


def mixtures_at(*centres):
    """For each centre, a tight mixture with a quarter of its weight 10 further along."""
    means = np.array([[[c, 0], [c, 10]] for c in centres], np.float32)
    covariances = np.tile(np.eye(2, dtype=np.float32) / 100, (len(centres), 2, 1, 1))
    return sj.Mixture(np.tile(np.float32([0.75, 0.25]), (len(centres), 1)), means, covariances)


GAUSSIAN = GaussianSplinters(3, np.array([[2.0], [5.0]]), bits=16)
DECOYS = DecoySplinters(mixtures_at(2, 4), mixtures_at(6, 8), tagged=2, untagged=1)


@pytest.fixture(scope="module")
def database():
    return sj.Database.from_records(RECORDS, public=True)


@pytest.mark.parametrize("scheme", [GAUSSIAN, MixtureSplinters(mixtures_at(2, 4)), DECOYS])
def test_scores_are_right(key, database, scheme):
    splinters, secret = sj.splint(key, QUERIES, database.info, scheme)
    scores = sj.unsplint(secret, sj.respond(key, database, splinters))
    np.testing.assert_allclose(scores, QUERIES @ RECORDS.T, atol=1e-4)


def test_distances_under_jit_and_vmap(key):
    database, queries = sj.Database.from_records(RECORDS, "l2", public=True), QUERIES[:6]
    scores = jax.jit(jax.vmap(sj.inner_products, (None, 0, None, None)))(
        key, queries.reshape(2, 3, 2), database, GaussianSplinters(decoys=2)
    )
    wanted = -np.sum((queries[:, None] - RECORDS) ** 2, axis=2)
    np.testing.assert_allclose(scores.reshape(6, 7), wanted, atol=1e-3)


def test_gaussian_masks_are_divided_by_their_coefficients(key, database):
    splinters, secret = sj.splint(key, QUERIES, database.info, GAUSSIAN)
    masks = np.asarray(splinters.vectors * secret.coefficients.mT)[:, :2] / GAUSSIAN.deviation
    assert stats.kstest(masks.ravel(), "norm").pvalue > 0.001


def test_a_reused_key_gives_other_queries_other_masks(key, database):
    first, second = (sj.splint(key, q, database.info, GAUSSIAN)[0] for q in (QUERIES, -QUERIES))
    assert abs(np.corrcoef(first.vectors[:, 0, 0], second.vectors[:, 0, 0])[0, 1]) < 0.12


def test_decoys_come_from_their_mixtures_and_are_shuffled(key, database):
    splinters, secret = sj.splint(key, QUERIES, database.info, DECOYS)
    vectors, real = np.asarray(splinters.vectors), np.asarray(secret.coefficients[:, 0] != 0)
    decoys = vectors[~real].reshape(len(QUERIES), 6, 2)
    assert (np.sort(np.round(decoys[..., 0] / 2) * 2) == [2, 4, 6, 6, 8, 8]).all()
    assert np.mean(decoys[..., 1] > 5) == pytest.approx(0.25, abs=0.02)
    assert stats.chisquare(real.sum(axis=0)).pvalue > 0.001


@pytest.mark.parametrize("bits", [16, 32, 64])
def test_coefficients_use_exactly_their_bits(x64, bits):
    alphas = np.asarray(draw_coefficients(jax.random.key(0), (1000,), bits, np.float64))
    narrowed = alphas.astype(f"float{bits}")
    assert (narrowed == alphas).all()
    assert 0.4 < np.mean(narrowed.view(f"uint{bits}") & 1) < 0.6
    assert 0.5 <= abs(alphas).min() < abs(alphas).max() < 2


def test_masks_that_drown_the_query_are_refused(key, database):
    scheme = GaussianSplinters(3, GAUSSIAN.deviation * 1e6, bits=16)
    with pytest.raises(ValueError, match="Rounding could move"):
        sj.inner_products(key, QUERIES, database, scheme)


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        (GaussianSplinters(1), "`splinters` must be at least 2"),
        (GaussianSplinters(bits=8), "16, 32 or 64"),
        (GaussianSplinters(bits=64), "needs float64"),
        (GaussianSplinters(deviation=np.ones(5)), "must broadcast"),
        (GaussianSplinters(3, GAUSSIAN.deviation * np.nan, bits=16), "not finite"),
        (MixtureSplinters(jax.tree.map(lambda x: x[0], DECOYS.mixtures)), "must be a batch"),
        (DecoySplinters(mixtures_at(1, 2), mixtures_at(1)), "must hold 2 mixtures"),
    ],
)
def test_bad_options_are_named(key, database, scheme, message):
    with pytest.raises(ValueError, match=message):
        sj.splint(key, QUERIES, database.info, scheme)


def test_a_query_that_is_not_finite_is_named(key, database):
    queries = np.where(np.arange(len(QUERIES))[:, None] == 3, np.float32("nan"), QUERIES)
    with pytest.raises(ValueError, match="Query 3"):
        sj.splint(key, queries, database.info, GAUSSIAN)


def test_64_bit_coefficients_carry_far_larger_masks(key, x64):
    records, queries = RECORDS.astype(float), QUERIES[:3].astype(float)
    database, scheme = (
        sj.Database.from_records(records, public=True),
        GaussianSplinters(4, 1e7, 0, 64),
    )
    scores = sj.inner_products(key, queries, database, scheme)
    np.testing.assert_allclose(scores, queries @ records.T, atol=1e-6)
