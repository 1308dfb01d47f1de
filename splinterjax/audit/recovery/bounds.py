"""Query counts from the literature, for `count` records with `sparsity` non-zeros each.

None of them is a safe budget. Formulas are from Krishnamurthy, Mazumdar, McGregor and Pal (2019).
"""

import math

import numpy as np
from scipy import optimize, special

from splinterjax.core.checks import require_count


def _require_counts(**counts: int) -> None:
    for name, count in counts.items():
        require_count(count, name)


def lower_bound(sparsity: int, count: int, probability: float = 0.05) -> int:
    """Mixture replies until one given record has answered 2k times, with this probability.

    Fewer answers cannot tell all real k-sparse vectors apart; records on a grid can fall sooner.

    >>> lower_bound(5, 3)
    19
    """
    _require_counts(sparsity=sparsity, count=count)
    if not 0 < probability < 1:
        raise ValueError(f"`probability` must lie in (0, 1), not {probability}.")
    misses = special.nbdtrik(probability, 2 * sparsity, 1 / count) if count > 1 else 0
    return 2 * sparsity + math.ceil(misses)


def paper_bound(sparsity: int, count: int, dim: int, noise: float = 0.0) -> float:
    """The budget that the splintering paper proposes, with hidden constants taken as 1.

    It is 2kL·ln(kL) without noise and k·ln³n·exp(σ^(2/3)) with it, for σ in grid steps.

    >>> round(paper_bound(5, 2, 100)), round(paper_bound(5, 2, 100, noise=8))
    (46, 26662)
    """
    _require_counts(sparsity=sparsity, count=count, dim=dim)
    if not noise >= 0:
        raise ValueError(f"`noise` must be zero or more, not {noise}.")
    if not noise:
        return 2 * sparsity * count * max(math.log(sparsity * count), 1)
    with np.errstate(over="ignore"):
        return float(sparsity * max(math.log(dim), 1) ** 3 * np.exp(noise ** (2 / 3)))


def row_count(sparsity: int, dim: int) -> int:
    """Random ±1 rows that basis pursuit needs in practice, or a few more than `dim` if dense."""
    return min(math.ceil(2 * sparsity * math.log(dim / sparsity)) + 2 * sparsity, dim + 10)


def signal_to_noise(norm: float, spread: int, noise: float) -> float:
    """The mean squared score of Algorithm 3's largest query over the noise's variance.

    `spread` is the source's z. Its formula lacks the factor 2 and the record's `norm`.

    >>> signal_to_noise(1, 2, 1)
    541.0
    """
    return norm**2 * (1 + 2 * spread * (2 * spread + 1) * (4 * spread + 1) ** 2 / 3) / noise**2


def proof_constants(count: int) -> tuple[float, int]:
    """The greatest α* and least z* that Algorithm 3's proof allows. In practice z = 10 will do.

    >>> proof_constants(2)[1]
    10045
    """
    require_count(count, "count")
    delta = math.sqrt(2) - 1
    room = delta**2 / 16 - delta**3 / 48
    alpha = optimize.brentq(lambda a: a * math.log(a) + special.entr(a - 1) - room, 1, 2)
    # The smaller root of 3u - u² = chance, in u = 1 / (4z + 1).
    chance = (1 - alpha**-0.5) / count**3
    return alpha, math.ceil(((3 + math.sqrt(9 - 4 * chance)) / (2 * chance) - 1) / 4)
