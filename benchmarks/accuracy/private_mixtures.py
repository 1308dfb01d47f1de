"""What privacy costs: `python -m benchmarks.accuracy.private_mixtures --data DIR`.

DIR holds Skin_NonSkin.txt, EEG_Eye_State.arff, adult.csv and the banking77_* embeddings and labels.
Every score counts all the rows.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.mixture import GaussianMixture

import splinterjax as sj
from benchmarks.harness import print_cells
from splinterjax.tables.files import read_numbers

COMPONENTS = 8
DRAWS_OF_A_CLASS = 120


def held_out_density(rows, bounds, rng):
    """The mean log density of a quarter of the rows, less that under scikit-learn's fit."""
    train, test = np.split(rng.permutation(rows.clip(*bounds)), [len(rows) * 3 // 4])
    plain = GaussianMixture(COMPONENTS, random_state=0).fit(train).score(test)

    def score(key, epsilon):
        fit = sj.fit_private_mixture(key, train, COMPONENTS, epsilon, bounds=bounds)
        return np.mean(fit.log_prob(test)) - plain

    return score


def error_of_means(rows, bounds, components):
    """The largest error of a column's mean, in that column's deviations."""

    def score(key, epsilon):
        fit = sj.fit_private_mixture(key, rows, components, epsilon, bounds=bounds)
        return np.max(np.abs(fit.mean() - rows.mean(axis=0)) / rows.std(axis=0))

    return score


def rate_of_flag(components, rng):
    """The fitted mean of a flag that is 1 in 1% of the rows, over its true mean."""
    rows = np.column_stack([rng.random(20_000) < 0.01, rng.standard_normal((20_000, 5))])
    bounds = [0] + [-6] * 5, [1] + [6] * 5

    def score(key, epsilon):
        fit = sj.fit_private_mixture(key, rows, components, epsilon, bounds=bounds)
        return fit.mean()[0] / rows[:, 0].mean()

    return score


def classifier_accuracy(folder, rng):
    """One spherical component a class, and the accuracy on real queries of a model of its draws."""
    corpus, queries = (np.load(folder / f"banking77_{part}.npy") for part in ("corpus", "queries"))
    marks, truths = (
        (folder / f"banking77_{part}_labels.txt").read_text().splitlines()
        for part in ("corpus", "queries")
    )
    names, labels = np.unique(marks, return_inverse=True)
    drawn = np.tile(names, DRAWS_OF_A_CLASS)

    def score(key, epsilon):
        options = {"epsilon": epsilon, "norm": 1, "covariance": "spherical"}
        fit = sj.fit_private_classes(key, corpus, labels, len(names), **options)
        draws = fit.mixtures.sample(jax.random.key(rng.integers(2**31)), DRAWS_OF_A_CLASS)
        model = LogisticRegression(C=10).fit(np.reshape(draws, (len(drawn), -1)), drawn)
        return model.score(queries, truths)

    return score


def cases(folder):
    """Each case's name, and a function from a generator to its score of a key and an ε."""

    def table(name):
        return read_numbers(folder / name, label="-1").values

    def skin(rng):
        rows = table("Skin_NonSkin.txt")
        return held_out_density(rows + rng.uniform(-0.5, 0.5, rows.shape), (-0.5, 255.5), rng)

    def adult(_):
        rows = pd.read_csv(folder / "adult.csv").select_dtypes("number").to_numpy(float)
        return error_of_means(rows, (0, 1e5), COMPONENTS)

    def loose(count):
        return lambda rng: error_of_means(rng.normal(40, 10, (count, 6)), (0, 8e7), 1)

    return {
        "skin": skin,
        "eeg": lambda rng: held_out_density(table("EEG_Eye_State.arff"), (3500, 5000), rng),
        "adult": adult,
        **{f"loose-{count}": loose(count) for count in (5000, 1000)},
        **{f"flag-{k}": lambda rng, k=k: rate_of_flag(k, rng) for k in (1, COMPONENTS)},
        "banking77": lambda rng: classifier_accuracy(folder, rng),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--keys", type=int, default=5)
    parser.add_argument("--only", choices=cases(Path()))
    options = parser.parse_args()
    keys = jax.random.split(sj.secret_key(bytes(32)), options.keys)
    print_cells(["Case", "ε", "Mean", "Median", "Least", "Most"])
    for name, prepare in cases(options.data).items():
        if options.only in (None, name):
            score = prepare(np.random.default_rng(0))
            for epsilon in (1, 4):
                scores = [float(score(key, epsilon)) for key in keys]
                figures = (summary(scores) for summary in (np.mean, np.median, min, max))
                print_cells([name, str(epsilon), *(f"{figure:.3f}" for figure in figures)])


if __name__ == "__main__":
    main()
