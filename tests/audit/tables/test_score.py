import json

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import HistGradientBoostingRegressor

from splinterjax.audit.tables import score_table
from splinterjax.tables.files import read_columns, write_table


def people(seed, count=2000):
    rng = np.random.default_rng(seed)
    age, town = rng.integers(18, 80, count), rng.choice(["Bern", "=Oslo", "$Rome_$"], count)
    pay = 30 * age + 900 * (town == "Bern") + rng.normal(0, 200, count)
    return pd.DataFrame(
        {
            "age": age,
            "town": town,
            "pay": np.where(rng.random(count) < 0.1, np.nan, pay.round(2)),
            "retired": age > 64,
            "joined": pd.Timestamp("2020-01-01") + pd.to_timedelta(age * 9 + seed, "D"),
            "alarm": [f"{hour:02}:30" for hour in rng.integers(5, 10, count)],
            "name": [f"person {seed} {n}" for n in range(count)],
            "nothing": None,
        }
    )


REAL, FRESH = people(0), people(1)


def test_errors_are_those_of_pandas_tables(rng):
    real, fake = (pd.DataFrame(rng.choice(["u", "v", "w", None], (n, 3))) for n in (300, 200))
    report = score_table(real, fake)

    def error(*columns):
        shares = [
            side.fillna("")[list(columns)].value_counts(normalize=True) for side in (real, fake)
        ]
        return shares[0].sub(shares[1], fill_value=0).abs().sum() / 2

    assert report.columns["1"] == pytest.approx(error(1))
    assert report.synthetic.two_way == pytest.approx((error(0, 1) + error(0, 2) + error(1, 2)) / 3)
    assert report.synthetic.three_way == pytest.approx(error(0, 1, 2))


def test_a_copy_is_perfect_in_any_form(tmp_path):
    day_first = REAL.assign(joined=REAL.joined.dt.strftime("%d/%m/%Y"))
    day_first.to_csv(tmp_path / "real.csv", sep=";", decimal=",", index=False)
    write_table(tmp_path / "copy.csv", read_columns(REAL))
    report = score_table(tmp_path / "real.csv", tmp_path / "copy.csv")
    assert report.synthetic == (0, 0, 0, 0, None, 0.5)
    assert list(report.means) == ["age", "pay", "joined", "alarm"]
    assert report.left_out == {"name": "names or IDs", "nothing": "empty"}


def test_fresh_rows_score_as_real_ones_do():
    report = score_table(REAL, FRESH, "PAY", held_out=(held_out := people(2).dropna(subset="pay")))
    assert report.synthetic.two_way < 2 * report.real.two_way
    training = FRESH.dropna(subset="pay")
    rows, unseen = (np.c_[side.age, side.town == "Bern"] for side in (training, held_out))
    expected = HistGradientBoostingRegressor().fit(rows, training.pay).score(unseen, held_out.pay)
    assert report.synthetic.prediction == pytest.approx(expected, abs=0.03)
    assert score_table(REAL, FRESH.drop(columns="joined")).synthetic.detection < 0.56


def test_a_broken_relation_is_named(rng):
    report = score_table(REAL, REAL.assign(retired=rng.permutation(REAL.retired)), "retired")
    assert report.synthetic.one_way == 0
    assert all("retired" in pair for pair in list(report.pairs)[:3])
    assert report.synthetic.prediction < 0.65 < 0.99 < report.real.prediction
    assert report.synthetic.detection > 0.6


def test_a_wrong_column_is_named():
    report = score_table(REAL, REAL.assign(town="Paris", pay=REAL.pay + REAL.pay.std(ddof=0)))
    assert next(iter(report.columns.items())) == ("town", pytest.approx(1))
    assert report.synthetic.means == report.means["pay"] == pytest.approx(1)
    assert score_table(REAL, REAL.assign(pay=None)).columns["pay"] == pytest.approx(0.9, abs=0.02)
    assert "pay" not in score_table(REAL[:30], REAL[:30].assign(pay=None)).means
    assert score_table({"x": [7, 7]}, {"x": [7, 7.1]}).columns == {"x": 0.5}


def test_levels_are_categories_but_a_gap_is_missing():
    for odd, error in (("3+", 0.1), ("?", 0)):
        report = score_table({"x": [1] * 9 + [odd]}, {"x": [1] * 9 + [None]})
        assert report.columns["x"] == pytest.approx(error)


def test_a_rare_tail_behind_a_common_value_counts():
    real = np.r_[np.zeros(920), np.arange(1, 81)]
    assert score_table({"x": real}, {"x": np.sign(real) * 80}).columns["x"] == pytest.approx(0.06)


@pytest.mark.parametrize("frame", [REAL, REAL[["town"]], REAL[["joined", "pay"]][:3]])
def test_any_report_prints_and_plots(frame, tmp_path):
    report = score_table(frame, frame.assign(pay=None))
    assert "Error of 1-way tables" in str(report)
    assert json.loads(report.to_json())["columns"] == report.columns
    report.plot().savefig(tmp_path / "plot.png", dpi=20)


@pytest.mark.parametrize(
    ("synthetic", "label", "message"),
    [
        (FRESH[:0], None, "synthetic table has no rows"),
        ({"other": [1]}, None, "No column can be compared"),
        (FRESH, "wage", "no column 'wage'"),
        (FRESH, "name", "Cannot predict 'name': names or IDs"),
    ],
)
def test_bad_input_is_named(synthetic, label, message):
    with pytest.raises(ValueError, match=message):
        score_table(REAL, synthetic, label)


def test_letter_case_of_names_and_the_form_of_accents_do_not_matter():
    real = {"Town": ["Zürich", "Bern"], "x": [1, 2], "X": [3, 4]}
    report = score_table(real, {"TOWN": ["Zu\u0308rich", "Bern"], "X": [3, 4], "x": [1, 2]})
    assert report.columns == {"Town": 0, "x": 0, "X": 0}


def test_a_table_equals_itself_however_its_cells_are_spelled(rng):
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 900, 500), "D")
    pay, is_there = rng.integers(1000, 9000, 500), rng.random(500) < 0.6
    real = {
        "day": days.strftime("%Y%m%d").astype(int),
        "pay": np.where(is_there, [f"${each}" for each in pay], "NA"),
        "town": np.where(is_there, "Bern", "NA"),
    }
    respelled = {
        "day": days,
        "pay": np.where(is_there, pay, np.nan),
        "town": np.where(is_there, "Bern", None),
    }
    report = score_table(real, real | respelled)
    assert report.columns == dict.fromkeys(real, 0)
