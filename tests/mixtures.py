"""Test mixtures that owe nothing to the library's own generator."""

import numpy as np

import splinterjax as sj


def moments(rng, components, dim, spread=1.0):
    roots = rng.standard_normal((components, dim, 2 * dim + 2))
    means = spread * rng.standard_normal((components, dim))
    return rng.dirichlet(np.full(components, 2)), means, roots @ roots.mT / (2 * dim + 2)


def mixture(rng, components, dim, spread=1.0):
    return sj.Mixture.from_moments(*moments(rng, components, dim, spread))
