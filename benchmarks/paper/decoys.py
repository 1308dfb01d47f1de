"""Figures 1 and 3, and the surrogate's recipes: decoys for mixtures fitted to the data sets."""

import functools

import jax
import numpy as np
from matplotlib.figure import Figure

import splinterjax as sj
from splinterjax import published
from splinterjax.audit.leaks import classifier_test, figures, label_test

COMPONENTS = 8
REAL_DRAWS = 8000
DECOYS_PER_REAL = (1, 2, 4, 8)
EM_DRAWS = 2**17
STEPS = 40


class Case:
    """One data set, the target fitted to it, and the draws that the EM loss takes."""

    def __init__(self, name, rows, labels, seed):
        self.name, self.rows, self.labels, self.seed = name, rows, labels, seed
        self.key, for_fit, for_em, self.for_real, self.for_decoys = jax.random.split(
            jax.random.key(seed), 5
        )
        self.target = sj.fit_mixture(for_fit, rows, COMPONENTS, tol=1e-5, max_steps=500).mixture
        self.draws = self.target.sample(for_em, EM_DRAWS)

    def modified_em(self, **options):
        options = {"labels": self.labels, "em_data": self.draws, "max_steps": 100} | options
        return published.modified_em(self.key, self.target, self.rows, **options)


def accuracy(cases):
    """Figure 1a to c."""
    figure, table = Figure(figsize=(10, 3.4), layout="constrained"), []
    panels = figure.subplots(1, len(cases), sharey=True, squeeze=False)[0]
    for axes, case in zip(panels, cases, strict=True):
        decoys = {
            "untrained": sj.init_decoy(case.key, case.target).mixture,
            "fit_decoy": sj.fit_decoy(case.key, case.target).mixture,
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


def divergence(cases):
    """Figure 1d."""
    figure, table = Figure(figsize=(10, 3.4), layout="constrained"), []
    panels = figure.subplots(1, 2)
    for index, case in enumerate(cases):
        key, target = case.key, case.target
        trainers = {
            "fit_decoy": (sj.init_decoy(key, target), sj.step_decoy),
            "modified EM": (
                published.init_modified_em(key, target, case.rows, labels=case.labels),
                functools.partial(published.step_modified_em, em_data=case.draws),
            ),
        }
        for style, (trainer, (state, step)) in zip(("-", "--"), trainers.items(), strict=True):
            path = []
            for _ in range(STEPS + 1):
                tv = sj.total_variation(case.for_real, target, state.mixture).estimate
                path.append((float(sj.kl_coupled(target, state.mixture)), float(tv)))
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


def recipes(cases):
    """Which forms of the surrogate reach a total variation of 0.05."""
    table = []
    for case in cases:
        forms = {
            "DCor + 100 × EM on draws": {},
            "DCor + 100 × EM on the data": {"em_data": case.rows},
            "DCor + 1 × EM on draws": {"em_weight": 1.0},
            "DCor alone": {"em_weight": 0.0},
            "DCov + 100 × EM on draws": {"kind": "dcov"},
        }
        for form, options in forms.items():
            run = case.modified_em(**options)
            outcome = {"Steps": int(run.steps), "TV bound": float(run.tv_bound)}
            table.append({"Data": case.name, "Objective": form} | outcome)
    return table, None


def labels(cases):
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
                "Without the penalty": float(sj.distance_correlation(samples[False], one_hot)),
                "With it": test.score,
                "Mean with labels shuffled": test.chance,
                "Shuffles that score as high": f"{as_high} of {permutations}",
            }
        )
    return table, figures.classes(case.rows, np.asarray(samples[True]), case.labels)
