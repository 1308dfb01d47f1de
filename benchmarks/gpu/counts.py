"""Print each main program's launches, bytes and temporary memory on a card. It needs no GPU."""

import argparse
import os
import time
from functools import partial

os.environ.update(JAX_PLATFORMS="cpu", JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1")
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # it would hide the time, and stale names

import jax

import splinterjax as sj
from benchmarks.gpu import cards
from benchmarks.gpu.tables import table_problem
from benchmarks.harness import print_cells
from benchmarks.speed.lattice import three_steps
from splinterjax.tables.training import train

floats = partial(jax.ShapeDtypeStruct, dtype="float32")


def mixture(components, dim, *batch):
    return sj.Mixture(*(floats((*batch, components, *[dim] * axes)) for axes in range(3)))


def keys(*shape):
    return jax.eval_shape(lambda: jax.random.split(jax.random.key(0), shape))


def average(pairs, dim, components=16):
    batch = mixture(components, dim, pairs)
    work = f"D_avg and gradient, {pairs:,} pairs of {components} components, p = {dim}"
    return work, jax.vmap(jax.value_and_grad(sj.kl_average, 1)), batch, batch


def step(count, dim, components):
    target = mixture(components, dim)
    states = jax.eval_shape(jax.vmap(sj.init_decoy, (0, None)), keys(count), target)
    function = jax.vmap(partial(sj.step_decoy, objective=sj.kl_symmetric), (0, None))
    return f"`step_decoy` on `kl_symmetric`, {count:,} decoys, p = {dim}", function, states, target


def certificate(count, dim, components):
    function = jax.vmap(partial(sj.total_variation, draws=2048), (0, None, 0))
    work = f"`total_variation`, {count:,} decoys, 2,048 draws each, p = {dim}"
    return (
        work,
        function,
        keys(count),
        mixture(components, dim),
        mixture(2 * components, dim, count),
    )


def training(count, dim, components):
    work = f"`fit_decoy`, {count:,} decoys, p = {dim}"
    return work, jax.vmap(sj.fit_decoy, (0, None)), keys(count), mixture(components, dim)


def em(rows, dim, components):
    def function(key, data, init):
        return sj.fit_mixture(key, data, components, init=init, max_steps=1)

    work = f"`fit_mixture`, one step, {rows:,} rows of {dim}, {components} components"
    return work, function, keys(), floats((rows, dim)), mixture(components, dim)


def log_prob(rows, dim, components):
    work = f"`log_prob`, {rows:,} rows of {dim}, {components} components"
    return work, sj.Mixture.log_prob, mixture(components, dim), floats((rows, dim))


def gradient(rows, dim, components, in_rows=False):
    function = jax.value_and_grad(lambda f, x: f.log_prob(x).mean(), (0, 1) if in_rows else 0)
    what = "both gradients" if in_rows else "gradient"
    work = f"`log_prob` and {what}, {rows:,} rows of {dim}, {components} components"
    return work, function, mixture(components, dim), floats((rows, dim))


def many_fits(tables, rows, dim):
    function = jax.vmap(partial(sj.fit_mixture, components=2, max_steps=1))
    work = f"`fit_mixture`, one step, {tables:,} tables of {rows} × {dim}, 2 components"
    return work, function, keys(tables), floats((tables, rows, dim))


def private_fit(rows, dim, components):
    def function(key, data):
        return sj.fit_private_mixture(key, data, components, bounds=(-9, 9), epsilon=1, delta=1e-6)

    work = f"`fit_private_mixture`, {rows:,} rows of {dim}, {components} components"
    return work, function, sj.secret_key(), floats((rows, dim))


def table_decoy(columns, bins, components):
    problem = jax.eval_shape(partial(table_problem, columns, bins, components))
    work = f"A table decoy, 100 steps, {columns} columns, {bins} bins, {components:,} components"
    return work, partial(train, steps=100), problem.start, problem


def logdet(count, dim):
    return f"`logdet`, {count:,} matrices, p = {dim}", sj.logdet, floats((count, dim, dim))


def words(count):
    function = partial(jax.random.bits, shape=(count,))
    return f"{count:,} words from a secret key", function, sj.secret_key()


def query(count, dim):
    database = jax.eval_shape(sj.Database.from_records, floats((count, dim)))
    work = f"One private query, {count:,} × {dim}, all three steps"
    return work, three_steps, sj.secret_key(), floats((dim,)), database


SIZES = {
    average: [(1024, 14), (8192, 4), (128, 32), (32, 64), (1000, 7, 40), (300, 20)],
    logdet: [(2**18, 14), (100_003, 20)],
    step: [(4096, 10, 8)],
    certificate: [(4096, 10, 8), (1000, 19, 3)],
    em: [(2**21, 14, 8), (1_000_003, 5, 40), (200_000_000, 14, 8)],
    many_fits: [(20_000, 256, 20)],
    log_prob: [(2**21, 14, 16), (200_000_000, 14, 16)],
    gradient: [(2**21, 14, 16), (2**21, 14, 16, True)],
    private_fit: [(2**20, 14, 8)],
    table_decoy: [(14, 192, 8192)],
    words: [(2**26,)],
    query: [(8192, 384)],
    training: [(16_384, 10, 8), (200_003, 14, 8)],
}
HEADER = ["Program", "Launches", "MB moved", "Temporary MB", "Open loops", "Seconds to compile"]


def counted(device, use_expected, work, *call):
    start = time.perf_counter()
    compiled = cards.compile_for(device, *call)
    seconds, counts = time.perf_counter() - start, cards.count(compiled.as_text(), use_expected)
    megabytes = counts["bytes"] / 1e6, compiled.memory_analysis().temp_size_in_bytes / 1e6
    figures = counts["launches"], *megabytes, counts["open_loops"], seconds
    return [work, *(f"{figure:,.0f}" for figure in figures)]


def main():
    names = [program.__name__ for program in SIZES]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.counts", description=__doc__)
    parser.add_argument("programs", nargs="*", choices=[*names, []], help="default: all")
    parser.add_argument("--card", choices=cards.CARDS, default="h100")
    parser.add_argument("--first", action="store_true", help="only each program's first size")
    parser.add_argument(
        "--once", action="store_true", help="count each loop once unless XLA knows its length"
    )
    options = parser.parse_args()
    (device,) = cards.absent_devices(options.card)
    print_cells(HEADER)
    print_cells(["---"] * len(HEADER))
    for program, sizes in SIZES.items():
        if program.__name__ in (options.programs or names):
            for size in sizes[:1] if options.first else sizes:
                print_cells(counted(device, not options.once, *program(*size)))


if __name__ == "__main__":
    main()
