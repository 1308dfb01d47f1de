"""`train_decoys`. Devices are fixed when JAX starts, so some checks run this file as a program."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import chex
import jax
import numpy as np
import pytest

import splinterjax as sj
from splinterjax.decoys.runs import costs
from tests.cli.training import two_clusters
from tests.mixtures import mixture
from tests.references import gaussians as reference

SMALL, LARGE = 48, 4


@pytest.fixture(scope="module")
def target():
    return mixture(np.random.default_rng(0), 2, 2)


def test_a_run_reports_its_progress_and_equals_what_is_loaded(tmp_path, target, monkeypatch):
    monkeypatch.setattr(costs, "_BATCH_BYTES", 1)
    seen = []
    run = sj.train_decoys(tmp_path, target, 3, progress=seen.append)
    assert [(each.done, each.total) for each in seen] == [(0, 3), (1, 3), (2, 3), (3, 3)]
    chex.assert_trees_all_equal(run, sj.load_run(tmp_path))
    pair = reference.to_numpy(target), reference.to_numpy(run.decoys[2])
    assert 0 < reference.total_variation(*pair, np.random.default_rng(0)) < 0.05
    assert run.sample(jax.random.key(0), 5).column_names == ["column_0", "column_1"]

    other = sj.Mixture(target.weights, target.means + 1, target.covariances)
    with pytest.raises(ValueError, match="holds another target"):
        sj.train_decoys(tmp_path, other, 3)
    with pytest.raises(ValueError, match=r"other tau \(0.05\), start"):
        sj.train_decoys(tmp_path, target, 3, 0.1, start="cold")


def test_a_target_of_numpys_float64_gives_a_folder_that_opens(tmp_path, target):
    sj.train_decoys(tmp_path, jax.tree.map(np.float64, target), 8)
    chex.assert_trees_all_equal(sj.load_run(tmp_path).target, target)


def test_decoys_that_miss_are_left_out_with_their_cause(tmp_path, target):
    with pytest.raises(ValueError, match=r"No decoy .* is certified\. The steps ran out"):
        sj.train_decoys(tmp_path / "none", target, 8, max_steps=0)
    bounds = json.loads((tmp_path / "none/certificates.json").read_text())["tv_bound"]
    with pytest.warns(UserWarning, match="4 of 8 decoys missed τ.* The steps ran out"):
        run = sj.train_decoys(tmp_path / "half", target, 8, np.median(bounds), max_steps=0)
    assert len(run.decoys.weights) == 4


def main(folder, port, processes, rank, names):
    if processes > 1:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(address, processes, rank, coordinator_bind_address=address)
    # The other process has no view of the first one's disk.
    folder, steps = folder / str(rank), costs.Size.decoy_steps
    costs._MOST_IN_BATCH = 2

    def report(progress):
        print("checkpoint", flush=True)

    for name in names:
        target = sj.fit_target(jax.random.key(0), two_clusters(), 2, folder=folder / name / "small")
        costs.Size.decoy_steps = steps
        run = sj.train_decoys(folder / name / "small", target, SMALL, progress=report)
        assert len(np.unique(run.decoys.means, axis=0)) == SMALL
        costs.Size.decoy_steps = lambda _: 1
        sj.train_decoys(folder / name / "large", target, LARGE, progress=report)
    with pytest.raises(ValueError, match="holds 4 decoys"):
        sj.train_decoys(folder / name / "large", target, 1)


def launch(folder, processes, *names):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(2 // processes)}
    cache = {"JAX_COMPILATION_CACHE_DIR": str(folder / "programs")}
    cache["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    program = sys.executable, "-m", "tests.decoys.runs.test_batches", folder, port, processes
    return [
        subprocess.Popen(
            [*map(str, program), str(rank), *names],
            env=cache | os.environ | settings,
            stdout=subprocess.PIPE,
        )
        for rank in range(processes)
    ]


@pytest.mark.parametrize("processes", [1, 2])
def test_kills_at_random_moments_change_no_decoy(tmp_path, processes, rng):
    # The small decoys take 13 checkpoints, so the last kill falls among the large ones.
    for checkpoints, names in ((rng.integers(2, 8), ()), (16, ()), (0, ["whole"])):
        running = launch(tmp_path, processes, "broken", *names)
        try:
            if names:
                outputs = [process.communicate(timeout=500) for process in running]
                assert [process.returncode for process in running] == [0] * processes, outputs
                continue
            lines = (line for line in running[0].stdout if line.startswith(b"checkpoint"))
            for _ in range(checkpoints):
                next(lines)
            time.sleep(rng.uniform(0, 0.01))
        finally:
            for process in rng.permutation(running):
                process.kill()
                process.wait()
                process.stdout.close()
        assert not (tmp_path / "0/broken/large/certificates.json").exists()
    for size in ("small", "large"):
        broken, whole = (tmp_path / "0" / name / size for name in ("broken", "whole"))
        chex.assert_trees_all_equal(sj.load_run(broken)[:2], sj.load_run(whole)[:2])
        assert sorted(os.listdir(broken)) == sorted(os.listdir(whole))
    assert not (tmp_path / "1").exists()


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:5]), sys.argv[5:])
