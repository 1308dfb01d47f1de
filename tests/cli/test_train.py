import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import splinterjax as sj
from tests.cli.training import command, run_train, two_clusters, write_table
from tests.references import gaussians as reference

LAUNCH = """
import os, resource, runpy
{}
runpy.run_module("splinterjax", run_name="__main__")
"""
# As on a large table, EM keeps a checkpoint every few steps.
LARGE = "from splinterjax.decoys.runs.costs import Size; Size.em_steps = lambda *_: 2"
# The command is killed in the middle of writing a stage's second checkpoint.
KILL = """
from splinterjax.core import files
sync, writes = files._sync, []
def sync_or_die(path):
    writes.extend([path] * path.name.startswith("{}-"))
    os.kill(os.getpid(), 9) if len(writes) == 2 else sync(path)
files._sync = sync_or_die
"""
DECOYS = 500


@pytest.fixture
def table(tmp_path):
    return write_table(tmp_path / "table.csv", two_clusters())


def start(folder, *arguments, prelude=LARGE):
    settings = {"XDG_CACHE_HOME": str(folder), "JAX_NUM_CPU_DEVICES": "2"}
    settings["PYTHONPATH"] = os.pathsep.join(sys.path)
    inherited = {name: v for name, v in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    return subprocess.Popen(
        [sys.executable, "-c", LAUNCH.format(prelude), "train", *arguments],
        cwd=folder,
        env=inherited | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process):
    output = process.communicate(timeout=400)[0]
    return process.returncode, output


def test_training_survives_kills_and_a_full_disk_with_the_same_result(tmp_path):
    write_table(tmp_path / "table.csv", np.random.default_rng(0).gamma(2, size=(600, 2)))
    job = "table.csv", "--components", "2", "--decoys", str(DECOYS), "--no-report", "-o"
    status, output = finish(start(tmp_path, *job, "whole"))
    assert status == 0, output
    assert f"{DECOYS:,} of {DECOYS:,} within 0.05" in output
    assert "Training decoys: 0 of 500\n" in output
    target, decoys = (sj.load(tmp_path / f"whole/{n}.safetensors") for n in ("target", "decoys"))
    assert len(np.unique(decoys.means, axis=0)) == DECOYS
    last = reference.Mixture64(*(leaf[-1] for leaf in reference.to_numpy(decoys)))
    bound = json.loads((tmp_path / "whole/certificates.json").read_text())["tv_bound"][-1]
    rng = np.random.default_rng(0)
    assert reference.total_variation(reference.to_numpy(target), last, rng) < bound <= 0.05

    programs = set((tmp_path / "splinterjax").glob("*_train_batch*"))
    for stage in ("fit", "decoys"):
        process = start(tmp_path, *job, "broken", prelude=LARGE + KILL.format(stage))
        assert finish(process)[0] == -signal.SIGKILL
        assert len(list(tmp_path.glob(f"broken/checkpoints/{stage}-*"))) == 1

    # The checkpoints fit in this limit, and the results do not.
    limit = "resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))"
    status, output = finish(start(tmp_path, *job, "broken", prelude=limit))
    assert (status, "Traceback" in output) == (3, False)
    assert output.endswith("\nerror: broken/decoys.safetensors: File too large\n")
    assert finish(start(tmp_path, *job, "broken"))[0] == 0
    resumed = sj.load(tmp_path / "broken/decoys.safetensors")
    np.testing.assert_array_equal(resumed.covariances, decoys.covariances)
    assert sorted(os.listdir(tmp_path / "broken")) == sorted(os.listdir(tmp_path / "whole"))
    assert programs
    assert set((tmp_path / "splinterjax").glob("*_train_batch*")) == programs


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((20, 40_000), [], "in 40,000 columns needs about .* of memory, and .* leaves"),
        ((600, 2), ["--components", 10**6], "1,000,000 components .* fewer components"),
        ((20, 300), ["--decoys", 10**6], "Saving 1,000,000 decoys needs"),
        ((600, 2), ["--tau", 1e-9], "0.0002"),
        ((9, 2), [], "needs 10 rows"),
    ],
)
def test_a_job_past_a_limit_is_refused_before_it_starts(tmp_path, shape, options, message):
    np.save(tmp_path / "table.npy", np.zeros(shape, np.float32))
    with pytest.raises(ValueError, match=message):
        run_train(tmp_path / "table.npy", tmp_path / "run", *options)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces this limit")
def test_a_cap_on_memory_is_named(tmp_path):
    np.save(tmp_path / "table.npy", np.zeros((20, 2000), np.float32))
    cap = "resource.setrlimit(resource.RLIMIT_AS, (4 * 10**9,) * 2)"
    status, output = finish(start(tmp_path, "table.npy", "-o", "run", prelude=cap))
    assert (status, "`ulimit -v` leaves" in output) == (2, True), output


def test_a_missed_tau_has_status_1_and_the_target_can_be_used_again(tmp_path, table):
    result = run_train(table, tmp_path, "--max-steps", 0, "--objective", "kl_coupled")
    assert (result.exit_code, "The steps ran out" in result.stderr) == (1, True)
    with pytest.raises(ValueError, match=r"No decoy in .* is certified"):
        command("sample", tmp_path, "-n", 1, "-o", tmp_path / "rows.csv")
    with pytest.raises(ValueError, match=r"other max_steps \(0\), objective \(kl_coupled\)"):
        run_train(table, tmp_path)
    (tmp_path / "decoys.safetensors").unlink()
    result = run_train(table, tmp_path)
    assert (result.exit_code, "Going on from the target" in result.stderr) == (0, True)


def test_a_diagonal_target_stays_diagonal_through_to_its_draws(tmp_path, table):
    assert run_train(table, tmp_path, "--covariance", "diag").exit_code == 0
    assert sj.load(tmp_path / "decoys.safetensors").covariances.shape == (3, 4, 2)
    command("sample", tmp_path, "-n", 5000, "-o", tmp_path / "rows.npy")
    np.testing.assert_allclose(np.load(tmp_path / "rows.npy").std(axis=0), 17**0.5, rtol=0.05)


def test_a_column_that_float32_cannot_hold_is_named(tmp_path):
    rows = two_clusters() + np.array([0, 1.7e9])
    np.savetxt(tmp_path / "table.csv", rows, delimiter=",", header="a,time")
    with pytest.raises(ValueError, match=r"Column 'time' varies too little.*x64"):
        run_train(tmp_path / "table.csv", tmp_path / "run")


def test_the_report_tells_a_good_stand_in_from_a_poor_one(tmp_path, table, rng):
    def accuracy(table, folder, *extra):
        output = run_train(table, tmp_path / folder, "--report", *extra).stdout
        assert "Left out 0 rows that draws could show, and held out 60" in output
        return float(output.split("with accuracy ")[1].split()[0])

    angles = rng.uniform(0, 2 * np.pi, 600)
    ring = write_table(tmp_path / "ring.csv", np.c_[np.cos(angles), np.sin(angles)])
    assert accuracy(table, "good", "--plot", tmp_path / "plot.png") < 0.66 < accuracy(ring, "poor")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_demo_generates_a_table_and_says_so():
    output = command("demo").stdout
    assert "generates a table" in output
    errors = [float(part.split()[0]) for part in output.split("worst error ")[1:]]
    assert len(errors) == 2
    assert max(errors) < 3e-5
