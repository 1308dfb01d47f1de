"""Running the matrix schemes on Gram matrices of a table's rows."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from jax import Array

from splinterjax import published
from splinterjax.audit.leaks import reconstruction
from splinterjax.audit.leaks.chance import cosine_test, pairing_test
from splinterjax.audit.leaks.leak import Leak
from splinterjax.audit.leaks.reconstruction import unit_rows
from splinterjax.audit.leaks.rotations import rotation_test
from splinterjax.schemes.matrix import splint_matrix

_MATRICES = 16
_SIZE = 96
_RANK = 2


def gram_matrices(rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The cosines within random subsets of the rows, plus I, as in kernel ridge regression."""
    size = min(len(rows) // 2, _SIZE)
    subsets = np.stack([unit_rows(rng.choice(rows, size, replace=False)) for _ in range(_MATRICES)])
    return subsets @ subsets.mT + np.eye(size)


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
