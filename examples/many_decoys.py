"""Train 2,000 decoys at once under each of three objectives, and plot their convergence."""

import argparse
from functools import partial

import jax
import numpy as np
from matplotlib.figure import Figure

import splinterjax as sj

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--decoys", type=int, default=2000)
parser.add_argument("--plot", default="convergence.png")
options = parser.parse_args()

STEPS, TAU = 80, 0.05
target = sj.random_mixture(jax.random.key(0), dim=10, components=4)
keys = jax.random.split(jax.random.key(1), options.decoys)
objectives = {"default": None, "plain D_avg": sj.kl_average, "DCor surrogate": sj.kl_surrogate}

figure = Figure(figsize=(6.5, 4), layout="constrained")
axes = figure.subplots()
certified = {}
for name, objective in objectives.items():
    train = partial(sj.fit_decoy, target=target, tau=TAU, objective=objective, max_steps=STEPS)
    runs = jax.vmap(train)(keys)
    certified[name] = int(runs.converged.sum())
    print(f"{name}: {certified[name]:,} of {options.decoys:,} certified")

    # The distance is estimated every tenth step. A certified decoy stops, and keeps its last.
    steps = np.arange(10, STEPS + 1, 10)
    slots = np.minimum(steps, np.asarray(runs.steps)[:, None]) - 1
    distances = np.take_along_axis(np.asarray(runs.history.tv), slots, axis=1)
    low, median, high = np.percentile(distances, [5, 50, 95], axis=0)
    axes.plot(steps, median, marker="o", label=f"{name}: {certified[name]:,} certified")
    axes.fill_between(steps, low, high, alpha=0.25)

axes.axhline(TAU, color="grey", linestyle="--", label=f"τ = {TAU}")
axes.set(xlabel="Step", ylabel="Total variation from the target", yscale="log")
axes.set_title(f"{options.decoys:,} decoys each: median, and 5th to 95th percentile")
axes.legend()
figure.savefig(options.plot, dpi=110)
assert certified["default"] >= 0.95 * options.decoys
assert certified["plain D_avg"] == certified["DCor surrogate"] == 0
