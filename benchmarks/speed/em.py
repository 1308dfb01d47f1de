"""EM against gmmx and scikit-learn, from one start and for a fixed number of steps."""

import warnings

import gmmx
import jax
import numpy as np
import threadpoolctl
from sklearn.mixture import GaussianMixture

import splinterjax as sj
from benchmarks.harness import race

# Dimension, rows, components, and covariance type.
SIZES = [
    (4, 200_000, 8, "full"),
    (14, 100_000, 8, "full"),
    (64, 20_000, 8, "full"),
    (384, 20_000, 64, "diag"),
]
STEPS = 10
THREADS = threadpoolctl.ThreadpoolController()


def compare(dim, count, components, covariance):
    key = jax.random.key(0)
    data = sj.random_mixture(key, dim, components).sample(key, count)
    start = sj.fit_mixture(key, data, components, max_steps=1, covariance=covariance).mixture
    model = gmmx.GaussianMixtureModelJax.from_squeezed(
        means=start.means,
        covariances=start.covariances,
        weights=start.weights,
        covariance_type=covariance,
    )
    fitter = gmmx.EMFitter(max_iter=STEPS, tol=0)
    weights = np.asarray(start.weights, np.float64)
    scikit = GaussianMixture(
        components,
        covariance_type=covariance,
        max_iter=STEPS,
        tol=0,
        init_params="random_from_data",
        weights_init=weights / weights.sum(),
        means_init=np.asarray(start.means),
        precisions_init=start.to_sklearn().precisions_,
    )

    def ours():
        options = {"init": start, "max_steps": STEPS, "tol": 0, "covariance": covariance}
        # The peers shrink no covariance, however few rows it has.
        return sj.fit_mixture(key, data, components, shrinkage=0, **options)

    def agree(fit, fitted):
        # The peers report the score before their last step, so their fits are scored again.
        np.testing.assert_allclose(fit.log_likelihood, fitted.score(np.asarray(data)), atol=0.02)

    def by_gmmx():
        # Threads within each of its LAPACK calls would fight XLA's.
        with THREADS.limit(limits=1, user_api="blas"):
            return jax.block_until_ready(fitter.fit(data, model).gmm)

    peers = {"gmmx": by_gmmx, "scikit-learn": lambda: scikit.fit(np.asarray(data))}
    with warnings.catch_warnings(action="ignore"):
        return race(
            f"{STEPS} EM steps, {count:,} rows, {components} {covariance} components, p = {dim}",
            ours,
            peers,
            agree=agree,
        )


def rows(options):
    for size in SIZES[:1] if options.quick else SIZES:
        yield compare(*size)
