"""Labelled replies: every record is its own linear system."""

import numpy as np
from scipy.linalg import hadamard

from splinterjax.audit.recovery.decode import basis_pursuit, subspace_pursuit
from splinterjax.audit.recovery.oracle import Client


def signs(client: Client, count: int) -> np.ndarray:
    """Random rows of ±1."""
    return client.rng.integers(2, size=(count, client.prior.dim)) * 2.0 - 1


def least_squares(client: Client, queries: int) -> np.ndarray:
    """Orthogonal unit queries: cosines up to one per column, then repeats of Hadamard's rows."""
    dim = client.prior.dim
    if queries <= dim:
        rows = np.cos(np.pi / dim * np.outer(np.arange(queries), np.arange(dim) + 0.5))
        return (client.ask(rows).T / np.sum(rows**2, axis=1)) @ rows
    rows = hadamard(1 << (dim - 1).bit_length(), float)[:, :dim]
    return client.ask(rows, -(-queries // len(rows))).T @ rows / len(rows)


def sparse_recovery(client: Client, queries: int) -> np.ndarray:
    """Random ±1 queries, decoded by basis pursuit, or if noisy or large by subspace pursuit."""
    rows = signs(client, queries)
    if client.prior.noise or queries * rows.size > 1e7:
        return subspace_pursuit(rows, client.ask(rows), client.prior.sparsity)
    return basis_pursuit(rows, client.ask(rows))


def packing(client: Client, digits: int) -> np.ndarray:
    """Read `digits` columns as the digits of one score. With one digit, this is plain scaling."""
    prior = client.prior
    base = prior.high - prior.low + 1
    query, place = np.divmod(np.arange(prior.dim), digits)
    rows = np.zeros((query[-1] + 1, prior.dim))
    rows[query, np.arange(prior.dim)] = weights = base**place
    # Half a grid step is then six deviations of the noise.
    gain = max(1, np.ceil(12 * prior.noise)) if prior.cap is None else prior.cap / weights.max()
    numbers = client.ask(gain * rows).T / gain - prior.low * rows.sum(axis=1)
    numbers = np.round(numbers).clip(0, (base - 1) * rows.sum(axis=1))
    return numbers[:, query] // weights % base + prior.low
