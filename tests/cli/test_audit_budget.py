import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from splinterjax.cli.audit_budget import budget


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
