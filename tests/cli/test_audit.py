import json

import numpy as np
import pytest
import typer
from sklearn.datasets import load_wine
from typer.testing import CliRunner

from splinterjax.audit.leaks import Leak, LeakReport
from splinterjax.cli.audit import budget, leaks


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("audit")


@pytest.fixture(scope="module")
def report(folder):
    table, app = folder / "wine.csv", typer.Typer()
    np.savetxt(table, np.column_stack(load_wine(return_X_y=True)), delimiter=",")
    app.command()(leaks)
    options = [table, "--label", -1, "--json", "--plot", folder / "plots"]
    result = CliRunner().invoke(app, list(map(str, options)), catch_exceptions=False)
    return json.loads(result.stdout)


def test_every_scheme_gets_its_verdict(report, folder):
    def broken(scheme, party="server"):
        rows = [x for x in report["leaks"] if scheme in x["scheme"] and x["party"] == party]
        assert rows
        return {x["recovers"]: x for x in rows if x["verdict"] == "broken"}

    for section in ("§3", "§4", "§5"):
        assert broken(section)["query, among known rows"]["score"] == 1
        assert broken(section)["query, by least singular vector"]["score"] > 0.7
        assert "query's label" in broken(section)
        assert not broken(section, "client")["records, from one reply"]["by_design"]
    assert broken("§2.8, inverse")["matrix, by reading Z₁"]["score"] > 0.99
    assert "matrix, by dropping the top" in broken("§2.8, dense")
    assert broken("Untrained")["which draws are decoys"]["score"] > 0.55

    assert not any(map(broken, ["Lattice", "Statistical", "fit_decoy", "modified EM"]))
    assert any(x["recovers"] == "whether it is diagonal" for x in report["leaks"])
    assert list(broken("Matrix")) == ["ratios of singular values"]
    assert broken("Statistical", "client")["records, from one reply"]["score"] > 0.999
    assert not broken("Items (default)", "client")
    assert broken("Items, public", "client")["items, for one slot"]["score"] == 1
    given_away = broken("Lattice", "client")
    assert list(given_away) == ["records, from 13 replies", "records' norms, from info"]
    assert all(x["by_design"] for x in given_away.values())

    rows = [Leak(*(x[field] for field in Leak._fields)) for x in report["leaks"]]
    text = str(LeakReport(178, 13, rows, report["notes"], {}, None))
    assert text.count("not broken by these tests") > 10
    assert "broken (by design)" in text
    assert "secure" not in text.lower()

    pictures = sorted((folder / "plots").iterdir())
    assert [p.stem for p in pictures] == ["leaks-labels", "leaks-query", "leaks-scores"]
    assert all(p.read_bytes().startswith(b"\x89PNG") for p in pictures)


@pytest.fixture
def run(tmp_path, rng):
    table, app = tmp_path / "table.csv", typer.Typer()
    np.savetxt(table, rng.integers(2, size=(50, 41)), fmt="%d", delimiter=",")
    app.command()(budget)
    return lambda *options: CliRunner().invoke(app, [str(table), *map(str, options)])


def test_it_prints_unsafe_budgets_and_plots(run, tmp_path):
    result = run("--label", -1, "--plot", tmp_path / "errors.png")
    assert result.exit_code == 0
    assert "Records: 50 × 40" in result.stdout
    assert "UNSAFE: a budget of 1 query or more (packing)" in result.stdout
    assert (tmp_path / "errors.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", ["table.csv", "missing/errors.png"])
def test_a_bad_plot_path_is_refused_before_the_audit(run, tmp_path, name):
    result = run("--plot", tmp_path / name)
    assert "--plot must name" in str(result.exception)
    assert not result.stdout
