"""Certified decoys, against the paper's CPU method and in growing batches."""

import dataclasses
from functools import partial

import jax

import splinterjax as sj
from benchmarks import powell
from benchmarks.harness import race
from benchmarks.reference import to_numpy


def certify(work, train, *inputs):
    def call():
        run = train(*inputs)
        assert run.converged.all()
        return run

    return race(work, call, seconds=1)


def rows(options):
    dim = 3 if options.quick else 10
    key, target = jax.random.key(0), sj.random_mixture(jax.random.key(1), dim, 8)
    row = certify(f"One certified decoy, p = {dim}, 8 → 16 components", sj.fit_decoy, key, target)
    exact, start = to_numpy(target), to_numpy(sj.init_decoy(key, target).mixture)
    reached, seconds = powell.run(powell.default_objective(exact, start), exact, 0.05, 60)
    ours = powell.distance(exact, to_numpy(sj.fit_decoy(key, target).mixture))
    note = f"TV {ours:.3f} against {reached:.3f}"
    yield dataclasses.replace(row, peer="SciPy Powell", peer_time=seconds, target=200, note=note)

    many = jax.jit(jax.vmap(partial(sj.fit_decoy, target=target)))
    for count in [200] if options.quick else [200, 1024, 2000]:
        yield certify(f"{count:,} certified decoys under vmap", many, jax.random.split(key, count))
