"""Certified decoys, alone, in a batch and at the width of embeddings."""

import dataclasses
import tempfile
from functools import partial

import jax

import splinterjax as sj
from benchmarks.accuracy.decoys_of_data import TABLES, target_of
from benchmarks.harness import race


def certified(train, *inputs):
    assert train(*inputs).converged.all()


def into_a_new_folder(target, count):
    with tempfile.TemporaryDirectory() as folder:
        assert len(sj.train_decoys(folder, target, count).decoys.weights) == count


def rows(options):
    dim = 3 if options.quick else 10
    key, target = jax.random.key(0), sj.random_mixture(jax.random.key(1), dim, 8)
    work = f"One certified decoy, p = {dim}, 8 → 16 components"
    yield race(work, partial(certified, sj.fit_decoy, key, target), seconds=1)
    if options.quick:
        return

    count = 1000 if jax.default_backend() == "cpu" else 2**16
    many = jax.jit(jax.vmap(partial(sj.fit_decoy, target=target)))
    yield race(f"{count:,} of those", partial(certified, many, jax.random.split(key, count)))
    yield race(
        "The same by `train_decoys`, with checkpoints", partial(into_a_new_folder, target, count)
    )
    for covariance in ("full", "diag") if options.data else ():
        wide = target_of(TABLES["Banking77"](options.data), covariance=covariance)
        work = f"One certified decoy for Banking77, p = 384, {covariance}"
        yield race(work, partial(certified, sj.fit_decoy, key, wide), seconds=1)
        if covariance == "diag":
            keys = jax.random.split(key, 200)
            many = jax.jit(jax.vmap(sj.fit_decoy, (0, None))).lower(keys, wide).compile()
            sizes = many.memory_analysis()
            note = f"{(sizes.temp_size_in_bytes + sizes.output_size_in_bytes) / 1e6:.0f} MB"
            row = race("200 of those", partial(certified, many, keys, wide), note=note, seconds=1)
            yield dataclasses.replace(row, first_call=None)
