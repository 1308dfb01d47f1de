"""Unlabelled replies without noise: queries under which sorting the scores aligns them."""

import math

import numpy as np

from splinterjax.audit.recovery.denoise import denoise
from splinterjax.audit.recovery.oracle import Client, Failure

_PRIME = 2**255 - 19
_UNSEEN = "some record never answered"


def vandermonde(client: Client, batch: int) -> np.ndarray:
    """Algorithm 1: evaluate each record, as a polynomial, at 2k points in exact arithmetic.

    The points are powers of two, as Prony's decoder needs a geometric sequence. They are so
    large that no two polynomials cross among them.
    """
    prior = client.prior
    first = int(prior.high - prior.low + 1).bit_length()
    powers = range(first, first + 2 * prior.sparsity)
    rows = np.array([[1 << (i * power) for i in range(prior.dim)] for power in powers], object)
    batches = [sorted(set(replies)) for replies in client.ask(rows, batch)]
    if min(map(len, batches)) < prior.count:
        raise Failure(_UNSEEN)
    nodes = np.array([pow(2, i, _PRIME) for i in range(prior.dim)], object)
    return np.array(
        [_prony(values % _PRIME, nodes, first) for values in np.array(batches, object).T]
    )


def _prony(values: np.ndarray, nodes: np.ndarray, first: int) -> np.ndarray:
    """The sparse β with values[j] = Σ βᵢ·nodes[i]^(first + j), modulo a prime far above it."""
    # Berlekamp-Massey finds the shortest recurrence, whose roots are the support's nodes.
    locator = earlier = np.array([1] + [0] * len(values), object)
    degree = 0
    for j in range(len(values)):
        miss, earlier = locator[: j + 1] @ values[j::-1] % _PRIME, np.roll(earlier, 1)
        mended = (locator - miss * earlier) % _PRIME
        if miss and 2 * degree <= j:
            degree, earlier = j + 1 - degree, locator * pow(miss, -1, _PRIME) % _PRIME
        locator = mended
    support = np.flatnonzero(np.polyval(locator[: degree + 1], nodes) % _PRIME == 0)
    record = np.zeros(len(nodes))
    for i in support:
        others = np.ones(1, object)
        for node in nodes[support[support != i]]:
            others = np.convolve(others, np.array([1, -node], object)) % _PRIME
        divisor = pow(np.polyval(others, nodes[[i]])[0] * nodes[i] ** first, -1, _PRIME)
        entry = others[::-1] @ values[: len(others)] * divisor
        record[i] = (entry + _PRIME // 2) % _PRIME - _PRIME // 2
    return record


def fourier(client: Client, rows: int) -> np.ndarray:
    """Algorithm 1 in float64, with unit queries: read 2k + 1 Fourier coefficients of each record.

    With as many `rows` as the records have columns, it reads the columns themselves.
    """
    dim, sparsity = client.prior.dim, client.prior.sparsity
    if rows >= dim:
        return _nudged(client, np.eye(dim), 1).T
    # Adjacent non-zeros would have nodes too close to tell apart.
    turns = np.outer(np.arange(sparsity + 1), client.rng.permutation(dim)) % dim
    waves = np.exp(2j * np.pi * turns / dim)
    queries = np.concatenate([waves.real, waves.imag[1:]])
    values = _nudged(client, queries, sparsity).T
    upper = values[:, 1 : sparsity + 1] + 1j * values[:, sparsity + 1 :]
    spectra = np.concatenate([upper[:, ::-1].conj(), values[:, :1], upper], axis=1)
    hankels = np.lib.stride_tricks.sliding_window_view(spectra, sparsity + 1, axis=1)
    locators = np.linalg.svd(hankels)[2][:, -1].conj()
    supports = np.argsort(np.abs(locators @ waves))[:, :sparsity]
    entries = values[:, None] @ np.linalg.pinv(queries.T[supports])
    records = np.zeros((len(values), dim))
    np.put_along_axis(records, supports, entries[:, 0], axis=1)
    return records


def _nudged(client: Client, queries: np.ndarray, terms: int) -> np.ndarray:
    """Aligned scores: each query nudges one anchor too little to reorder the anchor's scores."""
    prior = client.prior
    batch = math.ceil(prior.count * math.log(100 * prior.count * (len(queries) + 1)))
    anchor = client.rng.uniform(-1, 1, (1, prior.dim))
    names = denoise(client, anchor, batch)
    # Only differences between records can reorder them, so an offset costs no digits here.
    size = 4 * terms * max(prior.high - prior.low, 1)
    nudge = np.diff(np.unique(names)).min(initial=size) / size
    scores = denoise(client, (anchor + nudge * queries) / (1 + nudge), batch) * (1 + nudge)
    if np.isnan(scores - names).any():
        raise Failure(_UNSEEN)
    return (scores - names) / nudge
