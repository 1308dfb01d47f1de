"""Time to equal total variation: Powell on CPU, optax on CPU, and optax on an accelerator.

Powell runs first, until it reaches --tau or --seconds. Each other row is the time to reach the
same distance, or --tau, from the same start. From one row to the next only one thing changes: the
optimiser (with its compiler and float type), then batching, then hardware.
"""

import argparse
import json
import statistics
from functools import partial
from pathlib import Path

import jax
import numpy as np

import splinterjax as sj
from benchmarks import powell
from benchmarks.harness import duration, environment, race
from benchmarks.reference import to_numpy
from splinterjax import published
from splinterjax.cli.tables import read_table

MAX_STEPS = 500


def default_objective(key, target):
    """The optax method as (init, step), and Powell's trainer from the same start."""
    start = to_numpy(sj.init_decoy(key, target).mixture)
    init, step = sj.init_decoy, sj.step_decoy
    return init, step, powell.default_objective(to_numpy(target), start)


def modified_em(key, target):
    rows = np.asarray(target.sample(jax.random.key(0), 2**15))
    init = partial(published.init_modified_em, data=rows[: 4 * target.dim + 8])
    state = init(key, target)
    start = to_numpy(state.mixture), state.samples, rows.astype(np.float64)
    step = partial(published.step_modified_em, em_data=rows)
    return init, step, powell.modified_em(to_numpy(target), *start)


def steps_to(goal, key, target, init, step):
    state = init(key, target)
    for steps in range(1, MAX_STEPS + 1):
        state, _ = step(state, target)
        if (tv := powell.distance(to_numpy(target), to_numpy(state.mixture))) <= goal:
            return steps, tv
    return MAX_STEPS, tv


def measure(method, target, seed, options):
    key = jax.random.key(seed)
    init, step, trainer = method(key, target)
    reached, seconds = powell.run(trainer, to_numpy(target), options.tau, options.seconds)
    yield {"method": "Powell, CPU", "tv": reached, "seconds": seconds}
    steps, tv = steps_to(max(reached, options.tau), key, target, init, step)

    def train(key, target):
        first = init(key, target)
        return jax.lax.fori_loop(0, steps, lambda _, s: step(s, target)[0], first).mixture

    for device in dict.fromkeys([jax.devices("cpu")[0], jax.devices()[0]]):
        batch = options.batch or (16 if device.platform == "cpu" else 1024)
        many = jax.vmap(train, (0, None)), jax.random.split(key, batch)
        for name, (function, keys) in {"one": (train, key), f"batch of {batch}": many}.items():
            inputs = jax.device_put((keys, target), device)
            with jax.default_device(device):
                row = race(name, partial(jax.jit(function), *inputs), seconds=1)
            times = {"seconds": row.ours / keys.size, "first_call": row.first_call}
            yield {"method": f"optax, {device.platform.upper()}, {name}", "tv": tv, **times}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    parser.add_argument("--data", type=Path, help="a table to fit targets to; default random ones")
    parser.add_argument("--label", help="a column of --data to set aside")
    parser.add_argument("--dim", type=int, help="default 10, or all the columns of --data")
    parser.add_argument("--components", type=int, default=8, help="of the target")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--tau", type=float, default=0.05)
    parser.add_argument("--seconds", type=float, default=60, help="Powell's limit for each run")
    parser.add_argument("--batch", type=int, help="default 16 on a CPU, otherwise 1,024")
    parser.add_argument("--json", type=Path, help="also write every run to this file")
    options = parser.parse_args()
    try:
        rows = options.data and read_table(options.data, options.label).values[:, : options.dim]
    except (OSError, ValueError) as error:
        parser.error(str(error))

    report = {"environment": environment(), "options": vars(options), "runs": []}
    print(json.dumps(report["environment"]), end="\n\n")
    print("| Objective | Method | TV | Time per decoy | First call | Speed-up |")
    print("| --- " * 6 + "|")
    for name, method in [("default", default_objective), ("§6.3", modified_em)]:
        runs = []
        for seed in range(options.seeds):
            key = jax.random.key(1000 + seed)
            if rows is None:
                target = sj.random_mixture(key, options.dim or 10, options.components)
            else:
                target = sj.fit_mixture(key, rows, options.components).mixture
            runs.append(list(measure(method, target, seed, options)))
            report["runs"] += [{"objective": name, "seed": seed, **row} for row in runs[-1]]
        for same in zip(*runs, strict=True):
            tv, seconds, first = (
                statistics.median(row.get(field, 0) for row in same)
                for field in ("tv", "seconds", "first_call")
            )
            ratios = [
                run[0]["seconds"] / row["seconds"] for run, row in zip(runs, same, strict=True)
            ]
            cells = name, same[0]["method"], f"{tv:.3f}", duration(seconds), duration(first or None)
            print("|", " | ".join(cells), f"| {statistics.median(ratios):,.0f}× |", flush=True)
    if options.json:
        options.json.write_text(json.dumps(report, indent=1, default=str))


if __name__ == "__main__":
    main()
