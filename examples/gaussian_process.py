"""Gaussian-process regression on patients' records, with the cubic step done by a server.

The data are the 442 diabetes patients of Efron, Hastie, Johnstone and Tibshirani (2004), as
bundled with scikit-learn. The server sees a rotated kernel matrix, which shows the number of
patients and the ratios of the kernel's eigenvalues. Outcomes and test patients stay here.
"""

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_diabetes
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF
from sklearn.metrics import r2_score
from sklearn.preprocessing import scale

import splinterjax as sj

LENGTH_SCALE, NOISE, TRAINING_ROWS = 6.0, 0.5, 353


def kernel(a, b):
    return jnp.exp(-0.5 * jnp.sum((a[:, None] - b[None]) ** 2, axis=-1) / LENGTH_SCALE**2)


@jax.jit
def predict(key, server, x, y, x_new):
    """The posterior mean and deviation, both from one request to the server."""
    gram, cross = kernel(x, x) + NOISE * jnp.eye(len(x)), kernel(x, x_new)
    weights = sj.solve(key, gram, cross, server)
    return y @ weights, jnp.sqrt(1 - jnp.sum(cross * weights, axis=0))


features, outcomes = map(scale, load_diabetes(return_X_y=True))
x, x_new = np.split(features, [TRAINING_ROWS])
y, y_new = np.split(outcomes, [TRAINING_ROWS])
mean, deviation = predict(sj.secret_key(), sj.Inverter(), x, y, x_new)

local = GaussianProcessRegressor(RBF(LENGTH_SCALE), alpha=NOISE, optimizer=None).fit(x, y)
local_mean, local_deviation = local.predict(x_new, return_std=True)
gap = max(np.abs(mean - local_mean).max(), np.abs(deviation - local_deviation).max())
score = r2_score(y_new, mean)
print(f"R² on {len(y_new)} held-out patients: {score:.3f}")
print(f"Largest difference from scikit-learn's local fit: {gap:.1e}")
assert score > 0.4
assert gap < 1e-3
