"""Check every kernel against its reference on this GPU, then time work that fills it.

A few jobs compile side by side, and are then timed one at a time.
"""

import argparse
import itertools
import json
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import gmmx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

import splinterjax as sj
from benchmarks.gpu import kernels
from benchmarks.gpu.tables import table_problem
from benchmarks.harness import HEADER, Row, cells, environment, print_cells, race, timed
from benchmarks.speed import divergences, inverse, lattice
from splinterjax.kernels.gaussian.row_tiles import LANE_DIM
from splinterjax.kernels.mosaic import component_kernels
from splinterjax.kernels.runtime.devices import Device, device
from splinterjax.kernels.runtime.dispatch import each_item
from splinterjax.tables import training

SIDE_BY_SIDE = 4  # more would not fit a small card's memory
# References, and with --small the peers too, call LAPACK on the CPU from several threads.
divergences.allow_batched_lapack(max(SIDE_BY_SIDE, os.cpu_count()))
divergences.limit_blas()
KEY = jax.random.key(0)


def check(case):
    """The reference runs on the CPU, so that it shares no library with the kernel."""
    found = jax.jit(partial(each_item, partial(case.call, case.kernel)))(*case.arrays)
    on_cpu = jax.device_put(case.arrays, jax.devices("cpu")[0])
    kernels.assert_close(
        found, jax.jit(partial(each_item, partial(case.call, case.reference)))(*on_cpu)
    )


def average(pairs, dim):
    forms = sj.kl_average, partial(divergences.textbook, divergences.minus_kl)
    batch = divergences.pairs(dim, pairs)
    ours, peer = (partial(jax.jit(jax.vmap(jax.value_and_grad(f, 1))), *batch) for f in forms)
    work = f"D_avg and gradient, {pairs:,} pairs, p = {dim}"
    return work, ours, {"textbook JAX": peer}, divergences.agree


def logdet(count, dim):
    matrices = sj.random_mixture(KEY, dim, count).covariances
    peer = jax.jit(lambda each: 2 * divergences.half_logdet(jnp.linalg.cholesky(each)))
    calls = partial(jax.jit(sj.logdet), matrices), {"textbook JAX": partial(peer, matrices)}
    return f"logdet, {count:,} matrices, p = {dim}", *calls, divergences.agree


def em(rows, dim, components=8, covariance="full"):
    rows = max(rows, 3 * dim * 8)  # or the peer's covariances are singular
    data = sj.random_mixture(KEY, dim, 8).sample(KEY, rows)
    fit = partial(sj.fit_mixture, KEY, data, components, covariance=covariance, tol=0)
    start = fit(max_steps=1).mixture
    model = gmmx.GaussianMixtureModelJax.from_squeezed(
        start.means, start.covariances, start.weights, covariance
    )
    fitter = gmmx.EMFitter(max_iter=10, tol=0)
    return (
        f"10 EM steps, {rows:,} rows, {components} {covariance} components, p = {dim}",
        lambda: fit(init=start, max_steps=10).log_likelihood,
        {"gmmx": lambda: fitter.fit(data, model).log_likelihood},
        partial(np.testing.assert_allclose, rtol=0.01),
    )


def density_gradient(rows, dim, components=16):
    def by_textbook(logits, means, factors, x):
        def of_component(mean, factor):
            whitened = solve_triangular(factor, (x - mean).T, lower=True)
            return -jnp.sum(whitened**2, axis=0) / 2 - divergences.half_logdet(factor)

        terms = jax.vmap(of_component)(means, factors) + jax.nn.log_softmax(logits)[:, None]
        return jax.nn.logsumexp(terms, axis=0).mean() - dim * np.log(2 * np.pi) / 2

    def by_ours(logits, means, factors, x):
        return sj.Mixture.from_factors(logits, means, factors).log_prob(x).mean()

    f, x = sj.random_mixture(KEY, dim, components), jax.random.normal(KEY, (rows, dim))
    given = jnp.log(f.weights), f.means, f.factorise()[0], x
    ours, peer = (
        partial(jax.jit(jax.value_and_grad(form, (0, 1, 2))), *given)
        for form in (by_ours, by_textbook)
    )
    work = f"`log_prob` and gradient, {rows:,} rows, {components} components, p = {dim}"
    return work, ours, {"textbook JAX": peer}, divergences.agree


def private_fit(rows, dim, components=8):
    data = sj.random_mixture(KEY, dim, components).sample(KEY, rows)

    def fit():
        return sj.fit_private_mixture(sj.secret_key(), data, components, bounds=(-9, 9))

    assert np.isfinite(fit().log_prob(data[:99])).all()
    return f"The private fit, {rows:,} rows, {components} components, p = {dim}", fit, {}, None


def table_decoy(components, columns, bins=192, steps=100):
    problem = table_problem(columns, bins, components)
    fit = partial(training.train, problem.start, problem, steps)
    assert training.loss(fit().logits, problem) < training.loss(problem.start, problem)
    work = f"A table decoy, {steps} steps, {columns} columns, {components:,} components"
    return work, fit, {}, None


def decoys(count, dim):
    target, keys = sj.random_mixture(KEY, dim, 8), jax.random.split(KEY, count)
    train = jax.jit(jax.vmap(partial(sj.fit_decoy, target=target)))

    def certified():
        assert train(keys).converged.all()

    return f"{count:,} certified decoys, p = {dim}, 8 → 16 components", certified, {}, None


def distance_correlation(rows, dim):
    x = jax.random.normal(KEY, (rows, dim))
    work = f"Distance correlation, {rows:,} rows of {dim}"
    return work, partial(sj.distance_correlation, x, x**2), {}, None


def one_query(count, dim):
    records = jax.random.normal(KEY, (count, dim))
    ours = partial(
        lattice.three_steps, sj.secret_key(), records[0], sj.Database.from_records(records)
    )
    np.testing.assert_allclose(ours()[0], jnp.sum(records[0] ** 2), rtol=1e-4)
    return f"One private query, {count:,} × {dim}, all three steps, eager", ours, {}, None


def server_step(count, dim):
    key, records = sj.secret_key(), jax.random.normal(KEY, (count, dim))
    database = sj.Database.from_records(records)
    splinters, secret = sj.splint(key, records[0], database.info)
    clear = partial(jax.jit(partial(jnp.matmul, precision="highest")), records, records[0])
    return (
        f"The server's step, one query, {count:,} × {dim}",
        partial(sj.respond, key, database, splinters),
        {"The product in the clear": clear},
        lambda reply, exact: np.testing.assert_allclose(
            sj.unsplint(secret, reply), exact, atol=0.1
        ),
    )


def client_inverse(n, _):
    matrix = jax.random.normal(KEY, (n, n)) / n**0.5 + 3 * jnp.eye(n)
    ours = partial(sj.inverse, sj.secret_key(), matrix, inverse.Replay())
    peers = {"jnp.linalg.inv": partial(jnp.linalg.inv, matrix)}
    return f"The client's work for an inverse, n = {n:,}", ours, peers, inverse.agree


# The first number is a count of items, which --small divides.
JOBS = [
    *((average, pairs, dim) for pairs, dim in [(8192, 4), (1024, 14), (128, 32), (32, 64)]),
    *((logdet, count, dim) for count, dim in [(2**21, 4), (2**18, 14), (2**16, 32), (2**14, 64)]),
    *((em, rows, dim) for rows, dim in [(2**21, 14), (2**18, 64), (2**15, 384)]),
    (em, 2**15, 384, 64, "diag"),
    (density_gradient, 2**21, 14),
    (private_fit, 2**20, 14),
    (table_decoy, 8192, 14),
    (decoys, 2**15, 10),
    (decoys, 1, 384),
    (one_query, 8192, 384),
    (server_step, 2**19, 384),
    (client_inverse, 8192, None),
    (distance_correlation, 10**6, 14),
]


def warmed(job, shrink):
    make, count, *rest = job
    work, ours, peers, agree = make(max(count // shrink, 1), *rest)
    jax.block_until_ready([call() for call in (ours, *peers.values())])
    return work, ours, peers, agree


def first_calls():
    """Before anything else is compiled, and with nothing beside them."""
    target, records = sj.random_mixture(KEY, 10, 8), jax.random.normal(KEY, (9000, 384))
    search = partial(sj.nearest, sj.secret_key(), records[0], sj.Database.from_records(records))
    yield Row("First call of fit_decoy, p = 10", timed(partial(sj.fit_decoy, KEY, target))[1])
    yield Row("First call of nearest, 9,000 × 384", timed(search)[1])


def check_kernels(is_small):
    """At their least and greatest dimensions. Returns how many there were."""
    sizes = [(3, 5, 9)] if is_small else [(1, 20_003, 70_001), (LANE_DIM, 2003, 70_001)]
    cases = [case for size in sizes for case in kernels.cases(*size).values()]
    if device() is not Device.MOSAIC:  # which alone uses the kernels over pairs
        cases = [case for case in cases if case.kernel.__module__ != component_kernels.__name__]
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        return len(list(threads.map(check, cases)))


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--small", action="store_true", help="tiny sizes, on any device")
    names = sorted({job[0].__name__ for job in JOBS})
    parser.add_argument("--only", nargs="+", choices=names, help="these timings, and no checks")
    options = parser.parse_args()
    is_small = options.small
    if jax.default_backend() != "gpu" and not is_small:
        parser.error("JAX sees no GPU. `python -m benchmarks.gpu.counts` needs none.")
    print(json.dumps(environment()), end="\n\n")
    rows = [] if options.only else list(first_calls())
    if not options.only:
        print(f"{check_kernels(is_small)} kernels agree with their references.\n")
    for line in (HEADER, ["---"] * len(HEADER), *map(cells, rows)):
        print_cells(line)
    jobs, failures = (job for job in JOBS if job[0].__name__ in (options.only or names)), []
    while group := list(itertools.islice(jobs, SIDE_BY_SIDE)):
        with ThreadPoolExecutor(SIDE_BY_SIDE) as threads:
            ready = list(threads.map(partial(warmed, shrink=64 if is_small else 1), group))
        for work, ours, peers, agree in ready:
            try:
                row = race(work, ours, peers, agree=agree, seconds=0.5)
            except AssertionError as error:
                failures.append(f"{work}: the answers differ.{error}")
            else:
                row.first_call = None
                print_cells(cells(row))
    if failures:
        raise SystemExit("\n".join(failures))


if __name__ == "__main__":
    main()
