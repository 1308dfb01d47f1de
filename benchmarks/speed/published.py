"""The paper's constructions and the leak audit, beside NumPy and dcor where those compare."""

from functools import partial

import dcor
import jax
import numpy as np

import splinterjax as sj
from benchmarks.harness import race
from splinterjax import published
from splinterjax.audit import leaks

BRIEF = 0.5  # seconds of repeats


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


def mixture_splinters(count, dim):
    key, queries = sj.secret_key(bytes(32)), np.ones((count, dim), np.float32)
    info = sj.Database.from_records(queries[:1], public=True).info
    keys = jax.random.split(jax.random.key(0), 3)
    mixtures = jax.vmap(sj.random_mixture, (0, None, None))(keys, dim, 5)
    schemes = published.MixtureSplinters(mixtures), published.DecoySplinters(mixtures, mixtures)
    for scheme in schemes:
        work = f"`{type(scheme).__name__}`, 3 mixtures, {count:,} queries, p = {dim}"
        yield race(work, partial(sj.splint, key, queries, info, scheme), seconds=BRIEF)


def inverse(size):
    key = sj.secret_key(bytes(32))
    matrix = np.random.default_rng(0).standard_normal((size, size), np.float32)
    matrix += size * np.eye(size, dtype=np.float32)
    reply = sj.respond(key, sj.Inverter(), published.splint_matrix(key, matrix)[0])
    return race(
        f"The paper's inverse, the client's work, n = {size:,}",
        lambda: sj.unsplint(published.splint_matrix(key, matrix)[1], reply),
        {"NumPy, locally": lambda: np.linalg.inv(matrix)},
        agree=partial(np.testing.assert_allclose, atol=1e-3 / size),
        seconds=BRIEF,
    )


def merit(dim, components):
    key = jax.random.key(0)
    mixture = sj.random_mixture(key, dim, components)

    def ours():
        kappa = published.condition_number(key, mixture)
        return (
            published.log10_sample_bound(kappa, dim, 0.1, 0.1, 2),
            published.log2_guessing_odds(4, 4, 32),
            published.pinsker_bound(0.1),
            published.mixture_moments(mixture),
            published.convexity_condition(mixture, mixture),
        )

    work = f"All six figures of merit, {components} components, p = {dim}"
    return race(work, ours, seconds=BRIEF)


def labels(count, dim=14, classes=None, permutations=199):
    rows = np.random.default_rng(0).standard_normal((count, dim))
    if classes is None:
        marks = numbers = 1.0 * (rows[:, :1] > 0)
    else:
        marks = rows[:, 0].argsort().argsort() * classes // count
        numbers = np.eye(classes)[marks]
    peer = dcor.independence.distance_covariance_test
    kinds = "" if classes is None else f"{classes} classes, "
    return race(
        f"Label test, {count:,} rows, p = {dim}, {kinds}{permutations} shuffles",
        lambda: leaks.label_test(rows, marks, permutations=permutations).p_value,
        {"dcor": lambda: peer(rows, numbers, num_resamples=permutations).pvalue},
        agree=np.testing.assert_allclose,
    )


def methods(dim=384):
    rng = np.random.default_rng(0)
    seen, known, large = (rng.standard_normal((count, dim)) for count in (31, 1001, dim))
    real, decoys = rng.standard_normal((2, 5001, 23))
    calls = {
        f"The three methods for vectors, 31 splinters, 1,001 known records, p = {dim}": lambda: (
            leaks.least_singular_vector(seen),
            leaks.smoothest_in_span(seen),
            leaks.record_in_span(seen, known),
        ),
        f"The three methods for matrices, n = {dim}": lambda: (
            leaks.read_entries(large, 16),
            leaks.drop_top_singular_values(large, 16),
            leaks.spectrum(large),
        ),
        f"Cosine test, 1,001 rows, p = {dim}": lambda: leaks.cosine_test(known, known),
        "Classifier test, 5,001 rows a side, p = 23": lambda: leaks.classifier_test(real, decoys),
    }
    return (race(work, call, seconds=BRIEF) for work, call in calls.items())


def leak_audit(count, dim):
    table = np.random.default_rng(0).standard_normal((count, dim))
    work = f"Leak audit, {count:,} × {dim}, with labels"
    return race(work, lambda: leaks.audit_leaks(table, table[:, 0] > 0), seconds=BRIEF)


def rows(options):
    yield splinters(20_000, 14)
    yield modified_em(25_000)
    yield labels(512)
    if not options.quick:
        yield splinters(2000, 384)
        yield modified_em(250_000)
        yield labels(777, 100, classes=7)
        yield from mixture_splinters(1001, 23)
        yield inverse(1001)
        yield merit(7, 60)
        yield from methods()
        yield leak_audit(1001, 23)
