"""What a careful CPU user would write in place of Powell. Each shows every decoy to `visit`."""

from collections.abc import Callable

import numpy as np
from scipy.optimize import minimize

from splinterjax.published.compare import formulas
from splinterjax.published.compare.formulas import WORST, Mixture64
from splinterjax.published.compare.gradients import WithGradient

Visit = Callable[[Mixture64], None]
_MOST_STEPS = 500


def lbfgs(objective: WithGradient, start: Mixture64, visit: Visit) -> None:
    """SciPy's L-BFGS, on parameters that are scaled to have about equal curvature."""
    (count, dim), roots = start.means.shape, np.linalg.cholesky(start.covariances)
    scales = 1 / np.sqrt(np.maximum(start.weights, 1e-6))[:, None]
    rows, columns = np.tril_indices(dim)
    on_diagonal = rows == columns

    def unpacked(x: np.ndarray) -> tuple[Mixture64, np.ndarray, np.ndarray]:
        logits, means, entries = np.split(scales * x.reshape(count, -1), [1, 1 + dim], axis=1)
        entries[:, on_diagonal] = np.exp(entries[:, on_diagonal])
        changes = np.zeros_like(roots)
        changes[:, rows, columns] = entries
        weights, factors = start.weights * np.exp(logits[:, 0]), roots @ changes
        means = start.means + (roots @ means[..., None])[..., 0]
        return Mixture64(weights / weights.sum(), means, factors @ factors.mT), factors, entries

    def value_and_gradient(x: np.ndarray) -> tuple[float, np.ndarray]:
        decoy, factors, entries = unpacked(x)
        try:
            value, slopes = objective(decoy)
        except np.linalg.LinAlgError:
            return WORST, np.zeros_like(x)
        in_logits = slopes.weights - decoy.weights * slopes.weights.sum()
        in_means = (slopes.means[:, None] @ roots)[:, 0]
        in_entries = (2 * roots.mT @ slopes.covariances @ factors)[:, rows, columns]
        in_entries[:, on_diagonal] *= entries[:, on_diagonal]
        gradient = (scales * np.column_stack([in_logits, in_means, in_entries])).ravel()
        return (value, gradient) if np.isfinite(value + gradient.sum()) else (WORST, 0 * x)

    minimize(
        value_and_gradient,
        np.zeros(count * (1 + dim + len(rows))),
        jac=True,
        method="L-BFGS-B",
        callback=lambda x: visit(unpacked(x)[0]),
        options={"maxiter": _MOST_STEPS, "ftol": 0, "gtol": 0},
    )


def match_moments(target: Mixture64, start: Mixture64, visit: Visit) -> None:
    """Hershey and Olsen's update: each component takes the moments of its share of the target."""
    decoy = start
    for _ in range(_MOST_STEPS):
        _, rounds = formulas.coupling(target, decoy, formulas.kl_table(target, decoy))
        shares = rounds[-1].T + 1e-200
        weights = shares.sum(axis=1)
        shares /= weights[:, None]
        means = shares @ target.means
        offsets = target.means - means[:, None]
        between = (shares[..., None] * offsets).mT @ offsets
        decoy = Mixture64(weights, means, np.tensordot(shares, target.covariances, 1) + between)
        visit(decoy)


def plain_em(rows: np.ndarray, start: Mixture64, visit: Visit) -> None:
    """EM on the target's draws, which is the closed form once the paper's surrogate is dropped."""
    decoy = start
    for _ in range(_MOST_STEPS):
        _, decoy = formulas.expectation(decoy, rows)
        visit(decoy)


def jittered_copy(target: Mixture64, tau: float, rng: np.random.Generator) -> Mixture64:
    """Each component twice, with its mean moved at random.

    It needs no check. KL is at most τ² by construction, so Pinsker's inequality certifies it.
    """
    weights, means, covariances = (np.repeat(leaf, 2, axis=0) for leaf in target)
    moves = rng.standard_normal(means.shape)
    moves *= np.sqrt(2) * tau / np.linalg.norm(moves, axis=1, keepdims=True)
    means += (np.linalg.cholesky(covariances) @ moves[..., None])[..., 0]
    return Mixture64(weights / 2, means, covariances)
