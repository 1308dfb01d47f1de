import datetime

import pytest

from splinterjax.tables.files import read_columns


def test_each_column_gets_its_type(tmp_path):
    (tmp_path / "t.csv").write_text(
        "Sales in May\n\nprice;flag;day;at;land;zip;none\n"
        "1.234,5;TRUE;2020-01-02;2020-01-02 03:04;NA;01234;\nNA;false;;2020-01-03;DE;98101;\n"
    )
    assert read_columns(tmp_path / "t.csv").to_pydict() == {
        "price": [1234.5, None],
        "flag": [True, False],
        "day": [datetime.date(2020, 1, 2), None],
        "at": [datetime.datetime(2020, 1, 2, 3, 4), datetime.datetime(2020, 1, 3)],
        "land": ["NA", "DE"],
        "zip": ["01234", "98101"],
        "none": [None, None],
    }


@pytest.mark.parametrize(
    "text",
    ["town,street\nRome,1 Via Roma\nOslo,2 Karl Johan\n", "town;street\nRome;a, b\nOslo;c\n"],
)
def test_a_table_of_text_alone(tmp_path, text):
    (tmp_path / "t.csv").write_text(text)
    assert read_columns(tmp_path / "t.csv", ignore=["street"]).to_pydict() == {
        "town": ["Rome", "Oslo"]
    }


def test_a_cell_with_the_other_mark_is_named(tmp_path):
    (tmp_path / "t.csv").write_text("a;b\n1,5;x\n2,5;y\n3.5;z\n")
    with pytest.raises(ValueError, match=r"line 4 holds '3\.5' in column 'a'"):
        read_columns(tmp_path / "t.csv")
