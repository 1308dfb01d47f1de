import hashlib
import json
import zipfile

import pytest

from splinterjax.published.experiments import data, decoys, leaks, reproduce
from splinterjax.published.experiments.data import DataSet, read_data_set
from tests.cli.training import command, two_clusters

CONTENT = b"1,2,A\r\n3,4,B\r\n"
DATA_SET = DataSet("a+set.zip", {"a_set.txt": hashlib.sha256(CONTENT).hexdigest()})


def mirror_of(folder, name, content):
    with zipfile.ZipFile(folder / DATA_SET.archive, "w") as archive:
        archive.writestr(name, content)
    return folder.as_uri()


def test_a_download_is_kept_and_checked_on_every_use(tmp_path):
    mirror, folder = mirror_of(tmp_path, "inner/a set.txt", CONTENT), tmp_path / "data"
    rows, labels = read_data_set(DATA_SET, folder, mirror)
    assert (rows.tolist(), labels.tolist()) == ([[1, 2], [3, 4]], ["a", "b"])
    (folder / "a_set.txt").write_bytes(CONTENT[:-1])
    with pytest.raises(ValueError, match="SHA-256"):
        read_data_set(DATA_SET, folder, mirror)


@pytest.mark.parametrize(("name", "message"), [("a_set.txt", "SHA-256"), ("other.txt", "lacks")])
def test_a_wrong_download_is_not_saved(tmp_path, name, message):
    with pytest.raises(ValueError, match=message):
        read_data_set(DATA_SET, tmp_path / "data", mirror_of(tmp_path, name, b"1,2,C"))
    assert not (tmp_path / "data").exists()


def test_a_failed_download_says_what_to_put_where(tmp_path):
    with pytest.raises(ValueError, match=r"Cannot download .* Put a_set\.txt in"):
        read_data_set(DATA_SET, tmp_path / "data", tmp_path.as_uri())


@pytest.mark.parametrize("options", [{"parts": ["figure"]}, {"sets": ["Iris"]}, {"sets": []}])
def test_an_unknown_experiment_or_data_set_is_refused(tmp_path, options):
    with pytest.raises(ValueError, match="must be one of"):
        next(reproduce(tmp_path, mirror=tmp_path.as_uri(), **options))


def test_the_command_prints_tables_and_saves_figures(tmp_path, monkeypatch):
    lines = (f"{x:.3f},{y:.3f},{'AB'[n % 2]}\n" for n, (x, y) in enumerate(two_clusters()))
    content = "".join(lines).encode()
    data_set = DataSet(DATA_SET.archive, {"a_set.txt": hashlib.sha256(content).hexdigest()})
    monkeypatch.setitem(data.DATA_SETS, "Skin", data_set)
    for name, value in {"COMPONENTS": 2, "REAL_DRAWS": 500, "DECOYS_PER_REAL": (1,)}.items():
        monkeypatch.setattr(decoys, name, value)
    parts = "accuracy", "divergence", "labels", "portrait"
    result = command(
        "reproduce",
        *("--data", tmp_path / "data", "-o", tmp_path / "figures", "--json", tmp_path / "found"),
        *("--dataset", "Skin", "--mirror", mirror_of(tmp_path, "a_set.txt", content)),
        *(word for part in parts for word in ("--part", part)),
    )
    found = json.loads((tmp_path / "found").read_text())
    for part in parts:
        assert f"## {part}" in result.stdout
        assert (tmp_path / f"figures/paper-{part}.png").read_bytes().startswith(b"\x89PNG")
    assert all(row["500 decoys"] < 0.6 for row in found["accuracy"][1:])
    assert all(row["TV at 40"] < 0.05 < row["TV at 0"] for row in found["divergence"])
    assert found["labels"][0]["With it"] < 0.1 < found["labels"][0]["Without the penalty"]
    assert found["portrait"][-1]["Cosine"] > 0.95


def test_the_default_inverse_hides_the_entries_but_not_the_singular_values(key, rng):
    *of_entries, (_, paper, default, chance) = leaks._matrix_rows(key, rng)
    assert all(paper > 0.95 and default < 0.02 for _, paper, default, _ in of_entries)
    assert max(paper, default) < chance / 10
