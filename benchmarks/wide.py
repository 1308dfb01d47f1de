"""Every array function at shapes that nobody tuned, beside NumPy, SciPy or scikit-learn.

A cell is our time, the peer's time over ours, and our first call. The private tasks stand beside
the same work in the clear, which is their floor. Set JAX_ENABLE_X64=1 for float64.
"""

import argparse
import json
import warnings
from functools import partial

import jax
import numpy as np
from sklearn.mixture import GaussianMixture

import splinterjax as sj
from benchmarks import reference
from benchmarks.harness import duration, environment, print_cells, race

# Dimension, components and rows.
SHAPES = [(1, 1, 101), (7, 200, 10_007), (23, 5, 100_003), (100, 13, 5_003), (384, 2, 1_009)]
DIVERGENCES = ["kl_average", "kl_symmetric", "kl_coupled", "kl_surrogate"]


def cases(dim, components, count):
    """Names, each with our function, its arguments, and the peer's call."""
    rng, key, secret = np.random.default_rng(0), jax.random.key(0), sj.secret_key()
    f, g = (sj.random_mixture(jax.random.key(seed), dim, components) for seed in (1, 2))
    pair, x = (reference.to_numpy(f), reference.to_numpy(g)), f.sample(key, count)
    rows, few = np.asarray(x), x[:1009]

    yield (
        "sample",
        lambda f: f.sample(key, count),
        [f],
        partial(reference.sample, pair[0], rng, count),
    )
    yield "log_prob", sj.Mixture.log_prob, [f, x], partial(reference.log_prob, pair[0], rows)
    fit = partial(sj.fit_mixture, components=components, max_steps=5, tol=0)
    model = GaussianMixture(components, max_iter=5, tol=0, reg_covar=1e-2, random_state=0)
    yield "fit_mixture", fit, [key, x], partial(model.fit, rows)
    yield "logdet", sj.logdet, [f.covariances], partial(np.linalg.slogdet, pair[0].covariances)
    for name in DIVERGENCES:
        yield name, getattr(sj, name), [f, g], partial(getattr(reference, name), *pair)
    peer = partial(reference.total_variation, *pair, rng, 4096)
    yield "total_variation", partial(sj.total_variation, draws=4096), [key, f, g], peer
    peer = partial(reference.distance_statistics, rows[:1009], rows[:1009] ** 2)
    yield "distance_correlation", sj.distance_correlation, [few, few**2], peer
    yield "fit_decoy", sj.fit_decoy, [key, sj.random_mixture(key, dim, min(components, 32))], None

    clear, public = partial(np.matmul, rows, rows[0]), sj.Database.from_records(x, public=True)
    yield "statistical query", sj.inner_products, [secret, x[0], public, sj.Statistical(f)], clear
    yield "lattice query", sj.inner_products, [secret, x[0], sj.Database.from_records(x)], clear
    for name, extra in [("inverse", []), ("solve", [x[0]])]:
        peer = partial(
            getattr(np.linalg, name.removesuffix("erse")), pair[0].covariances[0], *extra
        )
        yield name, getattr(sj, name), [secret, f.covariances[0], *extra, sj.Inverter()], peer


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.wide", description=__doc__)
    parser.add_argument("names", nargs="*", help="the functions to time; default all")
    parser.add_argument("--jit", action="store_true", help="call them inside jax.jit")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    table = {}
    for shape in SHAPES:
        for name, function, arguments, peer in cases(*shape):
            if name in (options.names or [name]):
                ours = partial(jax.jit(function) if options.jit else function, *arguments)
                row = race(name, ours, peer and {"peer": peer}, seconds=0.2)
                ratio = f", {float(f'{row.ratio:.2g}'):g}×" if peer else ""
                cell = f"{duration(row.ours)}{ratio} ({row.first_call:.1f} s)"
                table.setdefault(name, []).append(cell)
    print(json.dumps(environment()), end="\n\n")
    header = ["p, k, rows", *(", ".join(map(str, shape)) for shape in SHAPES)]
    for line in [header, ["---"] * len(header), *([name, *cells] for name, cells in table.items())]:
        print_cells(line)


if __name__ == "__main__":
    main()
