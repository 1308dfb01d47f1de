import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.tables.surveying import redrawn, survey

ROWS = 20_000


def decimals(values):
    return next(
        count for count in range(18) if (values.round(count) == values).all() or count == 17
    )


def test_each_kind_is_found_with_no_schema(rng):
    days = np.datetime64("2019-01-01") + rng.integers(0, 1000, ROWS)
    moments = days + rng.integers(0, 86_400, ROWS).astype("m8[s]")
    table = {
        "whole": rng.integers(18, 80, ROWS),
        "price": [f"{price:.2f} €".replace(".", ",") for price in rng.gamma(3, 20, ROWS)],
        "flag": rng.choice(["TRUE", "false"], ROWS),
        "day": pd.to_datetime(days).strftime("%m/%d/%Y"),
        "month": days.astype("M8[M]").astype(str),
        "moment": moments,
        "time": pd.to_datetime(moments).strftime("%H:%M"),
        "zip": rng.choice(["02134", "94110"], ROWS),
        "doors": rng.choice(["2", "4", "5 or more"], ROWS),
        "weight": np.where(rng.random(ROWS) < 0.3, "unknown", rng.integers(40, 400, ROWS)),
        "name": [f"person {number}" for number in range(ROWS)],
    }
    rows = redrawn(table)
    types = "int64 double bool date32[day] date32[day] timestamp[s] time32[s] string string int64"
    assert list(map(str, rows.schema.types)) == [*types.split(), "string"]
    rows = rows.to_pandas()
    assert decimals(rows.price) == 2
    assert rows.price.mean() == pytest.approx(60, abs=2)
    assert rows.day.between(datetime.date(2019, 1, 1), datetime.date(2021, 9, 28)).mean() > 0.97
    assert {each.day for each in rows.month} == {1}
    assert {each.second for each in rows.time} == {0}
    assert set(rows.zip) == {"02134", "94110"}
    assert set(rows.doors) == {"2", "4", "5 or more"}
    assert rows.weight.isna().mean() == pytest.approx(0.3, abs=0.02)
    assert rows.name.isna().all()
    assert rows.drop(columns=["weight", "name"]).notna().all(axis=None)


@pytest.mark.parametrize("seed", range(8))
def test_awkward_numbers_keep_their_means_and_decimals(seed, rng):
    normal, chance = rng.normal(size=ROWS), rng.random(ROWS)
    table = pd.DataFrame(
        {
            "height": (1.7 + normal / 10).round(3),
            "year": rng.integers(1963, 2009, ROWS),
            "mostly zero": np.where(chance < 0.8, 0, np.exp(3 + normal).round()),
            "tiny": normal * 1e-9,
            "far from zero": (1.7e9 + 1e3 * normal).round(),
            "negative": -rng.exponential(50, ROWS).round(2),
            "filled": np.where(chance < 0.1, -9999, (20 + 3 * normal).round(1)),
            "two clusters": np.where(chance < 0.5, 5 + normal, 5e4 + 1e3 * normal).round(2),
            "heavy tail": np.exp(10 + normal).round(-2),
        }
    )
    rows = redrawn(table, seed).to_pandas()
    assert (abs(rows.mean() - table.mean()) / table.std()).max() < 0.1
    assert rows.apply(decimals).tolist() == table.apply(decimals).tolist()
    assert (rows.filled == -9999).mean() == pytest.approx(0.1, abs=0.015)
    assert (rows["heavy tail"] % 100 == 0).mean() > 0.9
    assert rows.negative.max() <= 0 <= rows["mostly zero"].min()


def test_a_heavy_tail_has_the_right_weight(rng):
    values = rng.lognormal(10, 1, ROWS).round()
    drawn = np.concatenate([redrawn({"x": values}, seed, epsilon=0.3)["x"] for seed in range(20)])
    for share in (0.05, 0.01):
        assert np.mean(drawn > np.quantile(values, 1 - share)) == pytest.approx(share, rel=0.3)
    assert drawn.mean() == pytest.approx(values.mean(), rel=0.03)


@pytest.mark.parametrize("values", [(0, 1), (False, True), ("no", "yes")])
@pytest.mark.parametrize("seed", range(4))
def test_a_rare_flag_keeps_its_rate(values, seed, rng):
    table = {f"x{j}": rng.normal(size=ROWS).round(2) for j in range(5)}
    table["flag"] = np.array(values)[(np.arange(ROWS) < ROWS // 100).astype(int)]
    flags = redrawn(table, seed)["flag"].to_numpy()
    assert np.mean(flags == values[1]) == pytest.approx(0.01, rel=1 / 3)


@given(
    lower=st.floats(-1e4, 1e4),
    width=st.floats(1.5, 1e6),
    step=st.sampled_from([{}, {"whole": True}, {"decimals": 1}]),
    rows=st.sampled_from([0, 1, 300, 5000]),
    epsilon=st.sampled_from([0.1, 1.0, 100.0]),
)
def test_no_value_lies_outside_declared_bounds(lower, width, step, rows, epsilon):
    values = np.random.default_rng(0).normal(lower, min(width, 100), rows).round(2)
    columns = {"x": {"bounds": [lower, lower + width], **step}}
    drawn = (
        redrawn({"x": values}, rows=2000, epsilon=epsilon, columns=columns).to_pandas().x.dropna()
    )
    assert drawn.empty or drawn.between(lower, lower + width).all()
    assert len(drawn) or rows * epsilon < 1000


def test_declared_categories_are_kept_however_rare_and_no_others(rng):
    table = {
        "a": rng.choice(["x", "y", "z"], ROWS, p=[0.697, 0.003, 0.3]),
        "b": [1.0, 2.0] * 10_000,
    }
    columns = {"A": {"categories": ["x", "y"]}, "b": {"categories": [1, 2]}}
    rows = redrawn(table, columns=columns)
    assert set(rows["a"].to_pylist()) == {"x", "y", None}
    assert rows["b"].type == pa.int64()


def test_declared_numbers_are_found_with_a_decimal_comma():
    columns = {"size": {"categories": [1.5, 2.5]}}
    rows = redrawn({"size": ["1,5", "2,5"] * 2000}, columns=columns, decimal="comma")
    assert set(rows["size"].to_pylist()) == {1.5, 2.5}


def test_declared_dates_bound_the_draws(rng):
    days = np.datetime64("2020-01-01") + rng.integers(0, 900, ROWS)
    drawn = redrawn({"day": days}, columns={"day": {"bounds": ["2020-06-01", "2021-12-31"]}})["day"]
    assert min(drawn.to_pylist()) == datetime.date(2020, 6, 1)
    assert max(drawn.to_pylist()) == datetime.date(2021, 12, 31)


def test_negative_numbers_as_accountants_write_them_are_kept():
    rows = redrawn({"change": ["(1.5)", "2.5-", "($1,200.50)", "4"] * 2000})
    assert set(rows["change"].to_pylist()) >= {-1.5, -2.5, -1200.5, 4}


def test_much_text_among_numbers_is_reported(rng):
    weights = [f"{x:.1f} kg" if x > 75 else f"{x:.1f}" for x in rng.normal(70, 10, ROWS)]
    assert survey({"weight": weights}).warnings == (
        "In weight, text that is not a number was read as missing.",
    )


def test_a_doubtful_spelling_is_reported():
    found = survey({"day": ["01/02/2024", "03/04/2024"] * 2000, "x": ["1,234", "2,345"] * 2000})
    assert ["day first" in found.warnings[0], "decimal point" in found.warnings[1]] == [True, True]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"y": {}}, "'y' is declared, but the table's columns are"),
        ({"x": {"bound": [0, 1]}}, "unknown field `bound`"),
        ({"x": {"bounds": [2, 1]}}, "finite and in order"),
        ({"x": {"bounds": [0.2, 0.8], "whole": True}}, "a value between them"),
        ({"x": {"bounds": [0, 1], "categories": ["a"]}}, "both a category and a number"),
        ({"x": {"categories": ["a", 1]}}, "all texts, all numbers"),
        ({"x": {"categories": []}}, "length >= 1"),
    ],
)
def test_a_wrong_declaration_is_named(columns, message):
    with pytest.raises(ValueError, match=message):
        survey({"x": [1]}, columns=columns)


def test_noise_gives_no_decimals_to_a_rare_flag(rng):
    table = {str(share): (rng.random(6000) < share).astype(int) for share in np.arange(1, 9) / 200}
    for seed in range(15):
        assert {column.steps[0] for column, _ in survey(table, seed).surveyed} == {1}
