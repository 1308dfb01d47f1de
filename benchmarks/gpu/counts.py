"""Print each main program's launches, bytes and temporary memory on an H100. It needs no GPU."""

import argparse
from functools import partial

from benchmarks.gpu import cards as h100  # isort: skip  (it sets JAX's environment)

import jax

import splinterjax as sj
from benchmarks.harness import print_cells
from benchmarks.speed.lattice import three_steps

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
    average: [(8192, 4), (1024, 14), (128, 32), (32, 64), (1000, 7, 40), (300, 20)],
    logdet: [(2**18, 14), (100_003, 20)],
    step: [(4096, 10, 8)],
    certificate: [(4096, 10, 8), (1000, 19, 3)],
    em: [(2**21, 14, 8), (1_000_003, 5, 40)],
    log_prob: [(2**21, 14, 16)],
    words: [(2**26,)],
    query: [(8192, 384)],
    training: [(16_384, 10, 8), (200_003, 14, 8)],
}


def main():
    names = [program.__name__ for program in SIZES]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.counts", description=__doc__)
    parser.add_argument("programs", nargs="*", choices=[*names, []], help="default: all")
    wanted = parser.parse_args().programs or names
    print_cells(["Program", "Launches", "MB moved", "Temporary MB"])
    print_cells(["---"] * 4)
    for program, sizes in SIZES.items():
        for size in sizes if program.__name__ in wanted else []:
            work, *call = program(*size)
            compiled = h100.compile_for_h100(*call)
            launches, moved = h100.launches_and_bytes(compiled)
            temporary = compiled.memory_analysis().temp_size_in_bytes
            print_cells([work, f"{launches:,}", f"{moved / 1e6:,.0f}", f"{temporary / 1e6:,.0f}"])


if __name__ == "__main__":
    main()
