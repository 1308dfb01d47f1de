"""The calls to time for two mixtures f and g and rows x, each with its peer."""

import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from sklearn.base import clone
from sklearn.mixture import GaussianMixture

import splinterjax as sj
from benchmarks.harness import race
from tests.references import gaussians as reference

# Dimension, components and rows.
SHAPES = [(1, 1, 101), (7, 200, 10_007), (23, 5, 100_003), (100, 13, 5_003), (384, 2, 1_009)]
DIVERGENCES = ["kl_lower", "kl_upper", "kl_average", "kl_symmetric", "kl_coupled", "kl_surrogate"]
FEW = 1009  # rows, for work that is quadratic or goes item by item


class Case(NamedTuple):
    name: str
    function: Callable
    arguments: list
    peer: Callable | None = None
    can_jit: bool = True


def statistics(f, g, x):
    rng, key, rows = np.random.default_rng(0), jax.random.key(0), np.asarray(x)
    pair = reference.to_numpy(f), reference.to_numpy(g)

    def draws():
        return rng.permutation(reference.sample(pair[0], rng, len(x)))

    make = partial(sj.random_mixture, dim=f.dim, components=f.components)
    yield Case("random_mixture", make, [key])
    factorise = partial(np.linalg.cholesky, pair[0].covariances)
    yield Case("from_moments*", sj.Mixture.from_moments, jax.tree.leaves(f), factorise)
    yield Case("sample", partial(sj.Mixture.sample, shape=len(x)), [f, key], draws)
    yield Case("log_prob", sj.Mixture.log_prob, [f, x], partial(reference.log_prob, pair[0], rows))
    fit = partial(sj.fit_mixture, components=f.components, max_steps=5, tol=0)
    model = GaussianMixture(f.components, max_iter=5, tol=0, reg_covar=1e-2, random_state=0)
    yield Case("fit_mixture", fit, [key, x], partial(model.fit, rows))
    fit = partial(fit, covariance="diag")
    diagonal = clone(model).set_params(covariance_type="diag")
    yield Case("fit_mixture, diagonal", fit, [key, x], partial(diagonal.fit, rows))
    fit = partial(sj.fit_private_mixture, components=min(f.components, 32), bounds=(-6, 6))
    yield Case("fit_private_mixture", fit, [sj.secret_key(), x])
    peer = partial(reference.responsibilities, pair[0], rows)
    yield Case("responsibilities", sj.Mixture.responsibilities, [f, x], peer)
    peer = partial(np.linalg.slogdet, pair[0].covariances)
    yield Case("logdet", sj.logdet, [f.covariances], peer)
    for name in DIVERGENCES:
        yield Case(name, getattr(sj, name), [f, g], partial(getattr(reference, name), *pair))
    peer = partial(reference.total_variation, *pair, rng, 4096)
    yield Case("total_variation", partial(sj.total_variation, draws=4096), [key, f, g], peer)
    peer = partial(reference.distance_statistics, rows[:FEW], rows[:FEW] ** 2)
    for name in ("distance_covariance", "distance_correlation"):
        yield Case(name, getattr(sj, name), [x[:FEW], x[:FEW] ** 2], peer)


def decoys(f, g, x):
    key = jax.random.key(0)
    target = sj.random_mixture(key, f.dim, min(f.components, 32))
    yield Case("init_decoy", sj.init_decoy, [key, target])
    yield Case("step_decoy", sj.step_decoy, [sj.init_decoy(key, target), target])
    yield Case("fit_decoy", sj.fit_decoy, [key, target])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "mixture")
        yield Case("save", sj.save, [path, f], can_jit=False)
        sj.save(path, f)
        yield Case("load", sj.load, [path], can_jit=False)


def queries(f, g, x):
    key, rows = sj.secret_key(), np.asarray(x)
    clear = partial(np.matmul, rows, rows[0])
    yield Case("Database*", sj.Database.from_records, [x], rows.copy)
    database, public = (sj.Database.from_records(x, public=public) for public in (False, True))
    yield Case("inner_products*", sj.inner_products, [key, x[0], database], clear)
    arguments = [key, x[0], public, sj.Statistical(f)]
    yield Case("inner_products, statistical*", sj.inner_products, arguments, clear)
    yield Case("nearest*", sj.nearest, [key, x[0], database], lambda: np.argpartition(clear(), -10))
    yield Case("Database.add", sj.Database.add, [database, rows[:10]], can_jit=False)
    yield Case("Database.remove", sj.Database.remove, [database, [0]], can_jit=False)

    items = [row.tobytes() for row in rows]
    yield Case("ItemTable", sj.ItemTable.from_items, [items], can_jit=False)
    yield Case("retrieve", sj.retrieve, [key, 0, sj.ItemTable.from_items(items)], can_jit=False)
    yield Case("ItemSet", sj.ItemSet.from_items, [key, items[:FEW]], can_jit=False)
    members = sj.ItemSet.from_items(key, items[:FEW])
    yield Case("contains", sj.contains, [key, items[:1], members], can_jit=False)


def matrices(f, g, x):
    key, matrix, host = sj.secret_key(), f.covariances[0], np.asarray(f.covariances[0])
    yield Case("inverse*", sj.inverse, [key, matrix, sj.Inverter()], partial(np.linalg.inv, host))
    peer = partial(np.linalg.solve, host, np.asarray(x[0]))
    yield Case("solve*", sj.solve, [key, matrix, x[0], sj.Inverter()], peer)


def measure(mode, names):
    """Each function's rows, one for each shape."""
    jax.config.update("jax_enable_x64", "float64" in mode)
    warnings.simplefilter("ignore")
    table = {}
    for dim, components, count in SHAPES:
        f, g = (sj.random_mixture(jax.random.key(seed), dim, components) for seed in (1, 2))
        x = f.sample(jax.random.key(0), count)
        jax.clear_caches()
        for group in (statistics, decoys, queries, matrices):
            for name, function, arguments, peer, can_jit in group(f, g, x):
                if (names and name.rstrip("*") not in names) or ("jit" in mode and not can_jit):
                    continue
                ours = partial(jax.jit(function) if "jit" in mode else function, *arguments)
                row = race(name, ours, peer and {"peer": peer}, seconds=0.2)
                table.setdefault(name, []).append(row)
    return table
