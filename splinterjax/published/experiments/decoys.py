"""Figures 1 and 3, and the surrogate's recipes: decoys for mixtures fitted to the data sets."""

import functools
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure

from splinterjax.audit.leaks import classifier_test, figures, label_test
from splinterjax.decoys import DecoyRun, Stop, fit_decoy, init_decoy, step_decoy
from splinterjax.published.em import init_modified_em, modified_em, step_modified_em
from splinterjax.stats.distance import distance_correlation
from splinterjax.stats.divergences import kl_coupled
from splinterjax.stats.em.fit import fit_mixture
from splinterjax.stats.variation import total_variation

COMPONENTS = 8
REAL_DRAWS = 8000
DECOYS_PER_REAL = (1, 2, 4, 8)
EM_DRAWS = 2**17
STEPS = 40

Findings = tuple[list[dict[str, Any]], Figure | None]


class FittedSet:
    """One data set, the target fitted to it, and the draws that the EM loss takes."""

    def __init__(self, name: str, rows: np.ndarray, labels: np.ndarray, seed: int) -> None:
        self.name, self.rows, self.labels, self.seed = name, rows, labels, seed
        self.key, for_fit, for_em, self.for_real, self.for_decoys = jax.random.split(
            jax.random.key(seed), 5
        )
        self.target = fit_mixture(for_fit, rows, COMPONENTS, tol=1e-5, max_steps=500).mixture
        self.draws = self.target.sample(for_em, EM_DRAWS)

    def modified_em(self, **options: Any) -> DecoyRun:
        """The paper's trainer on this data set."""
        usual: dict[str, Any] = {"labels": self.labels, "em_data": self.draws, "max_steps": 100}
        return modified_em(self.key, self.target, self.rows, **usual | options)


def accuracy(cases: list[FittedSet]) -> Findings:
    """Figure 1a to c: how well a classifier tells decoys from real splinters."""
    figure, table = Figure(figsize=(10, 3.4), layout="constrained"), []
    panels = figure.subplots(1, len(cases), sharey=True, squeeze=False)[0]
    for axes, case in zip(panels, cases, strict=True):
        decoys = {
            "untrained": init_decoy(case.key, case.target).mixture,
            "fit_decoy": fit_decoy(case.key, case.target).mixture,
            "modified EM": case.modified_em().mixture,
        }
        real = case.target.sample(case.for_real, REAL_DRAWS)
        for trainer, decoy in decoys.items():
            draws = decoy.sample(case.for_decoys, max(DECOYS_PER_REAL) * REAL_DRAWS)
            counts = REAL_DRAWS * np.array(DECOYS_PER_REAL)
            tests = [classifier_test(real, draws[:count], seed=case.seed) for count in counts]
            middle, low, high = np.array(tests).T
            axes.errorbar(counts, middle, [middle - low, high - middle], fmt="o-", label=trainer)
            cells = {f"{count:,} decoys": x for count, x in zip(counts, middle, strict=True)}
            table.append({"Data": case.name, "Decoy": trainer} | cells)
        axes.axhline(0.5, color="black", linewidth=0.8)
        axes.set(title=case.name, xlabel=f"Decoys, against {REAL_DRAWS:,} real", xscale="log")
        axes.set_xticks(counts, [f"{count:,}" for count in counts])
        axes.minorticks_off()
    panels[0].set(ylabel="Balanced accuracy, 95% interval", ylim=(0.45, 1))
    panels[-1].legend()
    return table, figure


def divergence(cases: list[FittedSet]) -> Findings:
    """Figure 1d: the divergence from the target at each step."""
    figure, table = Figure(figsize=(10, 3.4), layout="constrained"), []
    panels = figure.subplots(1, 2)
    for index, case in enumerate(cases):
        key, target = case.key, case.target
        trainers: dict[str, tuple[Any, Any]] = {
            "fit_decoy": (init_decoy(key, target), step_decoy),
            "modified EM": (
                init_modified_em(key, target, case.rows, labels=case.labels),
                functools.partial(step_modified_em, em_data=case.draws),
            ),
        }
        for style, (trainer, (state, step)) in zip(("-", "--"), trainers.items(), strict=True):
            path = []
            for _ in range(STEPS + 1):
                tv = total_variation(case.for_real, target, state.mixture).estimate
                path.append((float(kl_coupled(target, state.mixture)), float(tv)))
                state, _ = step(state, target)
            for axes, values in zip(panels, np.array(path).T, strict=True):
                axes.plot(values, style, color=f"C{index}", label=f"{case.name}, {trainer}")
            names = "KL at 0", "TV at 0", f"KL at {STEPS}", f"TV at {STEPS}"
            ends = dict(zip(names, path[0] + path[-1], strict=True))
            table.append({"Data": case.name, "Decoy": trainer} | ends)
    panels[0].set(xlabel="Step", ylabel="KL divergence, upper bound", yscale="log")
    panels[0].set_ylim(1e-4, 3)  # lower values are float32's rounding
    panels[1].set(xlabel="Step", ylabel="Total variation", yscale="log")
    figure.legend(handles=panels[1].get_lines(), loc="outside right center")
    return table, figure


def recipes(cases: list[FittedSet]) -> Findings:
    """Which forms of the surrogate reach a total variation of 0.05."""
    table = []
    for case in cases:
        forms: dict[str, dict[str, Any]] = {
            "DCor + 100 × EM on draws": {},
            "DCor + 100 × EM on the data": {"em_data": case.rows},
            "DCor + 1 × EM on draws": {"em_weight": 1.0},
            "DCor alone": {"em_weight": 0.0},
            "DCov + 100 × EM on draws": {"kind": "dcov"},
        }
        for form, options in forms.items():
            run = case.modified_em(**options)
            outcome: dict[str, Any] = {"Steps": int(run.steps), "TV bound": float(run.tv_bound)}
            outcome |= {"Outcome": Stop(int(run.stop)).name.lower().replace("_", " ")}
            table.append({"Data": case.name, "Objective": form} | outcome)
    return table, None


def labels(cases: list[FittedSet]) -> Findings:
    """Figure 3, on the last data set. Distance correlations are exact, over all the rows."""
    table = []
    for case in cases:
        samples = {}
        for penalty in (None, case.labels):
            run = case.modified_em(labels=penalty)
            samples[penalty is not None] = run.state.samples[run.mixture.weights.argmax()]
        # Each statistic is quadratic in the rows.
        permutations = int(np.clip(1e10 / len(case.rows) ** 2, 3, 99))
        test = label_test(samples[True], case.labels, permutations=permutations, seed=case.seed)
        as_high = round(test.p_value * (permutations + 1)) - 1
        one_hot = case.labels[:, None] == np.unique(case.labels)
        table.append(
            {
                "Data": case.name,
                "Rows": len(case.rows),
                "Without the penalty": float(distance_correlation(samples[False], one_hot)),
                "With it": test.score,
                "Mean with labels shuffled": test.chance,
                "Shuffles that score as high": f"{as_high} of {permutations}",
            }
        )
    return table, figures.plot_classes(case.rows, np.asarray(samples[True]), case.labels)
