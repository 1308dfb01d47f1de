import hashlib
import json

import jax
import numpy as np
import pytest
from sklearn.datasets import load_iris
from typer.testing import CliRunner

from splinterjax.cli.app import create_app


def run(*options):
    arguments = ["compare", *map(str, options)]
    return CliRunner().invoke(create_app("compare"), arguments, catch_exceptions=False)


def test_every_method_is_timed_from_both_starts(tmp_path, monkeypatch):
    forgotten = []
    monkeypatch.setattr(jax, "clear_caches", lambda: forgotten.append(1))  # other tests need them
    table, report, picture = (tmp_path / name for name in ("iris.npy", "runs.json", "runs.png"))
    np.save(table, load_iris().data)
    options = "--dim", 2, "--components", 2, "--seeds", 2, "--batch", 1, "--objective", "coupled"
    result = run(table, *options, "--json", report, "--plot", picture)
    found = json.loads(report.read_text())
    assert found["data"]["file_sha256"] == hashlib.sha256(table.read_bytes()).hexdigest()
    assert found["data"]["sha256"] == hashlib.sha256(load_iris().data[:, :2].tobytes()).hexdigest()
    assert {"jax", "optax", "scipy"} <= set(found["environment"]["versions"])
    warm = [each for each in found["runs"] if each["problem"] == "Coupled bound, warm start"]
    methods = {"Powell", "L-BFGS", "Closed form", "Jittered copy", "fit_decoy"}
    assert ({each["method"] for each in warm}, len(found["runs"])) == (methods, 18)
    assert all(each["certified"] and each["method"] in result.stdout for each in warm)
    assert all(each["distance"] < 0.055 for each in found["runs"] if each["certified"])
    assert (len(forgotten), jax.config.values["jax_enable_compilation_cache"]) == (2, True)
    assert found["runs"][-2]["compilation"] > 0 == found["runs"][-1]["compilation"]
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
