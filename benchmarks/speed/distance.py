"""Distance correlation against the dcor package."""

from functools import partial

import dcor
import numpy as np

import splinterjax as sj
from benchmarks.harness import race


def rows(options):
    rng = np.random.default_rng(0)
    for dim in (14, 7):
        x = rng.standard_normal((4096, dim), np.float32)
        y = x**2 + rng.standard_normal(x.shape, np.float32)
        yield race(
            f"Distance correlation, 4,096 rows of {dim}",
            partial(sj.distance_correlation, x, y),
            {"dcor": partial(dcor.distance_correlation, x, y)},
            agree=partial(np.testing.assert_allclose, rtol=1e-2),  # dcor sums in float32
        )
