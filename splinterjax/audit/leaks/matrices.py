"""What the server of an inverse learns of a matrix: its entries, its spectrum and its form."""

import contextlib
import math
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from jax import Array

from splinterjax import published
from splinterjax.audit.leaks import reconstruction
from splinterjax.audit.leaks.chance import PermutationTest, cosine_test, pairing_test
from splinterjax.audit.leaks.report import Leak
from splinterjax.schemes.matrix import MatrixReply, MatrixSplinters, splint_matrix
from splinterjax.servers.inverter import Inverter
from splinterjax.tasks.inverse import inverse

_GRAM_MATRICES, _GRAM_SIZE = 16, 96
_DIAGONAL_MATRICES, _DIAGONAL_SIZE = 64, 256
_RANK = 2


class _SeenEnough(Exception):
    """Ends a task, since the reply to its last request would show the server nothing more."""


class _Listener:
    """An inverter that keeps each Z₁ that it is sent."""

    def __init__(self) -> None:
        self.info = Inverter().info
        self.seen: list[np.ndarray] = []

    def respond(self, key: Array, splinters: MatrixSplinters) -> MatrixReply:
        self.seen.extend(np.asarray(splinters.large))
        if len(self.seen) >= _DIAGONAL_MATRICES:
            raise _SeenEnough
        return Inverter().respond(key, splinters)


def rotation_test(
    key: Array, task: Callable[[Array, np.ndarray, Any], Any] = inverse
) -> PermutationTest:
    """Send diagonal matrices through `task`, and study the singular vectors that the server gets.

    They are the secret rotations themselves. A dense matrix's would be uniformly random, with a
    known sum of fourth powers. The score is how often one call's sum exceeds a dense matrix's.
    """
    n, server = _DIAGONAL_SIZE, _Listener()
    # Entries this close in size are sent unscaled, so only the rotations hide them.
    diagonal = np.diag(np.linspace(1, 2, n, dtype=np.float32))
    with contextlib.suppress(_SeenEnough):
        task(key, np.tile(diagonal, (_DIAGONAL_MATRICES, 1, 1)), server)
    left, _, right = np.linalg.svd(server.seen)
    sums = np.square(np.square([left, right])).sum(axis=(2, 3), dtype=np.float64)
    harmonics = math.comb(n + 3, 4) - math.comb(n + 1, 2)
    mean, deviation = 3 * n / (n + 2), n * (n - 1) / (n + 2) / math.sqrt(harmonics)
    excess = float(np.mean(sums - mean)) / deviation
    cdf = statistics.NormalDist().cdf
    return PermutationTest(cdf(excess), 0.5, cdf(-excess * math.sqrt(sums.size)))


def gram_matrices(rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The cosines within random subsets of the rows, plus I, as in kernel ridge regression."""
    size = min(len(rows) // 2, _GRAM_SIZE)
    subsets = [rng.choice(rows, size, replace=False) for _ in range(_GRAM_MATRICES)]
    units = reconstruction.unit_rows(subsets)
    return units @ units.mT + np.eye(size)


def matrix_leaks(key: Array, matrices: np.ndarray) -> Iterator[Leak]:
    """What each scheme's Z₁ shows of the matrices. The server holds nothing for a client to see."""
    schemes: dict[str, Callable] = {
        "Matrix (default)": splint_matrix,
        "Paper §2.8, inverse": partial(published.splint_matrix, rank=_RANK),
        "Paper §2.8, dense U, V": partial(published.splint_matrix, rank=_RANK, dense=True),
    }
    methods = {
        "matrix, by reading Z₁": reconstruction.read_entries,
        "matrix, by dropping the top": reconstruction.drop_top_singular_values,
    }
    spectra = np.stack([reconstruction.spectrum(matrix) for matrix in matrices])
    for name, split in schemes.items():
        splinters, _ = split(key, matrices)
        seen, rank = np.asarray(splinters.large), splinters.small.shape[-1]
        for recovers, method in methods.items():
            test = cosine_test([method(large, rank) for large in seen], matrices)
            yield Leak.of(name, recovers, "cosine", test)
        estimates = np.stack([reconstruction.spectrum(large) for large in seen])
        test = pairing_test(1 - np.linalg.norm(estimates[:, None] - spectra[None], axis=2))
        leak = Leak.of(name, "ratios of singular values", "1 − error", test)
        yield leak._replace(by_design=split is splint_matrix)
        if split is splint_matrix:
            yield Leak.of(name, "whether it is diagonal", "AUC", rotation_test(key))
