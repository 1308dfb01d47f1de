"""EM on wide covariance matrices, in a process of its own with the threads that gmmx needs."""

from benchmarks.speed.divergences import allow_batched_lapack
from benchmarks.speed.em import compare


def rows(options):
    if not options.quick:
        allow_batched_lapack()
        yield compare(384, 10_000, 8, "full")
