"""How round a column's numbers are: its decimals, and its liking for fives, tens or whole hours."""

import numpy as np

from splinterjax.tables.columns.column import DAY, Kind

_EXPONENTS = range(-30, 16)
_DIGITS = 14  # that float64 holds safely
_NUMBER_STEPS = np.array([0.0, *(float(f"{lead}e{e}") for e in _EXPONENTS for lead in (1, 5))])
_CLOCK_STEPS = np.array([0.001, 1, 60, 300, 900, 1800, 3600, DAY])


def ladder(kind: Kind) -> np.ndarray:
    """The steps to which values may be rounded. Each divides the next, and 0 keeps all digits."""
    return _CLOCK_STEPS if kind in ("date", "time") else _NUMBER_STEPS


def rungs(values: np.ndarray, kind: Kind) -> np.ndarray:
    """The place on the ladder of the largest step that divides each value."""
    if kind in ("date", "time"):
        return sum((values % step == 0).astype(int) for step in _CLOCK_STEPS[1:])  # type: ignore[return-value]
    sizes = np.where(values == 0, 1e15, abs(values).clip(1e-100))
    last = np.floor(np.log10(sizes)).astype(int) + 1 - _DIGITS
    digits, zeros = np.rint(sizes / 10.0**last).astype(np.int64), np.zeros_like(last)
    for count in (8, 4, 2, 1):
        shorter = digits // 10**count
        divides = shorter * 10**count == digits
        digits, zeros = np.where(divides, shorter, digits), zeros + count * divides
    is_whole = values == np.rint(values)
    exponents = np.where(is_whole, (last + zeros).clip(0), last + zeros) - _EXPONENTS.start
    places = (1 + 2 * exponents + (digits % 5 == 0)).clip(0, len(_NUMBER_STEPS) - 1)
    return np.where(is_whole | (zeros > 0), places, 0)


def finest_step(steps: np.ndarray, counts: np.ndarray, deviation: float, size: float) -> float:
    """The finest step that noisy counts of the rungs show, for values of about this size."""
    is_sure = counts > 5 * deviation
    if not is_sure.any():
        # Few tables keep more than six digits, unless they keep them all.
        is_usual = (steps > 1e-6 * size) | (steps == 1)
        favoured = counts + 2 * deviation * (steps == 1) - deviation * (steps == 0)
        return float(steps[np.where(is_usual | (steps == 0), favoured, -np.inf).argmax()])
    # A weaker count is believed only just below a sure one.
    near = max(int(is_sure.argmax()) - 4, 0)
    return float(steps[near + (counts[near:] > 3.5 * deviation).argmax()])


def likely_steps(
    steps: np.ndarray, counts: np.ndarray, deviation: float, finest: float
) -> dict[float, float]:
    """The share of values that were rounded to each step from `finest` up.

    A value that was rounded to 1 is a multiple of 5 by chance one time in five, so those are
    taken off the noisy counts of the rungs.
    """
    if finest == 0:
        return {0.0: 1.0}
    steps, counts = steps[steps >= finest * 0.999], counts[steps >= finest * 0.999]
    ratios = np.append(steps[:-1] / steps[1:], 0)
    shares, by_chance = {}, 0.0
    for step, count, ratio in zip(steps, counts, ratios, strict=True):
        rounded = count / (1 - ratio) - by_chance
        if rounded > 2.5 * deviation:
            shares[float(step)] = rounded
        by_chance = (by_chance + shares.get(step, 0)) * ratio
    shares = shares or {float(finest): 1.0}
    return {step: float(count / sum(shares.values())) for step, count in shares.items()}


def rounded(values: np.ndarray, steps: np.ndarray | float) -> np.ndarray:
    """The floats nearest to the nearest multiples of `steps`, so that they print shortly."""
    steps = np.asarray(steps, float)
    if not steps.all():
        return values
    scales = np.rint(1 / steps).clip(1)
    return np.rint(values / steps) * np.maximum(steps, 1) / scales + 0.0


def inner_bounds(lower: float, upper: float, step: float) -> tuple[float, float]:
    """The least and the greatest multiple of `step` within the bounds."""
    ends = rounded(np.array([lower, upper]), step)
    ends = rounded(ends + step * np.array([ends[0] < lower, -1.0 * (ends[1] > upper)]), step)
    return float(ends[0]), float(ends[1])
