import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import splinterjax as sj
from splinterjax.cli import train
from splinterjax.decoys import targets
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
    monkeypatch.delattr(targets, "fit_private_classes")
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


def what_is_fitted(monkeypatch, path, content, *options):
    """The rows that reach the mechanism with a class, and all that is stored beside its result."""
    seen = []

    def record(key, rows, labels, *_, **__):
        seen.append(rows[labels >= 0].tolist() + labels[labels >= 0].tolist())
        one = sj.Mixture(np.ones(1, "f"), np.zeros((1, 2), "f"), np.eye(2, dtype="f")[None])
        return SimpleNamespace(mixtures=[one], joint=one)

    monkeypatch.setattr(targets, "fit_private_classes", record)
    monkeypatch.setattr(train, "fill_folder", lambda *_: 1 / 0)
    path.write_bytes(content)
    with pytest.raises(ZeroDivisionError):
        run_train(path, path.with_suffix(""), *PRIVATE, "--components", 1, *options)
    return seen, (path.with_suffix("") / "run.json").read_text()


ROWS = "".join(f"1.{700 + n},{n},Zürich\n" for n in range(40)).encode()
HEADER = "Größe,age,town\n".encode()


@pytest.mark.parametrize(
    ("header", "planted", "options"),
    [
        (HEADER, b"1.7,3,Z\xfcrich\n", ()),
        (HEADER, b"1.7\xfc,3,Z\xc3\xbcrich\n", ()),
        (HEADER, '"1,75",3,Zürich\n'.encode(), ()),
        (HEADER, "inf,,Zürich\n".encode(), ()),
        (HEADER, b"1.7;3\n", ()),
        (b"", b"Ada,Lovelace,London\n", ("--no-header",)),
    ],
)
def test_one_bad_row_changes_nothing_else(tmp_path, monkeypatch, header, planted, options):
    (tmp_path / "classes.txt").write_text("zürich\n", "utf-8")
    options = *options, "--label", -1, "--classes", tmp_path / "classes.txt"
    clean = what_is_fitted(monkeypatch, tmp_path / "a.csv", header + ROWS, *options)
    assert clean[0] == [[[float(f"1.{700 + n}"), n] for n in range(40)] + [0] * 40]
    assert clean == what_is_fitted(
        monkeypatch, tmp_path / "b.csv", header + planted + ROWS, *options
    )


def test_a_first_row_is_never_taken_for_the_public_names(tmp_path):
    (tmp_path / "table.csv").write_bytes(b"Ada,36\n" + b"1.7,40\n" * 30)
    with pytest.raises(ValueError, match=r"may be a row.*--no-header"):
        run_train(tmp_path / "table.csv", tmp_path / "run", *PRIVATE)


def test_only_the_owner_hears_of_dropped_rows(tmp_path, table):
    table.write_text(table.read_text() + "1,?\n")
    result = run_train(table, tmp_path / "run", *PRIVATE)
    assert (result.exit_code, "Dropped" in result.stdout) == (0, False)
    assert "Dropped 1 of 601 rows for cells that are not numbers, in b." in result.stderr
