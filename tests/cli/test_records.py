"""One table served whole beside a file of layers, and changed by its owner's commands."""

import json

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from typer.testing import CliRunner

import splinterjax as sj
from benchmarks.faults.serving import running
from splinterjax.cli.app import create_app
from splinterjax.service.server.state import State

BIG = str(2**60 + 1)
WEIGHTS = np.random.default_rng(1).normal(size=(4, 3)).astype(np.float32)


def run(line):
    command = line.split()
    result = CliRunner().invoke(create_app(command[0]), command, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))


def test_a_table_and_layers_are_served_changed_and_resumed(tmp_path, monkeypatch, key):
    table = {"id": ["007", BIG, "z", "w"], "text": ["east", "north", "up", "down"]}
    pd.DataFrame(table | {"v": [*np.eye(3), -np.ones(3)]}).to_parquet("table.parquet")
    layers = {"a.weight": WEIGHTS, "a.bias": np.arange(4.0), "b/kernel": WEIGHTS.T.copy()}
    safetensors.numpy.save_file(layers, "layers.safetensors")
    np.save("query.npy", [3, 2, 1])
    (tmp_path / "new.csv").write_text("text,V[2],V[1],V[0],id\nfar east,0,0,5,007\n")
    monkeypatch.setenv("SPLINTERJAX_TOKEN", token := State("state").create_token("ada"))

    def search(url):
        found = json.loads(run(f"query nearest {url} query.npy -k 2 --fetch --json --collection t"))
        return found["index"][0], found["id"][0], found["text"][0]

    files = "t=table.parquet", "layers.safetensors", "--id", "id", "--text", "text"
    with running(tmp_path, *files, "--budget", 20) as server:
        remote = sj.connect(server.url, token=token)
        assert sorted(remote) == ["a", "b", "t"]
        for name, bias in [("a", np.arange(4)), ("b", 0)]:
            scores = sj.inner_products(key, np.ones(3), remote[name])
            np.testing.assert_allclose(scores, WEIGHTS.sum(axis=1) + bias, atol=1e-3)
        with pytest.raises(ValueError, match=r"--collection.*'t'"):
            run(f"query scores {server.url} query.npy")
        assert search(server.url) == ([0, 1], ["007", BIG], ["east", "north"])

        run("records add new.csv --state state --collection t")
        with pytest.raises(ValueError, match="No record has the ID 'y', so nothing"):
            run("records remove z y --state state --collection t")
        run(f"records remove {BIG} --state state --collection t")
        changed = [4, 2], ["007", "z"], ["far east", "up"]
        assert search(server.url) == changed
        server.process.kill()

    (tmp_path / "table.parquet").unlink()
    with running(tmp_path, "--resume", "--budget", 20) as server:
        assert search(server.url) == changed
        assert "Wrote 3 records" in run("records export out.parquet --state state --collection t")
    rows = pd.read_parquet("out.parquet")
    assert rows["text"].tolist() == ["up", "down", "far east"]
    assert np.stack(rows["v"]).tolist() == [[0, 0, 1], [-1, -1, -1], [5, 0, 0]]


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        ("x\n1\n2\n3\n", "--items items.txt", "3 records and 4 items"),
        ("id,x\na,1\na,2\n", "--id id", "Several records have the ID 'a'"),
        ("id,x\na,1\n,2\n", "--id id", "Record 1 has no ID"),
        ("x\n1\n", "table.csv", "needs a name"),
    ],
)
def test_a_table_whose_records_would_be_confused_is_not_served(tmp_path, content, options, cause):
    (tmp_path / "table.csv").write_text(content)
    (tmp_path / "items.txt").write_text("a\nb\nc\nd\n")
    with pytest.raises(ValueError, match=cause):
        run(f"serve table.csv {options} --state state --port 0 --budget 1")
