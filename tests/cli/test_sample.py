import json
import shutil

import numpy as np
import pandas as pd
import pytest

import splinterjax as sj
from splinterjax.cli.tables import read_table
from splinterjax.decoys.runs import trained
from splinterjax.published import DecoySplinters
from splinterjax.tables import stages
from tests.cli.training import command, run_train, two_clusters, write_table


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("sample"), two_clusters()
    rows[:, 1] = np.rint(rows[:, 1]).clip(0)
    run_train(write_table(folder / "table.csv", rows, "=Größe(),count"), folder / "run")
    return folder


def sample(folder, name, *extra):
    command("sample", folder / "run", "-n", 5000, "-o", folder / name, *extra)
    return folder / name


def test_rows_look_like_the_tables(folder):
    real, drawn = pd.read_csv(folder / "table.csv"), pd.read_parquet(sample(folder, "a.parquet"))
    assert (list(drawn), len(drawn)) == (list(real), 5000)
    assert [dtype.kind for dtype in drawn.dtypes] == ["f", "i"]
    assert drawn["count"].min() == 0
    np.testing.assert_allclose(drawn.mean(), real.mean(), atol=0.5)
    np.testing.assert_allclose(drawn.cov(), real.cov(), rtol=0.1)


def test_every_format_holds_the_same_rows_in_blocks(folder, monkeypatch):
    monkeypatch.setattr(trained, "_BLOCK_CELLS", 2**15)
    names = "b.npy", "b.csv", "b.TSV", "b.parquet"
    first, *others = (read_table(sample(folder, name, "--seed", 1)).values for name in names)
    assert len(np.unique(first, axis=0)) > 4990
    for other in others:
        np.testing.assert_array_equal(other.astype(np.float32), first)


def test_text_stays_text_in_a_spreadsheet(folder):
    text = sample(folder, "c.csv", "--whole", "all").read_text("utf-8")
    assert text.removeprefix("\ufeff").startswith("'=Größe(),count\n")
    assert "." not in text


def test_a_plain_fit_is_not_offered_for_publishing(folder):
    result = command("sample", folder / "run", "-n", 1, "-o", folder / "e.csv")
    assert "Do not publish" in result.stderr


def test_an_unfinished_folder_is_refused(folder):
    with pytest.raises(ValueError, match="holds no finished run"):
        command("sample", folder, "-n", 1, "-o", folder / "d.csv")


@pytest.mark.parametrize("kind", [sj.Statistical, DecoySplinters])
def test_one_call_makes_a_scheme_of_the_certified_decoys(folder, tmp_path, key, kind):
    run = shutil.copytree(folder / "run", tmp_path / "run")
    report = json.loads((run / "certificates.json").read_text())
    (run / "certificates.json").write_text(json.dumps(report | {"converged": [True, False, True]}))
    scheme, records = kind.from_run(run), two_clusters()[:4]
    decoys = scheme.decoy if kind is sj.Statistical else scheme.decoys
    np.testing.assert_array_equal(decoys.means, sj.load(run / "decoys.safetensors").means[::2])
    scores = sj.inner_products(key, records, sj.Database.from_records(records, public=True), scheme)
    np.testing.assert_allclose(scores, records @ records.T, atol=0.02)


def test_a_saved_table_decoy_gives_its_rows(tmp_path, rng, monkeypatch):
    for steps in ("_EARLY_STEPS", "_FINAL_STEPS"):
        monkeypatch.setattr(stages, steps, 2)
    table = {"kind": rng.choice(["cat", "dog"], 2000), "sex": rng.choice(["f", "m"], 2000)}
    sj.save(tmp_path / "decoy", decoy := sj.fit_table(sj.secret_key(bytes(32)), table))
    for count, option in ((decoy.rows, ()), (50, ("-n", 50))):
        result = command("sample", tmp_path / "decoy", "-o", tmp_path / "rows.csv", *option)
        drawn = pd.read_csv(tmp_path / "rows.csv")
        assert (drawn.shape, result.stderr) == ((count, 2), "")
        assert {"cat", "dog"} <= set(drawn["kind"])


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("run", (), "how many rows"),
        ("run", ("-n", 1, "--whole", "typo"), "no column 'typo'"),
        ("run/decoys.safetensors", (), "holds a Mixture"),
        ("run/decoys.safetensors", ("--whole", "a"), "for a folder"),
    ],
)
def test_bad_options_write_nothing(folder, source, options, message):
    with pytest.raises(ValueError, match=message):
        command("sample", folder / source, "-o", folder / "f.csv", *options)
    assert not (folder / "f.csv").exists()
