import json

import numpy as np
import pandas as pd
import pytest

from splinterjax.cli.publish import publish
from splinterjax.cli.sample import sample


@pytest.fixture
def file(tmp_path, rng):
    lines = [
        f"{age};=cmd|{age // 50};{age / 7:.1f}".replace(".", ",")
        for age in rng.integers(18, 90, 4000)
    ]
    path = tmp_path / "people.csv"
    path.write_text("\n".join(["Our people", "age;@group;score", *lines, "one;ragged"]))
    return path


def test_it_writes_rows_and_a_decoy_that_draws_more(file, tmp_path, capsys, key, monkeypatch):
    monkeypatch.setattr("splinterjax.cli.publish.secret_key", lambda: key)
    columns, rows, decoy = (tmp_path / name for name in ("columns.json", "rows.csv", "decoy"))
    columns.write_text(json.dumps({"age": {"bounds": [20, 80], "whole": True}}))
    publish(file, rows, columns=columns, rows=500, save=decoy, skip=1)
    printed = capsys.readouterr()
    assert "numbers with 1 decimal" in printed.out
    assert "Dropped 1 row" in printed.err
    assert "Dropped" not in printed.out

    found = pd.read_csv(rows)
    assert list(found) == ["age", "'@group", "score"]
    assert len(found) == 500
    assert found.age.between(20, 80).all()
    assert set(found["'@group"]) <= {"'=cmd|0", "'=cmd|1", "(other)"}
    assert np.corrcoef(found.age, found.score)[0, 1] > 0.8

    sample(decoy, rows=70, output=tmp_path / "more.parquet")
    assert pd.read_parquet(tmp_path / "more.parquet").shape == (70, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "looks like a title.*--skip"),
        ({"output": "people.csv"}, "would be overwritten"),
        ({"output": "rows.txt"}, "must end in .csv"),
        ({"save": "nowhere/decoy"}, "a folder that exists"),
        ({"columns": "people.csv.json"}, "is not JSON"),
    ],
)
def test_a_mistake_is_refused_before_any_privacy_is_spent(options, message, file, tmp_path):
    (tmp_path / "people.csv.json").write_text("age: 3")
    paths = {name: tmp_path / value for name, value in ({"output": "rows.csv"} | options).items()}
    with pytest.raises(ValueError, match=message):
        publish(file, **paths)
    assert not (tmp_path / "rows.csv").exists()


def test_a_title_of_one_word_is_named_as_a_likely_cause(file, tmp_path):
    file.write_text("People\nid,age\n" + "".join(f"p{n},{n % 70}\n" for n in range(500)))
    with pytest.raises(ValueError, match=r"came out empty.*title.*--skip"):
        publish(file, tmp_path / "rows.csv")
