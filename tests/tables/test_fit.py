import math
from pathlib import Path

import dp_accounting
import jax
import numpy as np
import pandas as pd
import pytest

import splinterjax as sj
from splinterjax.tables.stages import fit_surveyed
from tests.tables.surveying import survey

ROWS = 20_000
KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    length, level = rng.lognormal(1, 0.3, ROWS), rng.integers(0, 4, ROWS)
    left, right = rng.random((2, ROWS)) < [[0.3], [0.4]]
    return pd.DataFrame(
        {
            "length": length.round(3),
            "width": (length * rng.normal(1, 0.005, ROWS)).round(3),
            "level": level,
            "school": np.array(["none", "=primary", "college", "doctor"])[level],
            "pay": np.where(level == 0, np.nan, (1000 * level + rng.normal(0, 200, ROWS)).round()),
            "left": left,
            "right": right,
            "either": left ^ right,
            "rare": rng.random(ROWS) < 0.01,
        }
    )


@pytest.fixture(scope="module")
def found(table):
    return survey(table)


@pytest.fixture(scope="module")
def decoy(found):
    return fit_surveyed(found, lambda _: None)


@pytest.fixture(scope="module")
def rows(decoy):
    return decoy.sample(KEY).to_pandas()


def test_rows_have_the_tables_columns_and_about_its_length(table, rows):
    assert list(rows) == list(table)
    assert abs(len(rows) - ROWS) < 300
    assert rows.rare.mean() == pytest.approx(0.01, rel=1 / 3)


def test_rows_do_not_contradict_themselves(rows):
    levels = rows.school.map({"none": 0, "=primary": 1, "college": 2, "doctor": 3})
    assert (levels == rows.level).mean() > 0.96
    assert (rows.pay.isna() == (rows.level == 0)).mean() > 0.97
    assert (abs(rows.pay - 1000 * rows.level) > 700).mean() < 0.06


def test_a_relation_thinner_than_the_bins_is_kept(rows):
    assert abs(rows.width / rows.length - 1).median() < 0.01


def test_three_way_tables_are_learnt(rows):
    assert (rows.either == rows.left ^ rows.right).mean() > 0.95


def test_the_ledger_composes_to_epsilon_and_delta(found, decoy):
    ledger = found.curator.accountant.ledger
    total = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
    deviations, counts = np.unique([each.signal**-0.5 for each in ledger], return_counts=True)
    for deviation, count in zip(deviations, counts, strict=True):
        total.compose(dp_accounting.GaussianDpEvent(deviation), int(count))
    searched = math.fsum(each.delta for each in ledger)
    assert 0 < searched <= decoy.delta / 2
    assert total.get_epsilon(decoy.delta / 2) == pytest.approx(decoy.epsilon, rel=0.005)


def test_a_saved_decoy_draws_the_same_rows(decoy, tmp_path):
    sj.save(tmp_path / "decoy", decoy)
    loaded = sj.load(tmp_path / "decoy")
    assert loaded.sample(KEY, 50).equals(decoy.sample(KEY, 50))
    assert not loaded.sample(jax.random.key(1), 50).equals(decoy.sample(KEY, 50))
    assert str(loaded) == str(decoy)


def test_a_decoy_of_format_1_opens():
    decoy = sj.load(Path(__file__).with_name("decoy_1.safetensors"))
    rows = decoy.sample(KEY, 2000).to_pandas()
    assert set(rows.town) == {"Bath", "York"}
    assert rows.height.mean() == pytest.approx(170, abs=1)
    assert rows.height.corr(rows.weight) > 0.5


@pytest.mark.parametrize("count", [0, 1, 500_000])
def test_any_number_of_rows_can_be_drawn_in_bounded_batches(decoy, count):
    sizes = [len(batch) for batch in decoy.batches(KEY, count)]
    assert sum(sizes) == count
    assert max(sizes) < 500_000


def test_the_summary_says_what_became_of_each_column(decoy):
    lines = dict(line.split(maxsplit=1) for line in str(decoy).splitlines())
    assert lines["level"] == "whole numbers: 0, 1, 2, 3"
    assert lines["length"].startswith("numbers with 3 decimals, mostly from 1.")
    assert lines["pay"].endswith("% missing")


@pytest.mark.parametrize("count", [0, 40])
def test_a_tiny_table_gets_a_warning_and_no_error(count, key):
    stages = []
    with pytest.warns(sj.TableWarning, match="too few rows"):
        decoy = sj.fit_table(key, {"a": ["x"] * count, "b": [1.5] * count}, progress=stages.append)
    assert decoy.sample(KEY, 3).shape == (3, 2)
    assert stages[-1].stage == "Training on noisy tables"


def test_bad_options_are_refused_at_once(key):
    with pytest.raises(TypeError, match="secret_key"):
        sj.fit_table(KEY, {"a": [1]})
    with pytest.raises(ValueError, match="`epsilon` must be finite"):
        sj.fit_table(key, {"a": [1]}, epsilon=0)
    with pytest.raises(ValueError, match="300 columns"):
        sj.fit_table(key, np.zeros((2, 300)))
