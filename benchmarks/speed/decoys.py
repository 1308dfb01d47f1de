"""Certified decoys, against the paper's CPU method and in growing batches."""

import dataclasses
from functools import partial

import jax

import splinterjax as sj
from benchmarks import powell
from benchmarks.harness import race
from benchmarks.reference import to_numpy


def certified(train, *inputs):
    assert train(*inputs).converged.all()


def rows(options):
    dim = 3 if options.quick else 10
    key, target = jax.random.key(0), sj.random_mixture(jax.random.key(1), dim, 8)
    work = f"One certified decoy, p = {dim}, 8 → 16 components"
    row = race(work, partial(certified, sj.fit_decoy, key, target), seconds=1)
    exact, start = to_numpy(target), to_numpy(sj.init_decoy(key, target).mixture)
    reached, seconds = powell.run(powell.default_objective(exact, start), exact, 0.05, 60)
    ours = powell.distance(exact, to_numpy(sj.fit_decoy(key, target).mixture))
    note = f"TV {ours:.3f} against {reached:.3f}"
    yield dataclasses.replace(row, peer="SciPy Powell", peer_time=seconds, target=200, note=note)

    many = jax.jit(jax.vmap(partial(sj.fit_decoy, target=target)))
    few, all_keys = (jax.random.split(key, count) for count in (200, 2000))
    if not options.quick:
        peers = {"200 of them": partial(certified, many, few)}
        yield race("2,000 certified decoys", partial(certified, many, all_keys), peers, target=0.1)
    if jax.default_backend() != "cpu":
        yield race("1,024 certified decoys", partial(certified, many, all_keys[:1024]))
