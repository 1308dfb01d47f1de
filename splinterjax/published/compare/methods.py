"""Running each method from one start until its decoy is within τ of the target."""

import hashlib
import math
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from splinterjax.core.arrays import ArrayLike, as_real
from splinterjax.core.checks import require_choice, require_count
from splinterjax.decoys.certificate import require_tau
from splinterjax.published.compare.formulas import Moments, to_numpy, total_variation
from splinterjax.published.compare.powell import Divergence
from splinterjax.published.compare.recipes import RECIPES, Recipe
from splinterjax.published.compare.report import Comparison, Run, environment
from splinterjax.stats.em.fit import fit_mixture
from splinterjax.stats.mixture import Mixture, random_mixture

# Powell keeps a square matrix over a component's parameters, which grows as dim⁴.
_MOST_DIM = 32
_RANDOM_DIM = 10
_MOST_STEPS = 500
_ACCELERATOR_BATCH = 1024
_JUDGED_DRAWS, _JUDGED_DECOYS = 10_000, 3
_TIMINGS = 5


def _distance(target: Moments, decoy: Any) -> float:
    """The estimate of total variation by which every method is judged, off the clock."""
    try:
        return total_variation(target, to_numpy(decoy), np.random.default_rng(0), _JUDGED_DRAWS)
    except ValueError:  # the decoy has diverged
        return 1.0


def _timed(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def run_powell(
    recipe: Recipe, seed: int, target: Mixture, is_compiled: bool, tau: float, seconds: float
) -> Run:
    """Powell on the objective in NumPy, or on this library's compiled one."""
    rows, exact, evaluations = recipe.draw(target), to_numpy(target), 0
    state = recipe.init(jax.random.key(seed), target, rows)
    start = to_numpy(state.mixture)

    def compiled(decoy: Moments, _: int) -> float:
        narrowed: Any = (leaf.astype(target.means.dtype) for leaf in decoy)
        return float(recipe.compiled(target, Mixture(*narrowed)))

    divergence: Divergence = compiled if is_compiled else recipe.in_numpy(exact, start)

    def counted(decoy: Moments, component: int) -> float:
        nonlocal evaluations
        evaluations += 1
        return divergence(decoy, component)

    first_call = _timed(partial(divergence, start, 0))
    trainer, curve = recipe.trainer(counted, state, rows), [(0.0, _distance(exact, start))]
    while len(curve) == 1 or (curve[-1][1] > tau and curve[-1][0] < seconds):
        began, decoy = time.perf_counter(), next(trainer)
        curve.append((curve[-1][0] + time.perf_counter() - began, _distance(exact, decoy)))
    name = "Powell, compiled" if is_compiled else "Powell, NumPy"
    return Run(name, seed, *curve[-1], curve[-1][1] > tau, evaluations, first_call, curve)


@jax.jit(static_argnums=0)
def _start(recipe: Recipe, keys: Array, *given: Any) -> Any:
    return jax.vmap(lambda key: recipe.init(key, *given))(keys)


@jax.jit(static_argnums=0)
def _advance(recipe: Recipe, states: Any, steps: int, *given: Any) -> tuple[Any, Mixture]:
    states = lax.fori_loop(
        0, steps, lambda _, x: jax.vmap(lambda y: recipe.step(y, *given))(x), states
    )
    return states, jax.vmap(lambda state: state.mixture)(states)


def run_optax(
    recipe: Recipe, seed: int, target: Mixture, batch: int, device: Any, tau: float
) -> Run:
    """Find how many steps bring a typical decoy within τ, and time a batch taking that many."""
    seeds = seed + 2**16 * np.arange(batch, dtype=np.int32)
    inputs = jax.vmap(jax.random.key)(seeds), target, recipe.draw(target)
    (keys, *given), exact = jax.device_put(inputs, device), to_numpy(target)

    def train(steps: int) -> tuple[Any, Mixture]:
        return _advance(recipe, _start(recipe, keys, *given), steps, *given)

    def judged(decoys: Mixture) -> float:
        chosen = range(min(batch, _JUDGED_DECOYS))
        return statistics.median(_distance(exact, decoys[index]) for index in chosen)

    first_call = _timed(partial(train, 0))
    states, decoys = train(0)
    steps, distances = 0, {0: judged(decoys)}
    while not steps or (distances[steps] > tau and steps < _MOST_STEPS):
        # Judging takes far longer than a step, so a long run is judged ever more seldom.
        more = min(1 + steps // 20, _MOST_STEPS - steps)
        (states, decoys), steps = _advance(recipe, states, more, *given), steps + more
        distances[steps] = judged(decoys)
    first, last = (
        statistics.median(_timed(partial(train, count)) for _ in range(_TIMINGS)) / batch
        for count in (0, steps)
    )
    times = np.interp(list(distances), [0, steps], [min(first, last), last])
    curve = list(zip(times.tolist(), distances.values(), strict=True))
    size = "one decoy" if batch == 1 else f"batch of {batch:,}"
    name = f"optax, {size}, {device.platform.upper()}"
    return Run(name, seed, *curve[-1], distances[steps] > tau, steps, first_call, curve)


def _runs(
    recipe: Recipe, seed: int, target: Mixture, tau: float, seconds: float, batch: int
) -> Iterator[Run]:
    cpu, default = jax.devices("cpu")[0], jax.devices()[0]
    for is_compiled in (False, True):
        with jax.default_device(cpu):
            run = run_powell(recipe, seed, jax.device_put(target, cpu), is_compiled, tau, seconds)
        yield run
    places = [(1, cpu), (batch, cpu)]
    if default != cpu:
        places += [(batch, default), (max(batch, _ACCELERATOR_BATCH), default)]
    for size, device in dict.fromkeys(places):
        yield run_optax(recipe, seed, target, size, device, tau)


def compare(
    data: ArrayLike | None = None,
    *,
    dim: int | None = None,
    components: int = 8,
    objective: str = "coupled",
    seeds: int = 3,
    tau: float = 0.05,
    seconds: float = 25.0,
    batch: int = 16,
    progress: Callable[[Run], object] = lambda run: None,
) -> Comparison:
    """Time Powell and optax to total variation `tau`, from the same starts, once for each seed.

    Targets are fitted to the first `dim` columns of `data`, or else are random. `objective` is
    "coupled" or "symmetric" for those divergences, or "paper" for the modified EM. Each run of
    Powell stops after `seconds`.
    """
    require_choice(objective, "objective", RECIPES)
    rows = None if data is None else as_real(data, "data")
    if rows is not None and rows.ndim != 2:
        raise ValueError(f"`data` must have shape (rows, dim), not {rows.shape}.")
    width = _RANDOM_DIM if rows is None else rows.shape[1]
    dim = width if dim is None else require_count(dim, "dim")
    if dim > (most := _MOST_DIM if rows is None else min(width, _MOST_DIM)):
        raise ValueError(f"At most {most} columns can be compared, not {dim}. Give a lower `dim`.")
    if not 0 < seconds < math.inf:
        raise ValueError(f"`seconds` must be finite and above zero, not {seconds}.")
    counts = {"components": components, "seeds": seeds, "batch": batch}
    options = {"objective": objective, "dim": dim, "tau": require_tau(tau), "seconds": seconds}
    options |= {name: require_count(count, name) for name, count in counts.items()}

    runs, digest = [], hashlib.sha256()
    for seed in range(seeds):
        key = jax.random.key(1000 + seed)
        if rows is None:
            target = random_mixture(key, dim, components)
        else:
            target = fit_mixture(key, rows[:, :dim], components).mixture
        for run in _runs(RECIPES[objective], seed, target, tau, seconds, batch):
            runs.append(run)
            progress(run)
        digest.update(b"".join(leaf.tobytes() for leaf in to_numpy(target)))
    if rows is not None:
        digest = hashlib.sha256(np.asarray(rows[:, :dim], "<f8").tobytes())
    source = {"rows": None if rows is None else len(rows), "sha256": digest.hexdigest()}
    return Comparison(options, source, environment(), tuple(runs))
