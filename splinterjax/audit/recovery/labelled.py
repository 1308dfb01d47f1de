"""Labelled replies: every record is its own linear system, which may have a sparse solution."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import cho_factor, cho_solve
from scipy.linalg import hadamard

from splinterjax.audit.inputs import as_matrix
from splinterjax.audit.recovery.oracle import Client
from splinterjax.core.checks import require_count
from splinterjax.core.numerics import ceil_div
from splinterjax.core.pytrees import select
from splinterjax.kernels.linalg.dense import map_loops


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
    return client.ask(rows, ceil_div(queries, len(rows))).T @ rows / len(rows)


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


def run_with_x64(kernel: Callable[..., Any], *arguments: Any) -> Any:
    """Run a jitted kernel in float64, whatever the caller's setting, and return NumPy arrays."""
    with jax.enable_x64(True):
        return jax.device_get(kernel(*arguments))


def basis_pursuit(rows: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each column y of `values`, the β of least ‖β‖₁ with `rows` @ β = y.

    >>> basis_pursuit(np.array([[1, 1, 0], [0, 1, 1]]), np.array([[2], [2]])).round(6) + 0
    array([[0., 2., 0.]])
    """
    return run_with_x64(_basis_pursuit, *_padded(rows, values))


def subspace_pursuit(rows: np.ndarray, values: np.ndarray, sparsity: int) -> np.ndarray:
    """For each column of noisy `values`, a greedy fit with `sparsity` non-zeros."""
    padded = _padded(rows, values)
    if require_count(sparsity, "sparsity") > (dim := padded[0].shape[1]):
        raise ValueError(f"`sparsity` must be at most the {dim} columns, not {sparsity}.")
    return run_with_x64(_subspace_pursuit, *padded, sparsity)


def _padded(rows: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    rows, values = as_matrix(rows, "rows"), as_matrix(values, "values")
    if len(rows) != len(values):
        raise ValueError(f"`values` must have {len(rows)} rows like `rows`, not {len(values)}.")
    # Rows of zeros change no answer, and let nearby sizes share one compiled program.
    padding = ((0, -len(rows) % max(32, 2 ** (len(rows).bit_length() - 1))), (0, 0))
    return np.pad(rows, padding), np.pad(values, padding).T


@jax.jit
def _basis_pursuit(rows: Array, targets: Array) -> Array:
    """Mehrotra's interior-point method on x = (β⁺, β⁻), with dual slacks s."""
    sign = jnp.array([[1.0], [-1.0]])

    def reach(point: Array, move: Array) -> Array:
        return jnp.minimum(1, 0.99 / jnp.max(-move / point, initial=1e-30))

    def solve(target: Array) -> Array:
        scale = jnp.max(jnp.abs(target), initial=1e-300)

        def step(state: Any) -> Any:
            x, s, dual, steps = state
            normal = (rows * (x / s).sum(0, keepdims=True)) @ rows.T
            factor = cho_factor(normal + 1e-14 * normal.diagonal().mean() * jnp.eye(len(rows)))
            slack_gap = 1 - s - sign * (dual @ rows)[None]

            def newton(centring: Array) -> tuple[Array, Array, Array]:
                partial = (centring - x * slack_gap) / s
                d_dual = cho_solve(factor, target / scale - rows @ (sign * (x + partial)).sum(0))
                d_s = slack_gap - sign * (d_dual @ rows)[None]
                return (centring - x * d_s) / s, d_s, d_dual

            d_x, d_s, _ = newton(-x * s)
            gap = jnp.mean(x * s)
            predicted = jnp.mean((x + reach(x, d_x) * d_x) * (s + reach(s, d_s) * d_s))
            d_x, d_s, d_dual = newton((predicted / gap) ** 3 * gap - x * s - d_x * d_s)
            moved, length = x + reach(x, d_x) * d_x, reach(s, d_s)
            finite = jnp.isfinite(moved).all()
            x, steps = jnp.where(finite, moved, x), jnp.where(finite, steps - 1, 0)
            return x, s + length * d_s, dual + length * d_dual, steps

        ones = jnp.ones((2, rows.shape[1]))
        start = (ones, ones, jnp.zeros_like(target), jnp.array(40))
        x = jax.lax.while_loop(lambda v: (v[3] > 0) & (jnp.vdot(*v[:2]) > 1e-9), step, start)[0]
        return (x[0] - x[1]) * scale

    return map_loops(solve, targets)


def refit_largest(
    columns: Array, target: Array, weights: Array, merit: Array, keep: int
) -> tuple[Array, Array]:
    """Weighted least squares on the `keep` columns of greatest |merit|: the fit and residual."""
    support = jax.lax.top_k(jnp.abs(merit).astype(jnp.float32), keep)[1]
    chosen = columns[support]
    weighted = chosen * weights[None]
    fit = cho_solve(cho_factor(weighted @ chosen.T + 1e-6 * jnp.eye(keep)), weighted @ target)
    return jnp.zeros_like(merit).at[support].set(fit), target - fit @ chosen


@jax.jit(static_argnums=2)
def _subspace_pursuit(rows: Array, targets: Array, sparsity: int) -> Array:
    columns, ones = rows.T, jnp.ones(len(rows))

    def solve(target: Array) -> Array:
        def step(state: Any) -> Any:
            estimate, residual, _ = state
            # Always adding k columns, as is usual, stalls in one trial of eight near the threshold.
            for added in (2 * sparsity, sparsity, 1):
                merit = jnp.where(estimate != 0, jnp.inf, columns @ residual)
                for keep in (min(sparsity + added, len(columns)), sparsity):
                    merit, left = refit_largest(columns, target, ones, merit, keep)
                better = left @ left < residual @ residual
                estimate, residual = select(better, (merit, left), (estimate, residual))
            return estimate, residual, residual @ residual < (1 - 1e-9) * state[1] @ state[1]

        start = (jnp.zeros(len(columns)), target, jnp.array(True))
        return jax.lax.while_loop(lambda state: state[2], step, start)[0]

    return map_loops(solve, targets)
