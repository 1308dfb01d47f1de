"""Runnalls' greedy merging in NumPy float64: the peer and reference for smaller decoys."""

import itertools

import numpy as np

from tests.references.gaussians import Mixture64


def _merged(first, second):
    (u, m, a), (v, n, b) = first, second
    spread = (u * a + v * b) / (u + v) + u * v / (u + v) ** 2 * np.outer(m - n, m - n)
    return u + v, (u * m + v * n) / (u + v), spread


def _cost(first, second):
    both, *apart = (
        w * np.linalg.slogdet(c)[1] for w, _, c in (_merged(first, second), first, second)
    )
    return both - sum(apart)


def merge_down(mixture, components):
    parts = dict(enumerate(zip(*mixture, strict=True)))
    costs = {(i, j): _cost(parts[i], parts[j]) for i, j in itertools.combinations(parts, 2)}
    while len(parts) > components:
        i, j = min(costs, key=costs.get)
        parts[i] = _merged(parts[i], parts.pop(j))
        costs = {
            pair: _cost(*map(parts.get, pair)) if i in pair else cost
            for pair, cost in costs.items()
            if j not in pair
        }
    return Mixture64(*map(np.array, zip(*parts.values(), strict=True)))
