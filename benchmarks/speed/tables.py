"""Reading a CSV file, at two lengths and two widths, beside pandas."""

import contextlib
import io
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import race
from splinterjax.cli.tables import read_table


def read_quietly(path):
    with contextlib.redirect_stderr(io.StringIO()):
        return read_table(path).values


def rows(options):
    shapes = [(50_000, 10), (200_000, 10), (200, 1600), (200, 6400)]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.csv")
        for shape in shapes[::2] if options.quick else shapes:
            np.savetxt(path, np.random.default_rng(0).normal(size=shape), "%.7g", ",")
            yield race(
                f"Reading a CSV file of {shape[0]:,} × {shape[1]:,}",
                partial(read_quietly, path),
                {"pandas": lambda: pd.read_csv(path, header=None).to_numpy()},
                agree=np.testing.assert_allclose,
                seconds=0.5,
            )
