"""Statistical splinters with a fresh set per query, against vectorised NumPy."""

from functools import partial

import jax
import numpy as np

import splinterjax as sj
from benchmarks.harness import race

DIM, RECORDS = 14, 16
REAL = 2 * DIM + 8


def numpy_draws(rng, mixture, shape):
    weights = np.float64(mixture.weights)
    chosen = rng.choice(len(weights), shape, p=weights / weights.sum())
    draws = rng.standard_normal((*shape, DIM), np.float32)
    for index, factor in enumerate(np.linalg.cholesky(mixture.covariances)):
        mask = chosen == index
        draws[mask] = draws[mask] @ factor.T + mixture.means[index]
    return draws


def numpy_scores(rng, queries, records, target, decoy):
    """All three steps in float32, with the cheapest solve and an insecure generator."""
    real, fake = (numpy_draws(rng, mixture, (len(queries), REAL)) for mixture in (target, decoy))
    weights = (real @ np.linalg.solve(real.mT @ real, queries[..., None]))[..., 0]
    order = rng.permuted(np.tile(np.arange(2 * REAL), (len(queries), 1)), axis=1)
    sets = np.arange(len(queries))[:, None]
    splinters = np.concatenate([real, fake], axis=1)[sets, order]
    weights = np.concatenate([weights, np.zeros_like(weights)], axis=1)[sets, order]
    reply = (splinters.reshape(-1, DIM) @ records.T).reshape(len(queries), 2 * REAL, -1)
    return (weights[:, None] @ reply)[:, 0]


def rows(options):
    rng, count = np.random.default_rng(0), 2000 if options.quick else 20_000
    queries, records = (rng.standard_normal((n, DIM), np.float32) for n in (count, RECORDS))
    mixtures = [sj.random_mixture(jax.random.key(k), DIM, k) for k in (8, 16)]
    database = sj.Database.from_records(records, public=True)
    ours = jax.jit(jax.vmap(sj.inner_products, (0, 0, None, None)))
    keys = jax.random.split(sj.secret_key(), count)
    yield race(
        f"Statistical splinters, {count:,} fresh sets with decoys, p = {DIM}",
        partial(ours, keys, queries, database, sj.Statistical(*mixtures)),
        {"NumPy": partial(numpy_scores, rng, queries, records, *jax.device_get(mixtures))},
        agree=partial(np.testing.assert_allclose, atol=1e-3),
    )
