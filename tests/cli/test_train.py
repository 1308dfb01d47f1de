import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import splinterjax as sj
from benchmarks import reference
from tests.mixtures import mixture

# A shell's background jobs ignore Ctrl-C, and their children inherit that.
LAUNCH = """
import runpy, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
runpy.run_module("splinterjax", run_name="__main__")
"""
COMMAND = [sys.executable, "-c", LAUNCH]
DECOYS = 1200


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("train"), np.random.default_rng(0)
    rows = reference.sample(reference.to_numpy(mixture(rng, 2, 3, spread=3)), rng, 500)
    lines = "".join(f"{a};{b};{c};kind {a > 0}\n" for a, b, c in rows)
    (folder / "table.csv").write_text("a;b;c;kind\n" + lines)
    return folder


def start(folder, output, *extra, decoys=DECOYS):
    arguments = "table.csv", "--label", "kind", "--components", "2", "--decoys", str(decoys)
    settings = {"XDG_CACHE_HOME": str(folder), "JAX_NUM_CPU_DEVICES": "2"}
    settings["PYTHONPATH"] = os.pathsep.join(sys.path)
    inherited = {name: v for name, v in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    return subprocess.Popen(
        [*COMMAND, "train", *arguments, "-o", output, *extra],
        cwd=folder,
        env=inherited | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process):
    output = process.communicate(timeout=200)[0]
    return process.returncode, output


def test_training_resumes_to_the_same_result_and_only_for_the_same_job(folder):
    status, output = finish(start(folder, "whole"))
    assert status == 0, output
    assert f"{DECOYS:,} of {DECOYS:,} within 0.05" in output
    target, decoys = (sj.load(folder / "whole" / f"{n}.safetensors") for n in ("target", "decoys"))
    assert len(np.unique(decoys.means, axis=0)) == DECOYS
    last = reference.Moments(*(leaf[-1] for leaf in reference.to_numpy(decoys)))
    bound = json.loads((folder / "whole/certificates.json").read_text())["tv_bound"][-1]
    rng = np.random.default_rng(0)
    assert reference.total_variation(reference.to_numpy(target), last, rng) < bound <= 0.05

    programs = set((folder / "splinterjax").glob("*_train_batch*"))
    for kept, interruption in [(1, signal.SIGKILL), (2, signal.SIGINT)]:
        process = start(folder, "broken")
        while len(list(folder.glob("broken/checkpoints/decoys-*"))) < kept:
            assert process.poll() is None, finish(process)
            time.sleep(0.002)
        process.send_signal(interruption)
        assert finish(process)[0] != 0
        assert not (folder / "broken/decoys.safetensors").exists()

    status, output = finish(start(folder, "broken", "--seed", "1"))
    assert (status, "holds a run with other seed" in output) == (2, True)
    assert finish(start(folder, "broken"))[0] == 0
    resumed = sj.load(folder / "broken/decoys.safetensors")
    np.testing.assert_array_equal(resumed.covariances, decoys.covariances)
    assert sorted(os.listdir(folder / "broken")) == sorted(os.listdir(folder / "whole"))
    assert programs
    assert set((folder / "splinterjax").glob("*_train_batch*")) == programs

    with (folder / "table.csv").open("a") as table:
        table.write("0;0;0;kind\n")
    status, output = finish(start(folder, "whole"))
    assert (status, "holds a run with other data" in output) == (2, True)


def test_a_missed_tau_exits_non_zero(folder):
    status, output = finish(start(folder, "missed", "--max-steps", "0", decoys=1))
    assert (status, "was not reached" in output) == (1, True)


def test_the_demo_generates_a_table_and_says_so():
    output = subprocess.run([*COMMAND, "demo"], capture_output=True, text=True, check=True).stdout
    assert "generates a table" in output
    errors = [float(part.split()[0]) for part in output.split("worst error ")[1:]]
    assert len(errors) == 2
    assert max(errors) < 3e-5
