import hashlib
import json

import numpy as np
import pytest
from sklearn.datasets import load_iris
from typer.testing import CliRunner

from splinterjax.cli.app import create_app


def run(*options):
    arguments = ["compare", *map(str, options)]
    return CliRunner().invoke(create_app("compare"), arguments, catch_exceptions=False)


def test_every_method_reaches_tau_from_one_start(tmp_path):
    table, report, picture = (tmp_path / name for name in ("iris.npy", "runs.json", "runs.png"))
    np.save(table, load_iris().data)
    options = "--dim", 2, "--components", 2, "--seeds", 2, "--batch", 1
    result = run(table, *options, "--json", report, "--plot", picture)
    found = json.loads(report.read_text())
    assert found["data"]["file_sha256"] == hashlib.sha256(table.read_bytes()).hexdigest()
    assert found["data"]["sha256"] == hashlib.sha256(load_iris().data[:, :2].tobytes()).hexdigest()
    assert {"jax", "optax", "scipy"} <= set(found["environment"]["versions"])
    assert len(found["runs"]) == 6
    for each in found["runs"]:
        assert each["distance"] <= 0.05 < each["curve"][0][1]
        assert each["method"] in result.stdout
        assert not each["hit_limit"]
    numpy, compiled, one = found["runs"][:3]
    assert [compiled["curve"][0][1], one["curve"][0][1]] == pytest.approx(
        [numpy["curve"][0][1]] * 2, abs=1e-4
    )
    assert one["evaluations"] < numpy["evaluations"]
    assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--dim", 33], "At most 32 columns"),
        (["--seeds", 0], "`seeds`"),
        (["--seconds", 0], "`seconds`"),
        (["--tau", 2], "`tau`"),
        (["--json", "no/such/folder.json"], "existing folder"),
        (["--plot", "picture.txt"], "--plot"),
    ],
)
def test_bad_options_are_refused_before_any_run(options, message):
    with pytest.raises(ValueError, match=message):
        run(*options)
