import contextlib
import errno
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import splinterjax as sj
from splinterjax.core import files
from splinterjax.decoys.runs import batches, costs, load_run
from splinterjax.decoys.runs.folder import RunFolder
from tests.cli.training import command, run_train, two_clusters, write_table

OLD, RECENT = (Path(__file__).with_name(f"version_{number}") for number in (1, 2))
RESULTS = "target.safetensors", "decoys.safetensors"


@pytest.fixture(autouse=True)
def _one_decoy_in_a_batch(monkeypatch):
    monkeypatch.setattr(costs, "_BATCH_BYTES", 1)


@pytest.fixture
def table(tmp_path):
    return write_table(tmp_path / "table.csv", two_clusters())


@pytest.fixture
def batches_trained(monkeypatch):
    numbers, train_batch = [], batches._train_batch

    def counted(batch, *arguments, **options):
        numbers.extend(batch.tolist())
        return train_batch(batch, *arguments, **options)

    monkeypatch.setattr(batches, "_train_batch", counted)
    return numbers


def results(folder):
    arrays = [files.read_tensors(folder / name)[1] for name in RESULTS]
    listing = sorted(file.name for file in folder.iterdir())
    return arrays, (folder / "certificates.json").read_text(), listing


def stop_before_finishing(table, folder, monkeypatch, **options):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patch.setattr(RunFolder, "finish", lambda *_: 1 / 0)
        run_train(table, folder, **options)


def test_a_folder_is_locked_and_claimed_before_anything_is_stored(tmp_path, table):
    with RunFolder(tmp_path / "run") as folder:
        folder.claim_for_target({"data_sha256": "other"})
        with pytest.raises(ValueError, match="Another run is at work"):
            run_train(table, tmp_path / "run")
        shutil.copytree(tmp_path / "run", tmp_path / "killed")
    with pytest.raises(ValueError, match="holds a run with other data"):
        run_train(table, tmp_path / "killed")


def test_a_refused_table_leaves_the_folder_free(tmp_path, table):
    with pytest.raises(ValueError, match="no column 'typo'"):
        run_train(table, tmp_path / "run", "--ignore", "typo")
    assert run_train(table, tmp_path / "run").exit_code == 0
    with pytest.raises(ValueError, match=r"other seed \(0\)"):
        run_train(table, tmp_path / "run", "--seed", 1)


@pytest.mark.parametrize("content", ['{"learning_rate": 0.1}', "[1]", "notes"])
def test_another_programs_manifest_is_not_overwritten(tmp_path, table, content):
    (tmp_path / "run.json").write_text(content)
    with pytest.raises(ValueError, match="not from this run"):
        run_train(table, tmp_path)
    assert (tmp_path / "run.json").read_text() == content


def test_finishing_removes_only_the_runs_own_files(tmp_path, table):
    foreign = {tmp_path / ".download.partial", tmp_path / "checkpoints/target-model.safetensors"}
    (tmp_path / "checkpoints").mkdir()
    for file in (*foreign, tmp_path / f".run.json.{'a' * 32}.partial"):
        file.touch()
    run_train(table, tmp_path)
    assert {*tmp_path.glob(".*.*"), *tmp_path.glob("checkpoints/*")} == foreign


def test_a_lost_damaged_or_foreign_checkpoint_is_trained_again(
    tmp_path, table, monkeypatch, batches_trained
):
    run_train(table, tmp_path / "whole", decoys=5)
    other = write_table(tmp_path / "other.csv", two_clusters(1))
    stop_before_finishing(other, tmp_path / "other", monkeypatch, decoys=5)
    stop_before_finishing(table, tmp_path / "run", monkeypatch, decoys=5)
    kept = sorted(tmp_path.glob("run/checkpoints/decoys-*"))
    kept[1].unlink()
    kept[2].write_bytes(kept[2].read_bytes()[:-1])
    shutil.copy(tmp_path / "other/checkpoints" / kept[3].name, kept[3])
    batches_trained.clear()
    run_train(table, tmp_path / "run", decoys=5)
    assert batches_trained == [1, 2, 3]
    np.testing.assert_equal(results(tmp_path / "run"), results(tmp_path / "whole"))


def test_results_need_every_decoy(tmp_path, table, monkeypatch):
    stop_before_finishing(table, tmp_path / "run", monkeypatch)
    sorted(tmp_path.glob("run/checkpoints/decoys-*"))[1].unlink()
    with pytest.raises(ValueError, match="Decoy 1 has lost its checkpoint"):
        RunFolder(tmp_path / "run").finish(3)


def test_a_finished_folder_grows_and_never_shrinks(tmp_path, table, batches_trained):
    run_train(table, tmp_path / "run", decoys=2)
    run_train(table, tmp_path / "run", decoys=4)
    assert batches_trained == [0, 1, 2, 3]
    run_train(table, tmp_path / "whole", decoys=4)
    np.testing.assert_equal(results(tmp_path / "run"), results(tmp_path / "whole"))
    with pytest.raises(ValueError, match="holds 4 decoys"):
        run_train(table, tmp_path / "run", decoys=3)


@pytest.mark.parametrize("is_large", [False, True])
def test_a_disk_that_fills_at_any_write_changes_no_result(tmp_path, table, monkeypatch, is_large):
    if is_large:
        monkeypatch.setattr(costs.Size, "em_steps", lambda *_: 2)
        monkeypatch.setattr(costs.Size, "decoy_steps", lambda *_: 1)
    sync, failed = files._sync, set()

    def fail_each_write_once(path):
        # safetensors writes its metadata in any order, so a write is known by its sorted bytes.
        if (
            path.is_file()
            and (write := (path.name, bytes(sorted(path.read_bytes())))) not in failed
        ):
            failed.add(write)
            raise OSError(errno.ENOSPC, "No space left on device")
        sync(path)

    for count in (1, 2):
        run_train(table, tmp_path / "whole", decoys=count)
    monkeypatch.setattr(files, "_sync", fail_each_write_once)
    for count in (1, 2):
        for _ in range(40):
            with contextlib.suppress(OSError):
                run_train(table, tmp_path / "run", decoys=count)
                break
    np.testing.assert_equal(results(tmp_path / "run"), results(tmp_path / "whole"))
    stages = {name.split("-")[0] for name, _ in failed} - {
        *RESULTS,
        "certificates.json",
        "run.json",
    }
    assert stages == ({"fit", "state", "decoys"} if is_large else {"fit", "decoys"})


@pytest.mark.parametrize("name", ["finished", "unfinished"])
def test_a_folder_of_format_1_resumes_grows_and_gives_rows(tmp_path, name, batches_trained):
    folder = shutil.copytree(OLD / name, tmp_path / "run")
    assert run_train(OLD / "table.csv", folder, decoys=4).exit_code == 0
    assert batches_trained == ([3] if name == "finished" else [1, 3])
    run, old = load_run(folder), sj.load(OLD / "finished/decoys.safetensors")
    np.testing.assert_array_equal(run.decoys.covariances[::2], old.covariances[::2])
    bounds = [json.loads((f / "certificates.json").read_text()) for f in (folder, OLD / "finished")]
    assert bounds[0]["tv_bound"][::2] == bounds[1]["tv_bound"][::2]
    result = command("sample", OLD / "finished", "-n", 5, "-o", tmp_path / "rows.npy")
    assert "Do not publish" in result.stderr
    assert np.load(tmp_path / "rows.npy").shape == (5, 2)


@pytest.mark.parametrize(
    ("name", "trained"), [("finished", [3]), ("unfinished", [2, 3]), ("fitting", [0, 1, 2, 3])]
)
def test_a_folder_of_format_2_resumes_and_grows(tmp_path, name, trained, batches_trained):
    folder = shutil.copytree(RECENT / name, tmp_path / "run")
    assert run_train(RECENT / "table.csv", folder, decoys=4).exit_code == 0
    assert batches_trained == trained
    run, old = load_run(folder), load_run(RECENT / "finished")
    np.testing.assert_allclose(run.target.covariances, old.target.covariances, rtol=1e-5)
    kept = slice(trained[0])
    np.testing.assert_array_equal(run.decoys.covariances[kept], old.decoys.covariances[kept])
    counts = run.sample(jax.random.key(0), 100)["count"]
    assert (counts.type, min(counts.to_pylist())) == ("int64", 0)


def test_a_large_decoy_of_format_2_goes_on_from_its_own_state(tmp_path, monkeypatch):
    monkeypatch.setattr(costs.Size, "decoy_steps", lambda *_: 1)
    folder = shutil.copytree(RECENT / "large", tmp_path / "run")
    monkeypatch.delattr(batches, "_start_batch")
    run = sj.train_decoys(folder, sj.load(folder / "target.safetensors"), 2)
    assert len(run.decoys.weights) == 2


def test_a_private_folder_of_format_2_is_known_to_be_private(tmp_path):
    result = command("sample", RECENT / "private", "-n", 5, "-o", tmp_path / "rows.csv")
    assert (result.exit_code, result.stderr) == (0, "")
    assert load_run(RECENT / "private").schema.epsilon == 8
    assert load_run(RECENT / "finished").schema.epsilon is None
