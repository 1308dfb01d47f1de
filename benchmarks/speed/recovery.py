"""Basis pursuit beside SciPy's HiGHS, the other methods, and whole query-budget audits."""

import numpy as np
from scipy.optimize import linprog

from benchmarks.accuracy.recovery import sparse_records
from benchmarks.harness import race
from splinterjax.audit import audit_budget, recovery

# Each with or without presolve. The first is the fastest, and the others take long on large rows.
SOLVERS = (("highs-ds", False), ("highs", True), ("highs-ipm", False))


def highs(matrix, target, method, presolve):
    both, options = np.hstack([matrix, -matrix]), {"presolve": presolve}
    return linprog(
        np.ones(both.shape[1]), A_eq=both, b_eq=target, method=method, options=options
    ).fun


def pursuit_row(height, width, sparsity, solvers=SOLVERS):
    rng = np.random.default_rng(0)
    matrix = rng.choice([-1.0, 1.0], (height, width))
    values = matrix @ sparse_records(rng, 4, width, sparsity).T
    peers = {
        f"SciPy {method}{'' if presolve else ', no presolve'}": (
            lambda m=method, p=presolve: [highs(matrix, column, m, p) for column in values.T]
        )
        for method, presolve in solvers
    }
    return race(
        f"Basis pursuit, {height} × {width:,}, 4 records",
        lambda: np.abs(recovery.basis_pursuit(matrix, values)).sum(axis=1),
        peers,
        agree=lambda ours, theirs: np.testing.assert_allclose(ours, theirs, rtol=1e-6),
    )


def method_row(method, mode, noise, effort, count=3, dim=384):
    """One attempt, with its simulated server. Noisy ones run the denoiser or subspace pursuit."""
    records = sparse_records(np.random.default_rng(0), count, dim)

    def ours():
        oracle = recovery.Oracle(records, mode, noise=noise)
        assert recovery.attempt(oracle, getattr(recovery, method), effort).recovered

    work = f"`{method}`, {mode} replies, σ = {noise}, {count:,} × {dim}"
    return race(work, ours, seconds=0.5)


def rows(options):
    yield pursuit_row(40, 100, 5)
    yield pursuit_row(63, 1000, 5)
    if options.quick:
        return
    yield pursuit_row(200, 3000, 20, solvers=SOLVERS[:1])
    yield method_row("least_squares", "labelled", 1, 1024, count=1001)
    yield method_row("packing", "labelled", 1, 13, count=1001)
    yield method_row("sparse_recovery", "labelled", 1, 120, count=101)
    yield method_row("fourier", "mixture", 0, 11)
    yield method_row("vandermonde", "mixture", 0, 25)
    yield method_row("sum_and_difference", "mixture", 1, 256, count=2)
    yield method_row("triplets", "mixture", 1, 64)
    yield method_row("sum_alignment", "mixture", 1, 128)
    yield method_row("joint_fit", "mixture", 1, 1000)
    noisy = np.random.default_rng(0).standard_normal((1001, 100))
    yield race("Query-budget audit, 1,001 × 100, σ = 0.5", lambda: audit_budget(noisy, noise=0.5))
    if options.data:
        records = np.load(options.data / "banking77_corpus.npy")
        yield race("Query-budget audit, Banking77, 9,000 × 384", lambda: audit_budget(records))
