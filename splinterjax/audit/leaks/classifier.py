"""Whether a tuned classifier can tell real splinters from decoys."""

import math
import statistics
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from splinterjax.audit.inputs import as_matrix

_LEAST_ROWS = 50
# The depth and learning rate. Early stopping picks the number of trees.
_GRID = ((2, 0.3), (4, 0.2), (7, 0.1))


class ClassifierTest(NamedTuple):
    """Balanced accuracy on held-out rows, which is ½ by chance, and a confidence interval.

    Attributes:
        accuracy: The mean of the shares of real rows and of decoys that were named rightly.
        low: The interval's lower end.
        high: Its upper end.
    """

    accuracy: float
    low: float
    high: float


def classifier_test(
    real: ArrayLike, decoys: ArrayLike, *, confidence: float = 0.95, seed: int = 0
) -> ClassifierTest:
    """Train XGBoost on half of the rows, tune it on a sixth, and score it once on the rest.

    An accuracy near ½ shows that this classifier fails. Only `total_variation` bounds them all.

    Args:
        real: At least 50 independent rows, of shape (n, columns).
        decoys: At least 50 more, of shape (m, columns).
        confidence: The chance that the interval holds the true accuracy.
        seed: Seeds the split and the training.

    Returns:
        The accuracy and its interval.

    >>> real, decoys = np.random.default_rng(0).standard_normal((2, 600, 2))
    >>> classifier_test(real, decoys + 1).low > 0.6
    True
    """
    import xgboost

    sides = as_matrix(real, "real"), as_matrix(decoys, "decoys")
    shapes = [side.shape for side in sides]
    if any(s[0] < _LEAST_ROWS or s[1] != shapes[0][1] for s in shapes):
        raise ValueError(
            f"`real` and `decoys` must each have {_LEAST_ROWS} rows or more, of one width, "
            f"not shapes {shapes[0]} and {shapes[1]}."
        )
    if not 0 < confidence < 1:
        raise ValueError(f"`confidence` must lie in (0, 1), not {confidence}.")

    rng = np.random.default_rng(seed)
    parts = [np.split(rng.permutation(s), [len(s) // 2, 2 * len(s) // 3]) for s in sides]
    centre, units, axes = _principal_axes(np.vstack([part[0] for part in parts]))

    def table(pair: tuple[np.ndarray, np.ndarray]) -> xgboost.DMatrix:
        rows, sizes = np.vstack(pair) - centre, [len(side) for side in pair]
        # Trees split along columns, so they also get the principal axes and the distance.
        turned = rows @ axes
        features = np.column_stack([rows / units, turned, np.linalg.norm(turned, axis=1)])
        features = features.clip(-1e38, 1e38)  # XGBoost reads float32
        weights = np.repeat(len(rows) / 2 / np.array(sizes), sizes)
        return xgboost.DMatrix(features, np.repeat([0, 1], sizes), weight=weights, nthread=1)

    train, tune, test = map(table, zip(*parts, strict=True))
    common = {"objective": "binary:logistic", "max_bin": 64, "nthread": 1, "seed": seed}
    models = [
        xgboost.train(
            common | {"max_depth": depth, "eta": rate},
            train,
            num_boost_round=200,
            evals=[(tune, "tune")],
            early_stopping_rounds=10,
            verbose_eval=False,
        )
        for depth, rate in _GRID
    ]
    best = min(models, key=lambda model: model.best_score)
    guesses = best.predict(test, iteration_range=(0, best.best_iteration + 1)) > 0.5
    hits = [guesses[test.get_label() == kind] == kind for kind in (0, 1)]
    accuracy = float(np.mean([hit.mean() for hit in hits]))
    # Two more hits and misses keep the interval open when a class is always or never right.
    rates = [((hit.sum() + 2) / (len(hit) + 4), len(hit) + 4) for hit in hits]
    error = math.sqrt(sum(rate * (1 - rate) / count for rate, count in rates)) / 2
    margin = error * statistics.NormalDist().inv_cdf((1 + confidence) / 2)
    return ClassifierTest(accuracy, max(accuracy - margin, 0), min(accuracy + margin, 1))


def _principal_axes(rows: np.ndarray) -> tuple[np.ndarray, ...]:
    """The centre, units and whitening axes of the rows' bulk, which outliers do not sway."""
    low, centre, high = np.quantile(rows, [0.001, 0.5, 0.999], axis=0)
    _, values, axes = np.linalg.svd(rows.clip(low, high) - centre, full_matrices=False)
    axes = axes.T * math.sqrt(len(rows)) / np.where(values > 1e-9 * values[0], values, 1)
    return centre, np.ldexp(1.0, np.frexp(high - low)[1]), axes
