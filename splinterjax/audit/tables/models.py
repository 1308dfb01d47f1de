"""What boosted trees learn from synthetic rows, and whether they tell them from real ones."""

import numpy as np

from splinterjax.audit.tables.scales import Scale

LEAST_ROWS = 20
_MOST_TRAINING_ROWS, _MOST_DETECTION_ROWS = 20_000, 4_000
_TREES = 60
_SETTINGS = {
    "eta": 0.15,
    "grow_policy": "lossguide",
    "max_leaves": 31,
    "max_depth": 0,
    "lambda": 0,
    "nthread": 1,  # on tables this small, a busy core would hold up the others
}


def _predictions(
    rows: np.ndarray, answers: np.ndarray, unseen: np.ndarray, scales: list[Scale]
) -> np.ndarray:
    """What XGBoost, trained on `rows`, says of `unseen`. Boolean answers make it a classifier."""
    import xgboost

    is_category = np.array([scale.kind == "category" for scale in scales])
    # XGBoost reads float32, which keeps the order of ranks but not of dates or long numbers.
    features = np.vstack([rows, unseen])
    for place in np.flatnonzero(~is_category):
        values = features[:, place]
        values[:] = np.where(np.isnan(values), np.nan, np.unique(values, return_inverse=True)[1])
    types = np.where(is_category, "c", "q").tolist()
    training, test = (
        xgboost.DMatrix(part, feature_types=types, enable_categorical=True, nthread=1)
        for part in np.split(features, [len(rows)])
    )
    training.set_label(answers)
    # A leaf's weight is its count of rows, times p(1 - p) in a classifier.
    task = {"objective": "binary:logistic", "min_child_weight": 2, "base_score": 0.5}
    task = task if answers.dtype == bool else {"min_child_weight": 20}
    return xgboost.train(_SETTINGS | task, training, _TREES).predict(test)


def _auc(truths: np.ndarray, scores: np.ndarray) -> float:
    from sklearn.metrics import roc_auc_score

    return float(roc_auc_score(truths, scores))


def prediction(
    rows: np.ndarray, held_out: np.ndarray, scales: list[Scale], label: int, is_class: bool
) -> float | None:
    """The AUC for the commonest class, or the R², on `held_out` of trees trained on `rows`."""
    rows, held_out = (each[~np.isnan(each[:, label])] for each in (rows, held_out))
    rows, held_out = rows[:_MOST_TRAINING_ROWS], held_out[:_MOST_TRAINING_ROWS]
    answers, truths = rows[:, label], held_out[:, label]
    if min(len(rows), len(held_out)) < LEAST_ROWS or np.ptp(truths) == 0:
        return None
    rows, held_out = (np.delete(each, label, axis=1) for each in (rows, held_out))
    scales = scales[:label] + scales[label + 1 :]
    if is_class:
        classes, counts = np.unique(truths, return_counts=True)
        answers, truths = answers == classes[counts.argmax()], truths == classes[counts.argmax()]
        return _auc(truths, _predictions(rows, answers, held_out, scales))
    answers, truths = ((each - truths.mean()) / truths.std() for each in (answers, truths))
    guesses = _predictions(rows, answers.clip(-1e15, 1e15), held_out, scales)
    return float(1 - np.mean((guesses - truths) ** 2))


def detection(real: np.ndarray, synthetic: np.ndarray, scales: list[Scale]) -> float | None:
    """The AUC of telling the two apart, training on half of each. Their rows must be shuffled."""
    half = min(len(real), len(synthetic), _MOST_DETECTION_ROWS) // 2
    if half < LEAST_ROWS:
        return None
    rows, unseen = (
        np.vstack([real[at : at + half], synthetic[at : at + half]]) for at in (0, half)
    )
    is_synthetic = np.arange(2 * half) >= half
    return _auc(is_synthetic, _predictions(rows, is_synthetic, unseen, scales))
