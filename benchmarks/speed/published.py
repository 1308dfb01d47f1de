"""The paper's splinters against NumPy, its modified EM, and the label test against dcor."""

import dcor
import jax
import numpy as np

import splinterjax as sj
from benchmarks.harness import race
from splinterjax import published
from splinterjax.audit.leaks import label_test


def splinters(count, dim, real=4, decoys=4):
    rng, key = np.random.default_rng(0), sj.secret_key(bytes(32))
    queries = rng.standard_normal((count, dim), np.float32)
    info = sj.Database.from_records(queries[:1], public=True).info
    scheme = published.GaussianSplinters(real, decoys=decoys)

    def ours():
        sent, secret = sj.splint(key, queries, info, scheme)
        return sent.vectors, secret.coefficients

    def numpy():
        shape = count, real + decoys
        alphas = (rng.uniform(0.5, 2, shape) * rng.choice([-1, 1], shape)).astype(np.float32)
        vectors = 10 * rng.standard_normal((*shape, dim), np.float32)
        vectors[:, 0] = queries - vectors[:, 1:real].sum(axis=1)
        vectors /= alphas[..., None]
        alphas[:, real:] = 0
        picks = np.arange(count)[:, None], rng.random(shape).argsort(axis=1)
        return vectors[picks], alphas[picks][:, None]

    def agree(*results):
        for vectors, alphas in results:
            np.testing.assert_allclose((alphas @ vectors)[:, 0], queries, atol=1e-4)

    work = f"The paper's splinters, {real} and {decoys} decoys, {count:,} queries, p = {dim}"
    return race(work, ours, {"NumPy, insecure generator": numpy}, agree=agree)


def modified_em(count, dim=3):
    key = jax.random.key(0)
    target = sj.random_mixture(key, dim, 8)
    data = target.sample(key, count)
    labels = np.asarray(data[:, 0] > 0)

    def ours():
        run = published.modified_em(key, target, data, labels=labels)
        assert run.converged
        return run

    return race(f"Modified EM with the label penalty, {count:,} rows, p = {dim}", ours)


def labels(count, dim=14, permutations=199):
    rows = np.random.default_rng(0).standard_normal((count, dim))
    classes = 1.0 * (rows[:, :1] > 0)
    peer = dcor.independence.distance_covariance_test
    return race(
        f"Label test, {count:,} rows, p = {dim}, {permutations} shuffles",
        lambda: label_test(rows, classes, permutations=permutations).p_value,
        {"dcor": lambda: peer(rows, classes, num_resamples=permutations).pvalue},
        agree=np.testing.assert_allclose,
    )


def rows(options):
    yield splinters(20_000, 14)
    yield modified_em(25_000)
    yield labels(512)
    if not options.quick:
        yield splinters(2000, 384)
        yield modified_em(250_000)
