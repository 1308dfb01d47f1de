import jax
import numpy as np
import pytest
from rich.progress import Progress

from splinterjax.cli import train
from splinterjax.cli.run_folder import RunFolder

DECOY = {
    "weights": np.ones((1, 1)),
    "means": np.zeros((1, 1, 1)),
    "covariances": np.ones((1, 1, 1, 1)),
    "converged": np.array([True]),
    "tv_bound": np.array([0.01]),
    "steps": np.array([10]),
}


def open_run(path):
    path.mkdir(exist_ok=True)
    (path / "table.csv").write_text("1\n")
    return RunFolder(path, path / "table.csv", {})


@pytest.mark.parametrize("content", ['{"learning_rate": 0.1}', "[1]", "notes"])
def test_another_programs_manifest_is_not_overwritten(tmp_path, content):
    (tmp_path / "run.json").write_text(content)
    with pytest.raises(ValueError, match="not from this run"):
        open_run(tmp_path)
    assert (tmp_path / "run.json").read_text() == content


def test_finishing_removes_only_the_runs_own_files(tmp_path):
    folder = open_run(tmp_path)
    folder.keep("decoys", 0, DECOY)
    foreign = {tmp_path / ".download.partial", tmp_path / "checkpoints/target-model.safetensors"}
    for file in (*foreign, tmp_path / f".run.json.{'a' * 32}.partial"):
        file.touch()
    assert folder.finish(1)["steps"] == [10]
    assert {*tmp_path.glob(".*"), *tmp_path.glob("checkpoints/*")} == foreign
    assert folder.is_finished()
    folder.decoys.unlink()
    assert not folder.is_finished()


def test_em_on_a_large_table_resumes_from_its_last_ten_steps(tmp_path, monkeypatch, rng):
    rows, fit_mixture, fits = rng.normal(size=(200, 2)), train.fit_mixture, []

    def fit_target(name, interrupt_after=None):
        def fit(*arguments, **options):
            if len(fits) == interrupt_after:
                raise KeyboardInterrupt
            fits.append(options["max_steps"])
            return fit_mixture(*arguments, **options, tol=0)

        fits.clear()
        monkeypatch.setattr(train, "fit_mixture", fit)
        folder = open_run(tmp_path / name)
        return train._fit_target(jax.random.key(0), rows, 3, folder, Progress(disable=True))

    monkeypatch.setattr(train, "_LARGE_TABLE", 100)
    whole = fit_target("whole")
    with pytest.raises(KeyboardInterrupt):
        fit_target("broken", interrupt_after=3)
    for steps_left in (70, 0):
        jax.tree.map(np.testing.assert_array_equal, fit_target("broken"), whole)
        assert sum(fits) == steps_left
