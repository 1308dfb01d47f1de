import datetime
import decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from splinterjax.tables.files import TableError, as_text, parse_numbers, read_private

ROWS = [f"{1.7 + n / 1000:.3f},Zürich,{n}".encode() for n in range(30)]
ODD_ROWS = [
    b'"1,75",Bern,1',
    b"1.7,Z\xfcrich,1",
    b"1.7,\xe2\x82,1",
    b"height,town,number",
    b"a;b;c;d;e;f;g",
    b"1\t2",
    b"1,2,3,4",
    b'1,5" disk,3',
    b'1, "Big,3',
    b"1,\0,3",
    b"@relation x",
    b",,",
    b"1," + b"x" * 3_000_000 + b",3",
]


@pytest.fixture
def read(tmp_path):
    def read(content, name="t.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_private(tmp_path / name, **options)

    return read


@pytest.mark.parametrize("header", [None, False])
@pytest.mark.parametrize("odd", ODD_ROWS, ids=range(len(ODD_ROWS)))
def test_no_row_changes_how_another_is_read(read, odd, header):
    top = [b"height,town,number"] if header is None else []
    clean = read(b"\n".join(top + ROWS), header=header).cells
    assert clean.to_pylist()[1] == dict(
        zip(clean.column_names, ["1.701", "Zürich", "1"], strict=True)
    )
    for place in (0, 7, 30):
        cells = read(b"\n".join([*top, *ROWS[:place], odd, *ROWS[place:]]), header=header).cells
        if len(cells) > len(clean):
            cells = cells.take(np.delete(np.arange(31), place))
        assert cells.equals(clean)


def test_a_stray_quote_after_a_space_takes_in_no_other_row(read):
    cells = read('a,b\n1, "Big\n2,x\n3,5"\n4, "c,d"\n').cells
    assert cells["b"].to_pylist() == ['"Big', "x", '5"', "c,d"]


def test_one_row_cannot_make_a_table_arff(read):
    assert read("% change,b\n@relation x,1\n").cells.shape == (1, 2)


def test_no_bytes_below_the_header_are_an_error(read, rng):
    pieces = [b",", b'"', b"\n", b"\r", b" ", b"\xff", b"\0", b"a", b"1", b"\\", b"\xef\xbb\xbf"]
    for _ in range(300):
        body = b"".join(pieces[i] for i in rng.integers(len(pieces), size=rng.integers(12)))
        assert read(b"a,b\n" + body).cells.schema == pa.schema({"a": "string", "b": "string"})


def test_a_long_file_is_cut_between_its_rows(read):
    rows = b"".join(b"%d,a\r\n" % n for n in range(300_000))
    for odd in (b"", b'"x"\n'):
        cells = read(b"n,kind\n" + rows + odd).cells
        np.testing.assert_array_equal(parse_numbers(cells["n"]), np.arange(300_000))


def test_it_counts_what_it_could_not_read(read):
    table = read(b"a,b\n1,\xff\n1\n\n 2 , \n1,2,3\n")
    assert table.cells.to_pydict() == {"a": ["1", "2"], "b": ["\ufffd", None]}
    assert (table.ragged_rows, table.damaged_cells) == (2, 1)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("a;b\né;2\n", {}),
        ("sep=;\na;b\né;2", {}),
        ("\n\na\tb\r\né\t2\r\n".encode("utf-16"), {}),
        ("a|b\ré|2\r".encode("cp1252"), {"encoding": "cp1252"}),
        ('\ufeffa, b\n"é", "2"\n', {}),
        ("Sales in May\n\na,b\né,2\n", {"skip": 1}),
        ('a,"b\n"\né,2\n', {"header": True}),
        ('"a","x;y","b"\né,7,2\n', {"ignore": ["x;y"]}),
        ('a,b\né, "2"\n', {}),
        ("a,id,b\né,7,2\n", {"ignore": ["ID"]}),
        ("# a b\n  é   2 \n", {"header": True, "name": "t.txt"}),
        ("% x\n@relation r\n@attribute a string\n@attribute b real\n@data\n%\n'é', 2\n", {}),
    ],
)
def test_ways_to_save_a_table_agree(read, content, options):
    assert read(content, **options).cells.to_pydict() == {"a": ["é"], "b": ["2"]}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("Sales in May", "'Sales in May', looks like a title"),
        ("Sales,,", "'Sales', looks like a title"),
        ("Ann,39,x", "may be a row"),
        ('a,"b,c', "opens a quote"),
        ('a,5" disk,"c', "opens a quote"),
    ],
)
def test_a_first_line_that_may_not_be_the_header_is_refused(read, line, message):
    for rows in ("", '\nx,y,z"\n1,2,3\n'):
        with pytest.raises(TableError, match=message) as caught:
            read(line + rows)
        assert "header" in caught.value.options


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_a_header_in_another_encoding_is_refused_before_any_privacy_is_spent(read, encoding):
    with pytest.raises(TableError, match="line 1 holds bytes that are not text"):
        read("Größe,b\n".encode(encoding))


def test_names_are_unique_and_no_column_is_dropped(read):
    cells = read(",x,x,x.1,2020\n0,,,,\n", header=True).cells
    assert cells.column_names == ["column_0", "x", "x.2", "x.1", "2020"]
    assert read("a,b").cells.shape == (0, 2)


@pytest.mark.parametrize("mark", ["point", "comma"])
def test_a_stored_number_means_the_same_beside_text(tmp_path, mark):
    frame = pd.DataFrame({"x": [1.125, 2.0, 1e-7, "n/a"], "y": [1, 2, 3, 4]})
    frame.to_excel(tmp_path / "t.xlsx", index=False)
    for source in (frame, tmp_path / "t.xlsx", {"x": list(frame.x)}):
        values = parse_numbers(read_private(source, decimal=mark).cells["x"], mark)
        np.testing.assert_array_equal(values, [1.125, 2, 1e-7, np.nan])


@pytest.mark.parametrize("mark", ["point", "comma"])
def test_a_cell_has_one_text_whatever_its_column_s_type(mark, rng):
    moments = pd.to_datetime(["2020-01-02", "2020-01-02 03:04:00.5", None], format="ISO8601")
    sizes = rng.normal(size=200) * 10.0 ** rng.integers(-9, 20, 200)
    columns = [
        [1.125, -0.0, 40.0, 1e10, 1e-4, np.inf, np.nan, *sizes],
        [10**10, -3],
        [True, False],
        moments,
        moments.tz_localize("Asia/Kolkata"),
        moments.tz_localize("UTC"),
        moments.date[:2],
        moments.time[:2],
    ]
    for values in map(pd.Series, columns):
        typed, mixed = pa.array(values), pd.concat([values.astype(object), pd.Series(["x"])])
        cells = [read_private({"x": each}, decimal=mark).cells["x"] for each in (typed, mixed)]
        assert as_text(cells[0], mark).to_pylist() == as_text(cells[1], mark).to_pylist()[:-1]


def test_a_note_beside_a_sheet_adds_no_column(tmp_path):
    rows = [["a", "b", None], [1, 2, "note"], [3, 4, None]]
    pd.DataFrame(rows).to_excel(tmp_path / "t.xlsx", index=False, header=False)
    assert read_private(tmp_path / "t.xlsx").cells.to_pydict() == {"a": ["1", "3"], "b": ["2", "4"]}


@pytest.mark.parametrize("top", [["Report", None, None, None], ["Who", None, "What", None]])
def test_a_line_above_a_sheet_s_names_cuts_off_no_column(tmp_path, top):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        for sheet in ("Data", "More"):
            frame = pd.DataFrame([top, list("abcd"), [1, 2, 3, 4]])
            frame.to_excel(book, sheet_name=sheet, index=False, header=False)
    with pytest.raises(TableError, match=r"looks like a title.*sheet 'Data' of 2"):
        read_private(tmp_path / "t.xlsx")
    assert read_private(tmp_path / "t.xlsx", skip=1).cells.column_names == list("abcd")


def test_frames_keep_their_types_and_hide_their_dictionaries(tmp_path):
    day = datetime.date(2020, 1, 2)
    frame = pd.DataFrame(
        {
            "kind": pd.Categorical(["u", None], ["secret", "u"]),
            "count": pd.array([1, None], "Int64"),
            "flag": [True, False],
            "when": pd.to_datetime([day, None]),
            "wait": pd.to_timedelta([1.5, None], "s"),
            "price": [decimal.Decimal("1.50"), None],
            "text": ["a", None],
        }
    )
    frame.set_axis([5, 3]).to_parquet(tmp_path / "t.parquet")
    for source in (frame, pa.table(frame), tmp_path / "t.parquet"):
        cells = read_private(source).cells
        assert cells.column_names == list(frame)
        assert cells["kind"].type == pa.string()
        assert cells["kind"].to_pylist() == ["u", None]
        assert cells["when"].to_pylist() == [datetime.datetime(2020, 1, 2), None]
        assert [parse_numbers(cells[name])[0] for name in ("count", "wait", "price")] == [
            1,
            1.5,
            1.5,
        ]


def test_types_that_arrow_lacks_become_text():
    columns = {
        "sparse": pd.Series(pd.arrays.SparseArray([1.5, np.nan])),
        "month": np.array(["2020-01", "NaT"], "M8[M]"),
        "mixed": pd.Categorical([1, "a"]),
    }
    expected = {"sparse": ["1.5", None], "month": ["2020-01-01", None], "mixed": ["1", "a"]}
    assert read_private(columns).cells.to_pydict() == expected


def test_no_object_is_an_error():
    objects = ["\ud800", b"\xff", 10**5000, pd.NA, pd.NaT, np.nan, [1], 2**70, True]
    expected = ["\ufffd", "\ufffd", None, None, None, None, "[1]", str(2**70), "true"]
    assert read_private({"x": objects}).cells["x"].to_pylist() == expected
    damaged = pa.array([b"\xff", b"a"]).view(pa.string())
    assert read_private(pa.table({"x": damaged})).cells["x"].to_pylist() == ["\ufffd", "a"]


def test_only_a_stored_width_spreads_vectors(tmp_path):
    np.savez(tmp_path / "t.npz", x=np.eye(2), y=["u", "v"])
    assert read_private(tmp_path / "t.npz").cells.column_names == ["x[0]", "x[1]", "y"]
    with pytest.raises(TableError, match="only its rows could tell its width"):
        read_private(pa.table({"x": [[1.0], [2.0]]}))
