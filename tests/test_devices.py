"""Devices are fixed when JAX starts, so these checks run as programs of their own."""

import os
import re
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

import splinterjax as sj
from tests.mixtures import mixture
from tests.references import gaussians as reference

DEVICES = 4


@pytest.mark.parametrize("processes", [1, 2])
def test_sharded_work_agrees_with_one_device(processes):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(DEVICES // processes)}
    running = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.test_devices", *map(str, (port, processes, rank))],
            env=os.environ | settings,
        )
        for rank in range(processes)
    ]
    try:
        assert [process.wait(220) for process in running] == [0] * processes
    finally:
        for process in running:
            process.kill()


def collectives(compiled):
    """The result type of each operation that moves data between devices."""
    kinds = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    return re.findall(rf"= (.*?) (?:{kinds})(?:-start)?\(", compiled.as_text())


def check_decoys(place, target):
    def train(seed):
        return sj.fit_decoy(jax.random.key(seed), target)

    seeds = place(np.arange(8, dtype=np.int32))
    compiled = jax.jit(jax.vmap(train)).lower(seeds).compile()
    assert collectives(compiled) == []
    runs = compiled(seeds)
    assert all(shard.data.all() for shard in runs.converged.addressable_shards)
    for shard in runs.mixture.means.addressable_shards:
        assert len(shard.data) == 8 // DEVICES
        np.testing.assert_allclose(
            shard.data[0], train(shard.index[0].start).mixture.means, atol=0.01
        )


def check_em(place, rows):
    def fit(rows, weights):
        return sj.fit_mixture(jax.random.key(0), rows, 2, weights)

    weights = np.float32(np.arange(len(rows)) % 2)
    compiled = jax.jit(fit).lower(place(rows), place(weights)).compile()
    assert not any(f"[{len(rows)},3]" in moved for moved in collectives(compiled))
    # A window as long as the rows is a cumulative sum that XLA takes in quadratic time.
    assert f"window={{size={len(rows)}" not in compiled.as_text()
    assert compiled.memory_analysis().argument_size_in_bytes < rows.nbytes / 2
    sharded, alone = compiled(place(rows), place(weights)), fit(rows, weights)
    assert len(sharded.mixture.log_prob(place(rows)).addressable_data(0)) == len(rows) // DEVICES
    assert int(sharded.steps) == int(alone.steps)
    np.testing.assert_allclose(sharded.mixture.covariances, alone.mixture.covariances, atol=1e-4)


def check_late_sharding(sharding, target, rows):
    """Only `in_shardings` names the mesh here, so tracing does not see it."""

    def both(rows):
        slopes = jax.grad(lambda mixture: mixture.log_prob(rows).mean())(target)
        return slopes.means, jax.vmap(sj.logdet)(1 + rows[:, :1, None] ** 2)

    compiled = jax.jit(both, in_shardings=sharding).lower(rows).compile()
    assert not any(str(len(rows)) in moved for moved in collectives(compiled))
    for found, expected in zip(compiled(rows), both(rows), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)


def main(port, processes, rank):
    if processes > 1:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(address, processes, rank, coordinator_bind_address=address)
    # JAX has two kinds of mesh axis; each run takes one.
    kind = jax.sharding.AxisType.Auto if processes > 1 else jax.sharding.AxisType.Explicit
    sharding = jax.NamedSharding(jax.make_mesh((DEVICES,), ("parts",), (kind,)), jax.P("parts"))

    def place(array):
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    rng = np.random.default_rng(0)
    target = mixture(rng, 2, 3, spread=3)
    check_decoys(place, target)
    rows = np.float32(reference.sample(reference.to_numpy(target), rng, 10**6))
    check_em(place, rows)
    if processes == 1:
        check_late_sharding(sharding, target, rows)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
