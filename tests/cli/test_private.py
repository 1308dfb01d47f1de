import json

import numpy as np
import pandas as pd
import pytest

import splinterjax as sj
from splinterjax.cli import private
from tests.cli.training import command, run_train, two_clusters, write_table

PRIVATE = "--epsilon", 8, "--bounds", -4, "12,13"


@pytest.fixture
def table(tmp_path):
    return write_table(tmp_path / "table.csv", two_clusters())


def test_the_folder_holds_nothing_of_the_table_but_the_noisy_target(tmp_path, table):
    neighbour = write_table(tmp_path / "neighbour.csv", np.rint(two_clusters()[1:]))
    for file, folder in ((table, "a"), (table, "b"), (neighbour, "c")):
        result = run_train(file, tmp_path / folder, *PRIVATE)
        assert (result.exit_code, "ε = 8 and δ = 1e-06" in result.stdout) == (0, True)
    assert len({(tmp_path / folder / "run.json").read_bytes() for folder in "abc"}) == 1
    stored = {file.name for file in (tmp_path / "a").iterdir() if file.stat().st_size}
    assert stored == {"run.json", "certificates.json", "target.safetensors", "decoys.safetensors"}
    # One --seed gave both, so it does not seed the noise.
    first, second = (sj.load(tmp_path / folder / "target.safetensors") for folder in "ab")
    assert np.abs(first.means - second.means).min() > 0

    command("sample", tmp_path / "a", "-n", 5000, "-o", tmp_path / "rows.csv", "--whole", "B")
    drawn = pd.read_csv(tmp_path / "rows.csv")
    assert [dtype.kind for dtype in drawn.dtypes] == ["f", "i"]
    assert ((drawn >= -4) & (drawn <= [12, 13])).all(axis=None)
    np.testing.assert_allclose(drawn.mean(), [4, 4], atol=1)


def test_a_resumed_run_spends_nothing_twice(tmp_path, table, monkeypatch):
    run_train(table, tmp_path / "run", *PRIVATE)
    target = (tmp_path / "run/target.safetensors").read_bytes()
    (tmp_path / "run/decoys.safetensors").unlink()
    monkeypatch.delattr(private, "fit_private_mixture")
    assert "no more ε is spent" in run_train(table, tmp_path / "run", *PRIVATE).stderr
    assert (tmp_path / "run/target.safetensors").read_bytes() == target
    for other in ((), (*PRIVATE, "--epsilon", 9)):
        with pytest.raises(ValueError, match=r"holds a run with other .*epsilon \(8"):
            run_train(table, tmp_path / "run", *other)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((*PRIVATE, "--components", "auto"), "--components auto reads the rows"),
        ((*PRIVATE, "--report"), "--report reads the rows"),
        ((*PRIVATE, "--plot", "plot.png"), "--plot reads the rows"),
        ((*PRIVATE, "--norm", 1), "either --bounds"),
        (("--epsilon", 1), "either --bounds"),
        (("--norm", 1), "Give --epsilon"),
        (("--epsilon", 1, "--bounds", 0, "1,2,3"), "one number or 2"),
        (("--epsilon", 1, "--bounds", 0, "inf"), "takes numbers"),
        (("--epsilon", 0, "--norm", 1), "epsilon"),
    ],
)
def test_options_that_would_escape_the_guarantee_are_refused(tmp_path, table, options, message):
    with pytest.raises(ValueError, match=message):
        run_train(table, tmp_path / "run", *options)
    assert not (tmp_path / "run/run.json").exists()


@pytest.mark.parametrize("options", [PRIVATE, ()], ids=["private", "plain"])
def test_listed_classes_label_the_draws_and_no_other_label_is_stored(tmp_path, options):
    frame = pd.DataFrame(two_clusters(), columns=["a", "b"]).assign(kind=["low", "=HIGH"] * 300)
    frame.loc[:29, "kind"] = "secret"
    frame.to_csv(tmp_path / "table.csv", index=False)
    (tmp_path / "classes.txt").write_text("Low\n=high\n")
    labelled = "--label", "kind", "--classes", tmp_path / "classes.txt", "--components", 1
    assert run_train(tmp_path / "table.csv", tmp_path / "run", *labelled, *options).exit_code == 0
    manifest = (tmp_path / "run/run.json").read_text()
    assert ("secret" in manifest, json.loads(manifest)["schema"]["label"]) == (False, "kind")
    command("sample", tmp_path / "run", "-n", 5000, "-o", tmp_path / "rows.csv")
    groups = pd.read_csv(tmp_path / "rows.csv").groupby("kind")
    np.testing.assert_allclose(groups.mean().loc[["Low", "'=high"]], [[0, 0], [8, 8]], atol=1)
    np.testing.assert_allclose(groups.size(), 2500, rtol=0.15)
