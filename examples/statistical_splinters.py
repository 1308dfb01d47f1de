"""From a real table to a certified decoy, and on to private inner products in three steps."""

import jax
import numpy as np
from sklearn.datasets import load_wine

import splinterjax as sj

rows = load_wine().data
fit_key, decoy_key = jax.random.split(jax.random.key(0))

# The splinters will reveal this target, so it is fitted only to data that may be known.
target = sj.fit_mixture(fit_key, rows[::2], components=3).mixture
run = sj.fit_decoy(decoy_key, target, tau=0.05)
print(f"Certified total variation at most {run.tv_bound:.3f} after {run.steps} steps")
assert run.converged

database = sj.Database.from_records(rows[::2], public=True)
queries, scheme = rows[1::2], sj.Statistical(target, run.mixture)
splinters, secret = sj.splint(sj.secret_key(), queries, database.info, scheme=scheme)
reply = sj.respond(sj.secret_key(), database, splinters)
scores = sj.unsplint(secret, reply)

print(f"{len(splinters.vectors)} splinters answered {len(queries)} queries")
np.testing.assert_allclose(scores, queries @ rows[::2].T, rtol=1e-4)
