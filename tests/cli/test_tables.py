import duckdb
import numpy as np
import pytest

from splinterjax.cli.tables import read_table

VALUES = np.array([[1.5, 20, -3], [2.5, 40, 6], [3.5, 60, 9], [4.5, 80, 12]])
ROWS = "1.5,20,-3,u\n2.5,40,6,v\n3.5,60,9,u\n4.5,80,12,v\n"
CLEAN = "a,b,c,kind\n" + ROWS


@pytest.fixture
def read(tmp_path):
    def read(text, label=None):
        path = tmp_path / "k=v" / "table [1].csv"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text.encode())
        return read_table(path, label)

    return read


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t").replace("\n", "\r\n"),
        CLEAN.replace(",", ", "),
        CLEAN.replace("\n", ",\n"),
        CLEAN.upper(),
        "\ufeff" + CLEAN,
        "Report\n\n" + CLEAN,
        "Report,2027,,\n,,,\n" + CLEAN + ",,,\n",
        "a,b,c,kind\ncm,kg,-,-\n" + ROWS,
        CLEAN.replace("u\n", "u\n  \n"),
    ],
)
def test_ordinary_ways_to_save_a_table_agree(read, text):
    table = read(text, "Kind")
    np.testing.assert_array_equal(table.values, VALUES)
    assert table.labels.tolist() == ["u", "v", "u", "v"]


@pytest.mark.parametrize("names", [(0, 1, 2, 3), (7, 2, 9, 4), "wxyz"])
def test_row_names_are_not_a_column_of_numbers(read, names):
    lines = zip(["", *names], CLEAN.splitlines(), strict=True)
    text = "".join(f"{name},{line}\n" for name, line in lines)
    np.testing.assert_array_equal(read(text, "kind").values, VALUES)
    table = read(",a\n" + "".join(f"{name},1.5\n" for name in names), "0")
    assert (table.values.shape, table.labels.tolist()) == ((4, 1), list(map(str, names)))


@pytest.mark.parametrize("text", ["0,1,2\n3,4,5\n", "0.0,1,2\n3.5,4,5\n", ",a,b\n0.5,1,2\n3,4,5\n"])
def test_data_that_is_nearly_a_header_or_row_names_is_kept(read, text):
    assert read(text).values.shape == (2, 3)


@pytest.mark.parametrize("preamble", ["", "@RELATION r\n@ATTRIBUTE kind {u,v}\n\n@DATA\n"])
@pytest.mark.parametrize("label", ["-1", "3"])
def test_a_table_needs_no_header(read, preamble, label):
    np.testing.assert_array_equal(read(preamble + ROWS, label).values, VALUES)


@pytest.mark.parametrize(
    ("text", "label", "message"),
    [
        (CLEAN, None, "column 'kind' is not numeric: data row 1 holds 'u'"),
        (CLEAN, "sort", "no column 'sort'.*a, b, c, kind"),
        (CLEAN, "4", "no column '4'"),
        (CLEAN.replace("2.5", "#DIV/0!"), "kind", "column 'a'.*row 2 holds '#DIV/0!'"),
        (CLEAN.replace("60", "inf"), "kind", "column 'b'.*row 3"),
        (CLEAN + "5.5,100", "kind", "column 'c'.*row 5 holds nothing"),
        (CLEAN + "5.5,100,15,u,7\n", "kind", "column 4 .*holds nothing"),
        (ROWS.replace("20", "NA"), "-1", "column 1 .*row 1 holds 'NA'"),
        (CLEAN.replace(",", ";").replace(".", ","), "-1", "decimal point"),
        ("", None, "no rows"),
        ("a,b,c\nNA,NA,3\n1,2,3\n4,5,6\n", None, "column 'a'.*row 1 holds 'NA'"),
        *((f"{cell}\n1\n2\n", None, "row 1 holds") for cell in ("NaN", "inf", "n/a", "#REF!")),
        ("0,1,2,kind\n" + ROWS, "-1", "may be a header"),
        (",0,1,2\n0,1.5,2,3\n", None, "may be a header"),
    ],
)
def test_no_row_is_dropped_or_guessed(read, text, label, message):
    with pytest.raises(ValueError, match=message):
        read(text, label)


@pytest.mark.parametrize("label", [0, 1, -1])
def test_npy(tmp_path, label):
    np.save(tmp_path / "table.npy", VALUES)
    table = read_table(tmp_path / "table.npy", str(label))
    np.testing.assert_array_equal(table.values, np.delete(VALUES, label, axis=1))
    np.testing.assert_array_equal(table.labels, VALUES[:, label])


def test_a_pickle_is_refused(tmp_path):
    np.save(tmp_path / "table.npy", np.array([{}], object))
    with pytest.raises(ValueError, match="Cannot read"):
        read_table(tmp_path / "table.npy")


def test_parquet(tmp_path):
    query = "select i * 1.5 as a, 'u' as kind, i as b, i as __index_level_0__ from range(3) as t(i)"
    duckdb.sql(query).write_parquet(str(tmp_path / "table.parquet"))
    table = read_table(tmp_path / "table.parquet", "kind")
    np.testing.assert_array_equal(table.values, [[0, 0], [1.5, 1], [3, 2]])


def test_a_parquet_row_of_nulls_is_not_dropped(tmp_path):
    query = "select nullif(i, 1) as a from range(3) as t(i)"
    duckdb.sql(query).write_parquet(str(tmp_path / "table.parquet"))
    with pytest.raises(ValueError, match="row 2 holds nothing"):
        read_table(tmp_path / "table.parquet")
