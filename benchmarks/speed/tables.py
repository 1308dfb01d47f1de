"""Reading a CSV file, at two lengths and two widths, beside pandas."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import race
from splinterjax.tables.files import read_numbers


def rows(options):
    shapes = [(50_000, 10), (200_000, 10), (200, 1600), (200, 6400)]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.csv")
        for shape in shapes[::2] if options.quick else shapes:
            np.savetxt(path, np.random.default_rng(0).normal(size=shape), "%.7g", ",")
            yield race(
                f"Reading a CSV file of {shape[0]:,} × {shape[1]:,}",
                lambda: read_numbers(path).values,
                {"pandas": lambda: pd.read_csv(path, header=None).to_numpy()},
                agree=np.testing.assert_allclose,
                seconds=0.5,
            )
