"""Whether the server of `inverse` can tell a diagonal matrix from a dense one."""

import math
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array

from splinterjax.audit.leaks.chance import PermutationTest
from splinterjax.audit.leaks.recording import Recording
from splinterjax.servers.inverter import Inverter
from splinterjax.tasks.inverse import inverse

_CALLS = 64
_SIZE = 256


def rotation_test(
    key: Array, task: Callable[[Array, np.ndarray, Any], Any] = inverse
) -> PermutationTest:
    """Send diagonal matrices through `task`, and study the singular vectors that the server gets.

    They are the secret rotations themselves. A dense matrix's would be uniformly random, with a
    known sum of fourth powers. The score is how often one call's sum exceeds a dense matrix's.
    """
    n, server = _SIZE, Recording(Inverter())
    # Entries this close in size are sent unscaled, so only the rotations hide them.
    diagonal = np.diag(np.linspace(1, 2, n, dtype=np.float32))
    task(key, np.tile(diagonal, (_CALLS, 1, 1)), server)
    left, _, right = np.linalg.svd(np.concatenate([seen.large for seen in server.requests]))
    sums = np.square(np.square([left, right])).sum(axis=(2, 3), dtype=np.float64)
    harmonics = math.comb(n + 3, 4) - math.comb(n + 1, 2)
    mean, deviation = 3 * n / (n + 2), n * (n - 1) / (n + 2) / math.sqrt(harmonics)
    excess = float(np.mean(sums - mean)) / deviation
    cdf = statistics.NormalDist().cdf
    return PermutationTest(cdf(excess), 0.5, cdf(-excess * math.sqrt(sums.size)))
