"""Why the paper's splinters are no default: a server picks out the query without any secret."""

import jax
import numpy as np
from sklearn.datasets import load_digits

import splinterjax as sj
from splinterjax import published
from splinterjax.audit.leaks import record_in_span, seen_vectors

images = load_digits().data
database = sj.Database.from_records(images[:100], public=True)
keys = jax.random.split(sj.secret_key(), 50)


def share_identified(scheme):
    """How often a server that knows all 1,797 images can tell which one was the query."""
    hits = []
    for index, key in enumerate(keys):
        splinters, _ = sj.splint(key, images[index], database.info, scheme)
        hits.append(record_in_span(seen_vectors(splinters), images) == index)
    return np.mean(hits)


paper = published.GaussianSplinters(splinters=8, deviation=100.0, decoys=40)
scores = sj.inner_products(keys[0], images[0], database, paper)
np.testing.assert_allclose(scores, images[:100] @ images[0], rtol=1e-3)

odds = published.log2_guessing_odds(paper.splinters, paper.decoys, paper.bits)
as_published, by_default = share_identified(paper), share_identified(sj.Lattice())
print(f"The chance of guessing the coefficients is 2^{odds:.0f}.")
print(f"Queries identified all the same: {as_published:.0%}. With the default: {by_default:.0%}.")
assert as_published == 1
assert by_default < 0.1
