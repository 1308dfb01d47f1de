"""Timing each method from one start until its decoy is certified within τ of the target."""

import contextlib
import hashlib
import math
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.experimental.compilation_cache import compilation_cache

from splinterjax.core.arrays import ArrayLike, as_real
from splinterjax.core.checks import require_choice, require_count
from splinterjax.decoys import DecoyRun, fit_decoy, init_decoy
from splinterjax.decoys.certificate import BATCH_DRAWS, batches_for, require_tau
from splinterjax.decoys.start import STARTS
from splinterjax.published.compare import baselines, formulas, gradients, powell
from splinterjax.published.compare.formulas import Mixture64, to_numpy
from splinterjax.published.compare.report import Comparison, Timing, environment
from splinterjax.stats.divergences import kl_surrogate, kl_symmetric
from splinterjax.stats.em.fit import fit_mixture
from splinterjax.stats.mixture import Mixture, random_mixture

Trainer = Callable[[Mixture64, baselines.Visit], None]

_OBJECTIVES = {
    "symmetric": "D_avg both ways",
    "paper": "DCov + 100 × EM loss",
    "coupled": "Coupled bound",
}
# Powell keeps a square matrix over a component's parameters, which grows as dim⁴.
_MOST_DIM = 32
_RANDOM_DIM = 10
_EM_DRAWS = 2**17  # with far fewer, the best fit to the draws is not within 0.05 of the target
_JUDGED_DRAWS = 10_000
_DCOV = partial(kl_surrogate, kind="dcov")


class _Case(NamedTuple):
    """One seed's target, with the draws on which the EM loss is taken."""

    key: Array
    target: Mixture
    draws: Array | None


class _Finished(Exception):
    """Ends a baseline's training."""


def _timed(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return time.perf_counter() - start, result


def _typical_time(call: Callable[[], Any]) -> tuple[float, Any]:
    """The median of up to five calls, or of fewer if they are slow."""
    seconds, result = _timed(call)
    more = (_timed(call)[0] for _ in range(min(4, int(0.5 / seconds))))
    return statistics.median([seconds, *more]), result


def _distance(target: Mixture64, decoy: Any) -> float:
    """The estimate of total variation that is shown for every method, taken off the clock."""
    rng = np.random.default_rng(1)
    with contextlib.suppress(ValueError), np.errstate(all="ignore"):  # the decoy has diverged
        if (found := formulas.total_variation(target, to_numpy(decoy), rng, _JUDGED_DRAWS)) <= 1:
            return found
    return 1.0


def _certificate_time(target: Mixture64, decoy: Mixture64, tau: float) -> float | None:
    """The time of the cheaper certificate that holds: Pinsker's inequality, or one from draws."""
    began = time.perf_counter()
    if formulas.coupling(target, decoy, formulas.kl_table(target, decoy))[0] <= 2 * tau**2:
        return time.perf_counter() - began
    draws, rng = BATCH_DRAWS * int(batches_for(tau)), np.random.default_rng(0)
    began = time.perf_counter()
    holds = formulas.bound_from_draws(target, decoy, rng, draws) <= tau
    return time.perf_counter() - began if holds else None


def run_baseline(
    train: Trainer, target: Mixture64, start: Mixture64, tau: float, limit: float
) -> tuple[int, float, float]:
    """How many decoys `train` certified, which is one or none, its time, and its last distance.

    Every decoy is checked off the clock, and only the certificate that holds is charged for.
    """
    seconds, last, certified = 0.0, start, 0
    began = time.perf_counter()

    def visit(decoy: Mixture64) -> None:
        nonlocal began, seconds, last, certified
        seconds, last = seconds + time.perf_counter() - began, decoy
        if (checking := _certificate_time(target, decoy, tau)) is not None:
            seconds, certified = seconds + checking, 1
        if certified or seconds >= limit:
            raise _Finished
        began = time.perf_counter()

    with contextlib.suppress(_Finished, np.linalg.LinAlgError), np.errstate(all="ignore"):
        train(start, visit)
        seconds += time.perf_counter() - began
    return certified, seconds, _distance(target, last)


def _baselines(
    objective: str, target: Mixture64, start: Mixture64, draws: Array | None
) -> dict[str, Trainer]:
    if objective == "coupled":
        return {
            "Powell": partial(powell.by_component, powell.kl_coupled(target, start)),
            "L-BFGS": partial(baselines.lbfgs, gradients.kl_coupled(target)),
            "Closed form": partial(baselines.match_moments, target),
        }
    if objective == "symmetric":
        return {
            "Powell": partial(powell.by_component, powell.kl_symmetric(target, start)),
            "L-BFGS": partial(baselines.lbfgs, gradients.kl_symmetric(target)),
        }
    rows = np.asarray(draws, np.float64)
    return {
        "Powell": partial(powell.modified_em, powell.kl_surrogate(target, start), rows),
        "L-BFGS": partial(baselines.lbfgs, gradients.surrogate_and_em(target, rows)),
        "Plain EM": partial(baselines.plain_em, rows),
    }


@contextlib.contextmanager
def _as_in_a_new_process() -> Iterator[None]:
    """Forget every compiled program, and take none from the disk."""
    was_enabled = jax.config.values["jax_enable_compilation_cache"]
    jax.clear_caches()
    try:
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()
        yield
    finally:
        jax.config.update("jax_enable_compilation_cache", was_enabled)
        compilation_cache.reset_cache()


def _time_ours(
    problem: str, method: str, train: Callable[..., DecoyRun], cases: list[_Case]
) -> Iterator[Timing]:
    """Time a function of a case that calls `fit_decoy`."""
    with _as_in_a_new_process():
        first_call = _timed(partial(train, *cases[0]))[0]
    for seed, case in enumerate(cases):
        seconds, run = _typical_time(partial(train, *case))
        converged, decoy = np.asarray(run.converged), jax.device_get(run.mixture)
        distance = _distance(to_numpy(case.target), decoy[0] if converged.ndim else decoy)
        compilation = 0.0 if seed else max(first_call - seconds, 0.0)
        counts = converged.size, int(converged.sum())
        yield Timing(problem, method, seed, *counts, seconds, distance, compilation)


def _timings(
    objective: str, start: str, cases: list[_Case], tau: float, limit: float, batch: int
) -> Iterator[Timing]:
    """Every method on one problem."""
    problem = f"{_OBJECTIVES[objective]}, {start} start"
    for seed, case in enumerate(cases):
        target = to_numpy(case.target)
        first = to_numpy(init_decoy(case.key, case.target, start=start).mixture)
        for name, train in _baselines(objective, target, first, case.draws).items():
            yield Timing(problem, name, seed, 1, *run_baseline(train, target, first, tau, limit))
        if (objective, start) == ("coupled", "warm"):
            rng = np.random.default_rng(0)
            seconds, copy = _typical_time(partial(baselines.jittered_copy, target, tau, rng))
            yield Timing(problem, "Jittered copy", seed, 1, 1, seconds, _distance(target, copy))

    def one(key: Array, target: Mixture, draws: Array | None) -> DecoyRun:
        options: dict[str, Any] = {"objective": kl_symmetric} if objective == "symmetric" else {}
        if objective == "paper":
            options = {"objective": _DCOV, "data": draws, "em_weight": formulas.EM_WEIGHT}
        return fit_decoy(key, target, tau=tau, start=start, **options)

    def many(key: Array, target: Mixture, draws: Array | None) -> DecoyRun:
        return jax.vmap(one, (0, None, None))(jax.random.split(key, batch), target, draws)

    on_cpu = jax.default_backend() == "cpu"
    name = "fit_decoy" if on_cpu else f"fit_decoy on the {jax.default_backend().upper()}"
    alone = list(_time_ours(problem, name, one, cases))
    yield from alone
    # On a CPU, a decoy that is slow by itself fills the machine, and a batch would measure nothing.
    is_slow = on_cpu and batch * statistics.mean(run.seconds for run in alone) > limit
    if batch > 1 and not is_slow:
        yield from _time_ours(problem, f"{name}, {batch:,} at once", jax.jit(many), cases)


def compare(
    data: ArrayLike | None = None,
    *,
    dim: int | None = None,
    components: int = 8,
    objective: str | None = None,
    start: str | None = None,
    seeds: int = 3,
    tau: float = 0.05,
    seconds: float = 10.0,
    batch: int | None = None,
    progress: Callable[[Timing], object] = lambda timing: None,
) -> Comparison:
    """Time `fit_decoy` beside Powell, L-BFGS, closed-form updates and a jittered copy.

    By default it takes each objective from the warm start, and the coupled bound from the cold one.
    To time compilation, it clears this process's compiled programs.

    Args:
        data: Rows of shape (n, dim) to fit the targets to. Without them, the targets are random.
        dim: How many columns to take, up to 32. By default it is all of `data`'s, or else 10.
        components: The target's count of components. A decoy has twice as many.
        objective: Only "symmetric" (D_avg both ways), "paper" (the DCov surrogate with its EM loss)
            or "coupled" (the coupled bound).
        start: Only the "warm" or the "cold" start of `fit_decoy`.
        seeds: How many targets to try, each with a start of its own.
        tau: The total variation to certify.
        seconds: The limit on each run of a baseline.
        batch: How many decoys `fit_decoy` also trains at once: 64 on a CPU, and otherwise 1,024.
        progress: A function that is called with each `Timing` as it is measured.

    Returns:
        The comparison, which prints as a table.
    """
    require_choice(objective or "coupled", "objective", _OBJECTIVES)
    require_choice(start or "warm", "start", STARTS)
    rows = None if data is None else as_real(data, "data")
    if rows is not None and rows.ndim != 2:
        raise ValueError(f"`data` must have shape (rows, dim), not {rows.shape}.")
    width = _RANDOM_DIM if rows is None else rows.shape[1]
    dim = width if dim is None else require_count(dim, "dim")
    most = _MOST_DIM if rows is None else min(width, _MOST_DIM)
    if dim > most:
        raise ValueError(f"At most {most} columns can be compared, not {dim}. Give a lower `dim`.")
    if not 0 < seconds < math.inf:
        raise ValueError(f"`seconds` must be finite and above zero, not {seconds}.")
    batch = (64 if jax.default_backend() == "cpu" else 1024) if batch is None else batch
    counts = {"components": components, "seeds": seeds, "batch": batch}
    options = {"objective": objective, "start": start, "dim": dim, "tau": require_tau(tau)}
    options |= {name: require_count(count, name) for name, count in counts.items()}
    problems = [(name, start or "warm") for name in _OBJECTIVES if objective in (None, name)]
    if start is None and objective in (None, "coupled"):
        problems.append(("coupled", "cold"))

    cases, digest = [], hashlib.sha256()
    for seed in range(seeds):
        for_target, for_draws, for_start = jax.random.split(jax.random.key(seed), 3)
        if rows is None:
            target = random_mixture(for_target, dim, components)
        else:
            target = fit_mixture(for_target, rows[:, :dim], components).mixture
        draws = target.sample(for_draws, _EM_DRAWS) if objective in (None, "paper") else None
        cases.append(_Case(for_start, target, draws))
        digest.update(b"".join(leaf.tobytes() for leaf in to_numpy(target)))
    runs = []
    for problem in problems:
        for timing in _timings(*problem, cases, tau, seconds, batch):
            runs.append(timing)
            progress(timing)
    if rows is not None:
        digest = hashlib.sha256(np.asarray(rows[:, :dim], "<f8").tobytes())
    source = {"rows": None if rows is None else len(rows), "sha256": digest.hexdigest()}
    return Comparison(options | {"seconds": seconds}, source, environment(), tuple(runs))
