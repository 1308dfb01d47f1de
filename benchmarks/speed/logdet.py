"""Log-determinants against textbook JAX, which for one batch needs no extra threads."""

from functools import partial

import jax
import jax.numpy as jnp

import splinterjax as sj
from benchmarks.harness import race
from benchmarks.speed.divergences import SIZES, agree, half_logdet, limit_blas, pairs


def rows(options):
    limit_blas()
    forms = sj.logdet, lambda matrices: 2 * half_logdet(jnp.linalg.cholesky(matrices))
    for dim in (14, 64):
        few = sj.random_mixture(jax.random.key(0), dim, 4).covariances
        ours, peer = (partial(jax.jit(form), few) for form in forms)
        work = f"logdet, {len(few)} matrices, p = {dim}"
        yield race(work, ours, {"textbook JAX": peer}, agree=agree, seconds=0.3)
    for dim, count in SIZES[:2] if options.quick else SIZES:
        f, g = pairs(dim, count)
        sums = (f.covariances[:, None] + g.covariances[:, :, None]).reshape(-1, dim, dim)
        for name, transform in [
            ("logdet", lambda form: form),
            ("logdet and gradient", lambda form: jax.value_and_grad(lambda m: form(m).sum())),
        ]:
            ours, peer = (partial(jax.jit(transform(form)), sums) for form in forms)
            work = f"{name}, {len(sums):,} matrices, p = {dim}"
            yield race(work, ours, {"textbook JAX": peer}, agree=agree, seconds=1)
