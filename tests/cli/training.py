"""Running `train` and `sample` in this process, on tables of one shape so that little compiles."""

from unittest import mock

import numpy as np
from typer.testing import CliRunner

from splinterjax.cli import train
from splinterjax.cli.app import create_app


def two_clusters(seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(600, 2)) + 8 * (np.arange(600) % 2)[:, None]


def write_table(path, rows, header="a,b"):
    np.savetxt(path, rows, "%.6g", ",", header=header, comments="", encoding="utf-8")
    return path


def command(name, *arguments):
    with mock.patch.object(train, "use_every_core"):
        words = [name, *map(str, arguments)]
        return CliRunner().invoke(create_app(name), words, catch_exceptions=False)


def run_train(table, folder, *extra, decoys=3):
    options = "--components", 2, "--decoys", decoys, "--no-report"
    return command("train", table, "-o", folder, *options, *extra)
