"""Unlabelled replies: denoise batches, learn which score is whose from sums, then decode."""

import itertools
from collections.abc import Callable

import numpy as np

from splinterjax.audit.recovery.bounds import row_count
from splinterjax.audit.recovery.denoise import denoise
from splinterjax.audit.recovery.labelled import basis_pursuit, signs
from splinterjax.audit.recovery.oracle import Client, Failure

_ANCHOR_TRIES = 50
_NO_ANCHOR = "no query told all the records apart"


def sum_alignment(client: Client, batch: int) -> np.ndarray:
    """Name the scores of each ±1 row by those of its mean with an anchor row. Unit queries."""
    anchor, names = _anchor(client, 4 * batch if client.prior.noise else batch)

    def name(rows: np.ndarray) -> np.ndarray:
        scores = denoise(client, rows, batch)
        seen = ~np.isnan(scores[:, 0])
        sums = 2 * denoise(client, (anchor + rows[seen]) / 2, batch)
        scores[seen] = _arrange(names, scores[seen], sums)
        return scores

    return _decode_named(client, name)


def sum_and_difference(client: Client, batch: int) -> np.ndarray:
    """Algorithm 2, for two records: as sum alignment, checked by half the difference."""
    anchor, names = _anchor(client, batch)

    def name(rows: np.ndarray) -> np.ndarray:
        scores = denoise(client, rows, batch)
        untied = scores[:, 0] < scores[:, 1]
        sums, gaps = (2 * denoise(client, (anchor + s * rows[untied]) / 2, batch) for s in (1, -1))
        named = _arrange(names, scores[untied], sums)
        scores[untied] = np.where(named == -_arrange(names, -scores[untied], gaps), named, np.nan)
        return scores

    return _decode_named(client, name)


def triplets(client: Client, batch: int, spread: int = 10) -> np.ndarray:
    """Algorithm 3: hide each ±1 row v in v + r, (q - 1)r and v + qr, for r within ±2·`spread`."""

    def split(rows: np.ndarray) -> tuple[np.ndarray, ...]:
        masks = client.rng.integers(-2 * spread, 2 * spread + 1, rows.shape)
        factors = client.rng.integers(1, 4 * spread + 1, (len(rows), 1))
        parts = rows + masks, factors * masks, rows + (factors + 1) * masks
        first, second, sums = (denoise(client, part, batch) for part in parts)
        tags = _partners(first, second, sums) / factors
        return masks, tags, first - tags, (tags % 1 == 0).all(axis=1)

    for _ in range(_ANCHOR_TRIES):
        anchor, names, _, good = split(signs(client, 1))
        if good[0]:
            break
    else:
        raise Failure(_NO_ANCHOR)

    def name(rows: np.ndarray) -> np.ndarray:
        masks, tags, scores, good = split(rows)
        owners = np.full_like(tags, np.nan)
        owners[good] = _partners(tags[good], names, denoise(client, masks[good] + anchor, batch))
        return np.take_along_axis(scores + 0 * owners, np.argsort(owners), axis=1)

    return _decode_named(client, name)


def _anchor(client: Client, batch: int) -> tuple[np.ndarray, np.ndarray]:
    for _ in range(_ANCHOR_TRIES):
        anchor = signs(client, 1)
        names = denoise(client, anchor, batch)[0]
        if (np.diff(names) > 0).all():
            return anchor, names
    raise Failure(_NO_ANCHOR)


def _arrange(names: np.ndarray, scores: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """The one order of each row of scores that adds to `names` to give its sums, or NaN."""
    orders = scores[:, list(itertools.permutations(range(len(names))))]
    fits = (np.sort(names + orders) == sums[:, None]).all(axis=2, keepdims=True)
    low = orders.min(axis=1, where=fits, initial=np.inf)
    high = orders.max(axis=1, where=fits, initial=-np.inf)
    return np.where((low == high).all(axis=1, keepdims=True), low, np.nan)


def _partners(first: np.ndarray, second: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """For each of `first`, the one of `second` that adds up to one of `sums`; or a row of NaN."""
    hits = first[:, :, None, None] + second[:, None, :, None] == sums[:, None, None, :]
    once = [(hits.sum(axes) == 1).all(axis=1) for axes in ((1, 2), (1, 3), (2, 3))]
    partners = np.take_along_axis(second, hits.any(axis=3).argmax(axis=2), axis=1)
    return np.where(np.all(once, axis=0)[:, None], partners, np.nan)


def _decode_named(client: Client, name: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Draw ±1 rows until `name` has put the scores of enough in record order, then decode."""
    prior = client.prior
    wanted, tried = row_count(prior.sparsity, prior.dim), 0
    rows, values = np.empty((0, prior.dim)), np.empty((0, prior.count))
    while len(rows) < wanted:
        if tried >= 4 * wanted:
            raise Failure("too few rows could be aligned")
        fresh = signs(client, wanted - len(rows))
        scores, tried = name(fresh), tried + len(fresh)
        named = ~np.isnan(scores).any(axis=1)
        rows, values = np.vstack([rows, fresh[named]]), np.vstack([values, scores[named]])
    dense = wanted >= prior.dim
    return np.linalg.lstsq(rows, values)[0].T if dense else basis_pursuit(rows, values)
