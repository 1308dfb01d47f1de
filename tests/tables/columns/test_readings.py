import datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from splinterjax.tables.columns.readings import Reading, Vote, read, votes
from splinterjax.tables.columns.rounding import ladder, rounded, rungs

VOTES = {
    Vote.MISSING: ["", "NA", "?", "-", "null"],
    Vote.TEXT: ["York", "02134", "A-1", "25:00", "2024-13-01", "5 or more"],
    Vote.BOOLEAN: ["true", "FALSE"],
    Vote.TIME: ["9:05", "23:59:59.5", "1:30 PM"],
    Vote.NUMBER: ["0", "-12", "1e5", "$40", "28%", "20241301"],
    Vote.POINT_NUMBER: ["1.5", "1,234.5", "-$0.25"],
    Vote.COMMA_NUMBER: ["1,5", "1.234,5 €"],
    Vote.DOUBTFUL_NUMBER: ["1,234"],
    Vote.DATE: ["2024-02-29", "2024/2/3 10:00", "5 Jan 2020", "January 5, 2020", "03/03/24"],
    Vote.MONTH: ["2024-02", "2024-02-01", "Feb 2024"],
    Vote.DAY_FIRST_DATE: ["31.01.2024"],
    Vote.MONTH_FIRST_DATE: ["1/31/2024 1:30 pm"],
    Vote.DOUBTFUL_DATE: ["01/02/2024"],
}


def test_each_cell_votes_for_its_own_kind_whatever_stands_beside_it():
    texts = [text for each in VOTES.values() for text in each]
    wanted = [vote for vote, each in VOTES.items() for _ in each]
    assert dict(zip(texts, votes(pa.array(texts)), strict=True)) == dict(
        zip(texts, wanted, strict=True)
    )
    assert [votes(pa.array([text]))[0] for text in texts] == wanted


@pytest.mark.parametrize(
    "layout", ["%Y-%m-%dT%H:%M:%S%z", "%d/%m/%Y %H:%M:%S%z", "%b %d, %Y %I:%M:%S %p %z"]
)
@given(
    moment=st.datetimes(datetime.datetime(1700, 1, 1), datetime.datetime(2200, 1, 1)),
    minutes=st.integers(-720, 720),
)
def test_dates_are_read_as_python_wrote_them(layout, moment, minutes):
    zone = datetime.timezone(datetime.timedelta(minutes=minutes))
    moment = moment.replace(microsecond=0, tzinfo=zone)
    found = read(pa.array([moment.strftime(layout)]), Reading("date"))
    assert found[0] == pytest.approx(moment.timestamp(), abs=1e-4)


@pytest.mark.parametrize(
    "layout", ["%Y%m%d", "%d%b%Y", "%d/%m/%y", "%A, %B %d, %Y", "%a, %d %b %Y %H:%M:%S GMT"]
)
@given(day=st.dates(datetime.date(1940, 1, 1), datetime.date(2039, 12, 31)))
def test_days_are_read_in_other_programs_forms(layout, day):
    cells = pa.array([day.strftime(layout)])
    assert votes(cells)[0] >= Vote.DATE
    assert read(cells, Reading("date"))[0] == 86_400 * (day - datetime.date(1970, 1, 1)).days


def test_a_written_duration_is_read_as_seconds():
    cells = pa.array(["0 days 00:14:22", "-1 days +23:59:58.500000", "2 days", "7"])
    np.testing.assert_array_equal(read(cells, Reading("number")), [862, -1.5, np.nan, 7])


@given(st.lists(st.text(max_size=12) | st.text("0123456789-/:., eT+$%", max_size=20), max_size=30))
def test_no_cell_is_an_error_or_changes_another(texts):
    cells = pa.array(texts, pa.string())
    assert len(votes(cells)) == len(texts)
    for kind in ("number", "date", "month", "time", "boolean"):
        alone = [read(cells[i : i + 1], Reading(kind))[0] for i in range(len(texts))]
        np.testing.assert_array_equal(read(cells, Reading(kind)), alone)


@given(st.integers(1, 10**9), st.integers(-12, 4))
def test_a_numbers_step_is_that_of_its_decimal_digits(digits, exponent):
    exact = Decimal(digits).scaleb(exponent).normalize().as_tuple()
    value = np.array([float(f"{digits}e{exponent}")])
    step = ladder("number")[rungs(value, "number")[0]]
    assert step == float(f"{5 if exact.digits[-1] == 5 else 1}e{exact.exponent}")
    assert rounded(value * (1 + 1e-12), step)[0] == value[0]
