"""What privacy costs on real tables: `python -m benchmarks.accuracy.private_mixtures --data DIR`.

DIR holds Skin_NonSkin.txt, EEG_Eye_State.arff and the banking77_* embeddings and labels.
"""

import argparse
from functools import partial
from pathlib import Path

import jax
import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.mixture import GaussianMixture

from benchmarks.harness import duration, print_cells, timed
from splinterjax.cli.tables import read_table
from splinterjax.keys import secret_key
from splinterjax.stats.private import fit_private_classes, fit_private_mixture

COMPONENTS = 8
DRAWS_OF_A_CLASS = 120


def trimmed_mean(log_densities):
    """Without the worst 1%, which a few outliers would otherwise decide."""
    return np.sort(log_densities)[len(log_densities) // 100 :].mean()


def density_gap(rows, bounds, rng):
    """A private fit of three quarters of the rows, and its held-out gap to scikit-learn's fits."""
    train, test = np.split(rng.permutation(rows.clip(*bounds)), [len(rows) * 3 // 4])
    plain = [GaussianMixture(COMPONENTS, random_state=seed).fit(train) for seed in range(3)]
    reference = np.median([trimmed_mean(each.score_samples(test)) for each in plain])
    return (
        lambda key, epsilon: fit_private_mixture(key, train, COMPONENTS, epsilon, bounds=bounds),
        lambda mixture: trimmed_mean(mixture.log_prob(test)) - reference,
    )


def classifier_accuracy(folder, rng):
    """One spherical component a class, and the accuracy on real queries of a model of its draws."""
    corpus, queries = (np.load(folder / f"banking77_{part}.npy") for part in ("corpus", "queries"))
    marks, truths = (
        (folder / f"banking77_{part}_labels.txt").read_text().splitlines()
        for part in ("corpus", "queries")
    )
    names, labels = np.unique(marks, return_inverse=True)

    def accuracy(fit):
        drawn = np.repeat(np.arange(len(names)), DRAWS_OF_A_CLASS)
        means = np.asarray(fit.joint.means)[drawn]
        deviations = np.sqrt(fit.joint.covariances.reshape(len(names), -1)[:, :1])[drawn]
        draws = means + deviations * rng.standard_normal(means.shape, np.float32)
        return LogisticRegression(C=10).fit(draws, names[drawn]).score(queries, truths)

    options = {"norm": 1, "covariance": "spherical"}
    return (
        lambda key, epsilon: fit_private_classes(key, corpus, labels, 77, 1, epsilon, **options),
        accuracy,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--keys", type=int, default=5)
    parser.add_argument("--only", choices=["Skin", "EEG", "Banking77"])
    options, rng = parser.parse_args(), np.random.default_rng(0)

    def table(name):
        return read_table(options.data / name, "-1").values

    def jittered(rows):
        return rows + rng.uniform(-0.5, 0.5, rows.shape)

    cases = {
        "Skin": lambda: density_gap(jittered(table("Skin_NonSkin.txt")), (-0.5, 255.5), rng),
        "EEG": lambda: density_gap(table("EEG_Eye_State.arff"), (3500, 5000), rng),
        "Banking77": lambda: classifier_accuracy(options.data, rng),
    }
    keys = jax.random.split(secret_key(bytes(32)), options.keys)
    print_cells(["Table", "ε", "Median", "Worst", "Time", "Slowest call"])
    for name in [options.only] if options.only else cases:
        fit, score = cases[name]()
        for epsilon in (1, 4):
            fits, times = zip(*(timed(partial(fit, key, epsilon)) for key in keys), strict=True)
            scores = [score(each) for each in fits]
            figures = f"{np.median(scores):.3f}", f"{min(scores):.3f}"
            print_cells([name, str(epsilon), *figures, *map(duration, (min(times), max(times)))])


if __name__ == "__main__":
    main()
