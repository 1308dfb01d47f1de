"""A Gaussian-process model of a costly simulator, with the cubic step done by a server.

An engineer has run a confidential simulator at random settings, and wants to predict its output at
others. Friedman's first test function stands in for it. The outputs and the new settings never
leave this machine. The server sees a rotated kernel matrix, which shows the number of runs and the
ratios of the kernel's eigenvalues. Those may be known here, since the settings were random draws.

Do not do this with a kernel of people's records: its eigenvalues let a server that knows most of
the records pick the others from a list of candidates.
"""

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import make_friedman1
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF
from sklearn.metrics import r2_score
from sklearn.preprocessing import scale

import splinterjax as sj

LENGTH_SCALE, NOISE, TRAINING_ROWS = 2.5, 0.02, 400


def kernel(a, b):
    return jnp.exp(-0.5 * jnp.sum((a[:, None] - b[None]) ** 2, axis=-1) / LENGTH_SCALE**2)


@jax.jit
def predict(key, server, x, y, x_new):
    """The posterior mean and deviation, both from one request to the server."""
    gram, cross = kernel(x, x) + NOISE * jnp.eye(len(x)), kernel(x, x_new)
    weights = sj.solve(key, gram, cross, server)
    return y @ weights, jnp.sqrt(1 - jnp.sum(cross * weights, axis=0))


settings, outputs = map(scale, make_friedman1(500, n_features=5, noise=0.5, random_state=0))
x, x_new = np.split(settings, [TRAINING_ROWS])
y, y_new = np.split(outputs, [TRAINING_ROWS])
mean, deviation = predict(sj.secret_key(), sj.Inverter(), x, y, x_new)

local = GaussianProcessRegressor(RBF(LENGTH_SCALE), alpha=NOISE, optimizer=None).fit(x, y)
local_mean, local_deviation = local.predict(x_new, return_std=True)
gap = max(np.abs(mean - local_mean).max(), np.abs(deviation - local_deviation).max())
score = r2_score(y_new, mean)
print(f"R² on {len(y_new)} held-out runs: {score:.3f}")
print(f"Largest difference from scikit-learn's local fit: {gap:.1e}")
assert score > 0.95
assert gap < 1e-3
