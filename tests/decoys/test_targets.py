from types import SimpleNamespace

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.mixture import GaussianMixture

import splinterjax as sj
from splinterjax.decoys import guard, targets
from splinterjax.decoys.schema import LEAST_ROWS, observed_columns
from tests.cli.training import two_clusters

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    "outliers", [[[1e4, 0]], [[1e4, 0], [0, -1e4], [9, 300]], [[500, 500]] * 4]
)
def test_no_component_rests_on_a_handful_of_rows(outliers):
    rows = two_clusters()
    rows[: len(outliers)] = outliers
    target = sj.fit_target(KEY, rows, 2)
    assert target.schema.rows == len(rows) - len(outliers)
    assert target.weights.min() * target.schema.rows >= LEAST_ROWS
    np.testing.assert_allclose(np.sort(target.means, axis=0), [[0, 0], [8, 8]], atol=0.2)
    np.testing.assert_allclose(target.covariances, [np.eye(2)] * 2, atol=0.25)
    assert all(-5 <= column.lower < column.upper <= 13 for column in target.schema.columns)


def test_a_small_cluster_past_the_allowance_is_merged_and_not_left_out():
    rows = two_clusters()
    rows[1::2] -= 8
    rows[:9] += 12
    target = sj.fit_target(KEY, rows, 2)
    assert (target.components, target.schema.rows) == (1, 600)


def test_auto_finds_the_count_of_clusters(monkeypatch):
    def fit_without_compiling(key, rows, count, *_, **__):
        fit = GaussianMixture(count, random_state=0).fit(rows)
        moments = map(np.float32, (fit.weights_, fit.means_, fit.covariances_))
        return SimpleNamespace(mixture=sj.Mixture(*moments), converged=True)

    monkeypatch.setattr(guard, "fit_mixture", fit_without_compiling)
    rows = two_clusters()
    rows[1::4] -= 16
    assert sj.fit_target(KEY, rows).components == 3


@given(st.integers(0, 99), st.integers(-9, 9), st.sampled_from([0, 1, -1, 1e3]))
def test_a_range_holds_the_rows_and_stores_no_extreme(seed, power, offset):
    values = (np.random.default_rng(seed).lognormal(size=(50, 1)).round(2) + offset) * 10.0**power
    (column,) = observed_columns(values, np.ones(50, bool), ["x"])
    low, high = values.min(), values.max()
    assert low - (high - low) / 4 <= column.lower < low
    assert high < column.upper <= high + (high - low) / 4
    assert column.lower >= 0 or low < 0


def test_draws_keep_a_frames_names_ranges_and_constants(tmp_path, rng):
    frame = pd.DataFrame({"income": rng.lognormal(10, 1, 600), "day": 20240101})
    sj.save(tmp_path / "target", sj.fit_target(KEY, frame, 2))
    run = sj.train_decoys(tmp_path / "run", sj.load(tmp_path / "target"), 3)
    drawn = run.sample(KEY, 5000).to_pandas()
    assert (list(drawn), set(drawn["day"])) == (["income", "day"], {20240101})
    assert 0 <= drawn["income"].min() < drawn["income"].max() < 1.25 * frame["income"].max()
    assert drawn["income"].mean() == pytest.approx(frame["income"].mean(), rel=0.1)
    assert drawn.equals(sj.load_run(tmp_path / "run").sample(KEY, 5000).to_pandas())


def test_labels_become_classes():
    target = sj.fit_target(KEY, two_clusters(), 1, labels=["low", "high"] * 300)
    assert (target.schema.label, target.schema.classes) == ("label", ("high", "low"))
    np.testing.assert_allclose(target.means, [[8, 8], [0, 0]], atol=0.2)


@pytest.mark.parametrize("pair", [("A", "a"), ("250.0", "250.00"), (2**60, 2**60 + 1)])
def test_labels_that_differ_are_never_merged(pair):
    target = sj.fit_target(KEY, two_clusters(), 1, labels=pair * 300)
    assert target.schema.classes == tuple(map(str, pair))
    np.testing.assert_allclose(target.means, [[0, 0], [8, 8]], atol=0.2)


def test_a_folder_gives_its_target_again_only_for_the_same_fit(tmp_path, monkeypatch):
    rows, seen = two_clusters(), []
    target = sj.fit_target(KEY, rows, 2, folder=tmp_path, progress=seen.append)
    assert seen[0] == ("Fitting 2 components, step", 0, 100)
    sj.train_decoys(tmp_path, target, 3)
    monkeypatch.delattr(guard, "fit_mixture")
    again = sj.fit_target(KEY, rows, 2, folder=tmp_path)
    assert (again.schema, again.means.tolist()) == (target.schema, target.means.tolist())
    for other in ((KEY, rows + 1, 2), (jax.random.key(1), rows, 2), (KEY, rows, 3)):
        with pytest.raises(ValueError, match="holds a run with other"):
            sj.fit_target(*other, folder=tmp_path)


def test_a_private_target_is_fitted_once_and_keeps_only_what_is_public(tmp_path, monkeypatch):
    options = {"epsilon": 8, "bounds": (-4, [12, 13]), "folder": tmp_path}
    rows = two_clusters()
    rows[0] = np.nan
    target = sj.fit_target(sj.secret_key(), rows, 2, **options)
    assert (target.schema.rows, target.schema.epsilon) == (None, 8)
    assert [(each.lower, each.upper) for each in target.schema.columns] == [(-4, 12), (-4, 13)]
    assert "sha256" not in (tmp_path / "run.json").read_text()
    monkeypatch.delattr(targets, "fit_private_classes")
    np.testing.assert_array_equal(
        sj.fit_target(sj.secret_key(), rows, 2, **options).means, target.means
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"components": "many"}, "a count or"),
        ({"epsilon": 1, "norm": 1}, "give `components`"),
        ({"epsilon": 1, "components": 1, "labels": [0] * 600}, "give `classes`"),
        ({"epsilon": 1, "components": 1, "held_out": [0]}, "no privacy"),
        ({"held_out": np.arange(600) % 10 == 0}, "For a mask"),
        ({"held_out": [600]}, "positions among 600 rows"),
        ({"bounds": (0, 1)}, "pass `epsilon`"),
        ({"names": ["a"]}, "2 columns"),
        ({"labels": [0]}, r"\(600,\)"),
        ({"labels": [0] * 600, "classes": ["a", "A"]}, "once"),
        ({"classes": ["a"]}, "pass `labels`"),
        ({"rows": np.full((20, 2), np.inf)}, "Row 0 of `rows`"),
        ({"rows": np.ones((0, 2))}, "needs 10 rows"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        sj.fit_target(KEY, **{"rows": two_clusters()} | options)
