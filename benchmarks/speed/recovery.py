"""Basis pursuit beside SciPy's HiGHS, and a whole query-budget audit."""

import numpy as np
from scipy.optimize import linprog

from benchmarks.harness import race
from benchmarks.recovery import sparse_records
from splinterjax.audit import audit_budget
from splinterjax.audit.recovery import basis_pursuit


def highs(matrix, target, method, presolve):
    both, options = np.hstack([matrix, -matrix]), {"presolve": presolve}
    return linprog(
        np.ones(both.shape[1]), A_eq=both, b_eq=target, method=method, options=options
    ).fun


def pursuit_row(height, width, sparsity, target=None):
    rng = np.random.default_rng(0)
    matrix = rng.choice([-1.0, 1.0], (height, width))
    values = matrix @ sparse_records(rng, 4, width, sparsity).T
    peers = {
        f"SciPy {method}{'' if presolve else ', no presolve'}": (
            lambda m=method, p=presolve: [highs(matrix, column, m, p) for column in values.T]
        )
        for method, presolve in (("highs", True), ("highs-ds", False), ("highs-ipm", False))
    }
    return race(
        f"Basis pursuit, {height} × {width:,}, 4 records",
        lambda: np.abs(basis_pursuit(matrix, values)).sum(axis=1),
        peers,
        agree=lambda ours, theirs: np.testing.assert_allclose(ours, theirs, rtol=1e-6),
        target=target,
    )


def rows(options):
    yield pursuit_row(40, 100, 5)
    yield pursuit_row(63, 1000, 5, target=3)
    if options.quick:
        return
    yield pursuit_row(200, 3000, 20)
    if options.data:
        records = np.load(options.data / "banking77_corpus.npy")
        yield race("Query-budget audit, Banking77, 9,000 × 384", lambda: audit_budget(records))
