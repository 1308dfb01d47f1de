import csv
import gzip
import io

import numpy as np
import pandas as pd
import pytest

from splinterjax.tables.files import read_lines, read_numbers

VALUES = np.array([[1.5, 20, -3], [2.5, 40, 6], [3.5, 60, 9], [4.5, 80, 12]])
ROWS = "1.5,20,-3,u\n2.5,40,6,v\n3.5,60,9,u\n4.5,80,12,v\n"
CLEAN = "a,b,c,kind\n" + ROWS
FRAME = pd.DataFrame(VALUES, columns=list("abc")).assign(kind=list("uvuv"))


@pytest.fixture
def read(tmp_path):
    def read(content, label=None, name="table [1].csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_numbers(tmp_path / name, label=label, **options)

    return read


def assert_clean(table):
    np.testing.assert_array_equal(table.values, VALUES)
    assert [name.lower() for name in table.names] == ["a", "b", "c"]
    assert table.labels.tolist() == ["u", "v", "u", "v"]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", ";").replace(".", ","),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace(",", "   ").replace("\n", "\r"),
        CLEAN.replace(",", ", ").replace("u\n", '"u"\n'),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("-", "\u2212"),
        CLEAN.replace("6,v", "6,v,,"),
        CLEAN.upper(),
        "\ufeff" + CLEAN,
        ("Größe\n\n" + CLEAN).encode("cp1252"),
        "Report,2027,,\n,,,\n" + CLEAN + ",,,\n",
        "One, two, three, four\n\n" + CLEAN,
        ",,,,\n" + "".join(f",{line}\n" for line in CLEAN.splitlines()),
        CLEAN.replace("u\n", "u\n  \n"),
        "# Made by hand\n# " + CLEAN.replace(",", " "),
        "% A note\n@RELATION r\n@attribute a real\n@attribute 'b' real\n@attribute c real\n"
        "@ATTRIBUTE kind {u,v}\n\n@DATA\n" + ROWS.replace("u", "'u'") + "%\n",
        FRAME.to_csv(),
        FRAME.set_axis([7, 2, 9, 4]).to_csv(sep=";", decimal=","),
        FRAME.set_axis(list("wxyz")).to_csv(),
        pd.read_csv(io.StringIO(FRAME.to_csv())).to_csv(index=False),
        FRAME.set_axis(list("1258")).to_csv(sep=" ", index_label=False, quoting=2),  # as R does
    ],
)
def test_ordinary_ways_to_save_a_table_agree(read, text):
    assert_clean(read(text, "Kind"))


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("12,5;3,25\n1;2\n", {}, [[12.5, 3.25], [1, 2]]),
        ("a;b\n1.234,5;1\u202f000\n", {}, [[1234.5, 1000]]),
        ('a,b\n"1,234.5","2,000"\n', {}, [[1234.5, 2000]]),
        ("a;b\n1.234;2\n", {"decimal": "comma"}, [[1234, 2]]),
        ("a;b\n1.234;2\n", {"decimal": "point"}, [[1.234, 2]]),
        ("a,b\n1.234,2\n", {}, [[1.234, 2]]),
        ("preis\n12,5\n13\n", {"header": True}, [[12.5], [13]]),
        ("preis\n12,5\n", {"header": False}, [[12, 5]]),
        ("12,5\n", {"decimal": "comma"}, [[12.5]]),
        ("0,1\n3,4\n", {"header": True}, [[3, 4]]),
        ("0,1\n3,4\n", {"header": False}, [[0, 1], [3, 4]]),
        (",0,1\n0,3,4\n", {}, [[3, 4]]),
        ("0\n3\n", {}, [[0], [3]]),
        ("a,,c\n1,2,3\n", {"header": True}, [[1, 2, 3]]),
        ("Report\n1,2,3\n4,5,6", {}, [[1, 2, 3], [4, 5, 6]]),
        ("sepal length\n1.5\n2\n", {}, [[1.5], [2]]),
        (",a,b\n0.5,1,2\n3.5,4,5\n", {}, [[0.5, 1, 2], [3.5, 4, 5]]),
        ("RI,Na\nTrue,FALSE\n", {}, [[1, 0]]),
        ("id,day,x\nA7,2027-01-02,3\n", {"ignore": ["ID", "1"]}, [[3]]),
        ('v,x\n"[1, 2.5]",3\n"[4.  5.\n]",6\n', {}, [[1, 2.5, 3], [4, 5, 6]]),
    ],
)
def test_numbers_are_read_as_they_were_meant(read, text, options, expected):
    assert read(text, **options).values.tolist() == expected


@pytest.mark.parametrize(
    ("text", "label", "message"),
    [
        (CLEAN, None, "line 2 holds 'u' in column 'kind'"),
        (CLEAN, "sort", "no column 'sort'.*a, b, c, kind"),
        (CLEAN, "4", "no column '4'"),
        (CLEAN.replace("a,", "KIND,"), "Kind", r"columns \[0, 3\] are all called"),
        (CLEAN.replace("2.5", "#DIV/0!"), "kind", "line 3 holds '#DIV/0!' in column 'a'"),
        (CLEAN.replace("60", "inf"), "kind", "line 4 holds 'inf'"),
        (CLEAN.replace("60", "2020_01"), "kind", "line 4 holds '2020_01'"),
        (CLEAN + "12,200,24,Any word\n", "kind", "line 6 totals the rows"),
        (CLEAN + "5.5,100", "kind", "line 6 has 2 cells, not 4"),
        (CLEAN + "5.5,100,15,u,7\n", "kind", "line 6 has 5 cells, not 4"),
        (CLEAN.replace("20,-3,u", '20,-3,"u'), "kind", "line 2 opens a quote"),
        (ROWS.replace("20", "NA"), "-1", "line 1 holds 'NA'"),
        (ROWS.replace("20", ""), "-1", "line 1 holds nothing"),
        (ROWS.replace(",-3,u", ""), "-1", "line 1 has 2 cells"),
        *(
            (f"a,b,c\n{row}\n1,2,3\n4,5,6\n", None, "line 2 holds")
            for row in ("<0.1,<0.1,0.4", "2.5,-,-", "NA,NA,3", "cm,kg,s")
        ),
        *((f"{cell}\n1\n2\n", None, "line 1 may or may not") for cell in ("NaN", "n/a", "#REF!")),
        ('a\n1\n""\n2\n', None, "line 3 holds nothing"),
        ("0,1\n3,4\n", None, "line 1 may or may not be a header"),
        ("0\n1.5\n", None, "line 1 may or may not be a header"),
        ("land,2019,2020\nx,1,2\ny,3,4\n", "0", "line 1 may or may not be a header"),
        ("a,,c\n1,2,3\n", None, "line 1 may or may not be a header"),
        ("preis\n12,5\n13,25\n", None, "'12,5' is one number, or"),
        ("a;b\n1.234;2\n", None, "line 2 holds '1.234'.*thousands"),
        ("a;b\n1,5;2.5\n3,5;4\n", None, "line 2 holds '2.5'.*decimal mark is a comma"),
        ("a;b\n1,5;2,5\n2.125;3,5\n", None, "line 3 holds '2.125' in column 'a'"),
        ("a;b\n1;2,5\n2.125;3,5\n", None, "line 3 holds '2.125' in column 'a'"),
        ('a,b\n"x\ny",1\n\n,\nz,?\n', "a", "line 6 holds '\\?'"),
        ('v\n"[1, 2]"\n"[3]"\n', None, "line 3 .* a list of 2 numbers"),
        ("a,b\n1,2\n3,4\0\n", None, "line 3 holds bytes that are not text"),
        ("@relation r\n@attribute a real\n@data\n1\n?\n", None, "line 5 holds nothing"),
        ("", None, "no rows"),
        ("a,b\n", None, "no rows"),
        (CLEAN.encode("utf-16-le"), "kind", "not text"),
    ],
)
def test_no_row_is_dropped_or_guessed(read, text, label, message):
    with pytest.raises(ValueError, match=message):
        read(text, label)


def test_apostrophes_are_not_quotes(read):
    labels = ["x"] * 100
    labels[9], labels[59] = "'90s", "'80s"
    table = read("".join(f"{n}.5,{label}\n" for n, label in enumerate(labels)), "-1")
    assert table.labels.tolist() == labels


def test_texts_of_several_lines_are_read_as_pandas_reads_them(read):
    texts = ["Minutes\nOn May 5, 2020, we met.", 'He said, "no",  twice,\nand left']
    frame = pd.DataFrame({"id": ["007", "8"], "text": texts, "v": [[1.5, 2], [3, 4]]})
    table = read(frame.to_csv(index=False), texts=["id", "text"])
    assert [column.tolist() for column in table.texts] == [["007", "8"], texts]
    assert table.values.tolist() == [[1.5, 2], [3, 4]]
    assert "line breaks in 2 rows, from line 2" in table.notes


def test_a_workbook_s_number_is_never_read_again_as_text(tmp_path):
    frame = pd.DataFrame({"a\n(m)": [1.125, 2.375, "1,5"]})
    frame.to_excel(tmp_path / "t.xlsx", index=False)
    with pytest.raises(ValueError, match="line 4 holds '1,5'"):
        read_numbers(tmp_path / "t.xlsx")
    values = read_numbers(tmp_path / "t.xlsx", decimal="comma").values
    assert values.tolist() == [[1.125], [2.375], [1.5]]


@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz", "t.parquet", "t.xlsx", "t.npz"])
def test_a_table_too_large_for_memory_is_refused(tmp_path, monkeypatch, name):
    save = {
        "xlsx": FRAME.to_excel,
        "parquet": FRAME.to_parquet,
        "npz": lambda p: np.savez(p, VALUES),
    }
    save.get(name[2:], FRAME.to_csv)(tmp_path / name)
    monkeypatch.setattr("splinterjax.core.limits.memory_left", lambda: (100, "a limit"))
    with pytest.raises(ValueError, match=r"needs about .* a limit leaves"):
        read_numbers(tmp_path / name)


def test_short_cells_count_towards_memory(read, monkeypatch):
    monkeypatch.setattr("splinterjax.tables.files.delimited._LARGE_BYTES", 0)
    monkeypatch.setattr("splinterjax.core.limits.memory_left", lambda: (8000, "a limit"))
    with pytest.raises(ValueError, match="parting it into cells needs"):
        read("7,7,7,7,7\n" * 100)


def test_every_mix_of_forms_comes_back_whole_or_is_refused(read, rng):
    def pick(*options):
        return options[rng.integers(len(options))]

    words = ["a", "'90s", '5" disk', "x, y", "x;y", "é ü", "1|2", "two\nlines", "# 1", "7", "a\tb"]
    whole = 0
    for _ in range(600):
        rows, columns, separator = pick(1, 2, 5, 40), pick(1, 2, 3, 7), pick(*",;\t| ")
        values = rng.normal(0, pick(1, 1000), (rows, columns)).round(pick(0, 1, 3, 9))
        mark = pick(".", ",") if separator in ";\t" else "."
        cells = [[f"{x:.15g}".replace(".", mark) for x in row] for row in values]
        names, labels = [f"x{c}" for c in range(columns)], [pick(*words) for _ in range(rows)]
        place = pick(0, columns, None if columns > 1 else 0)
        if place is not None:
            for row, label in zip([names, *cells], ["kind", *labels], strict=True):
                row.insert(place, label)
        file = io.StringIO()
        file.write(pick("", "", "Report\n", "Größe, 2027\n\n", "# Made by hand\n"))
        dialect = {"quoting": pick(csv.QUOTE_MINIMAL, csv.QUOTE_ALL), "delimiter": separator}
        writer = csv.writer(file, lineterminator=pick("\n", "\r\n"), **dialect)
        # A title with a number in it, above no header, cannot be told from data.
        has_header = "2027" in file.getvalue() or pick(True, False)
        writer.writerows([names] * has_header + cells)
        content = file.getvalue().encode(pick("utf-8", "utf-8-sig", "utf-16", "cp1252"))
        try:
            table = read(content, None if place is None else str(place))
        except ValueError:
            continue
        np.testing.assert_allclose(table.values, values, rtol=1e-14, err_msg=file.getvalue())
        assert place is None or table.labels.tolist() == labels
        whole += 1
    assert whole > 540


def test_numpy_and_gzip(read, tmp_path):
    np.savetxt(text := io.BytesIO(), VALUES)
    np.testing.assert_array_equal(read(text.getvalue()).values, VALUES)
    assert_clean(read(gzip.compress(CLEAN.encode()), "kind", name="table.csv.gz"))
    np.save(tmp_path / "records.npy", FRAME.to_records(index=False, column_dtypes={"kind": "U1"}))
    assert_clean(read_numbers(tmp_path / "records.npy", label="kind"))
    np.savez(tmp_path / "one.npz", VALUES)
    np.testing.assert_array_equal(read_numbers(tmp_path / "one.npz").values, VALUES)
    np.savez(tmp_path / "three.npz", x=VALUES, y=[1, 2, 1, 2], test=VALUES[:2])
    table = read_numbers(tmp_path / "three.npz", label="y", ignore=["test"])
    assert (table.values.tolist(), table.labels.tolist()) == (VALUES.tolist(), list("1212"))
    with pytest.raises(ValueError, match="several tables: x, test"):
        read_numbers(tmp_path / "three.npz", label="y")


@pytest.mark.parametrize("label", [0, 1, -1])
def test_npy(tmp_path, label):
    np.save(tmp_path / "table.npy", VALUES)
    table = read_numbers(tmp_path / "table.npy", label=str(label))
    np.testing.assert_array_equal(table.values, np.delete(VALUES, label, axis=1))
    np.testing.assert_array_equal(table.labels, VALUES[:, label])
    assert label == 1 or not table.values.flags.writeable  # still mapped


@pytest.mark.parametrize(("save", "name"), [(np.save, "t.npy"), (np.savez, "t.npz")])
def test_a_pickle_is_refused(tmp_path, save, name):
    save(tmp_path / name, np.array([{}], object))
    with pytest.raises(ValueError, match="Cannot read"):
        read_numbers(tmp_path / name)


@pytest.mark.parametrize("suffix", ["npy", "npz", "parquet", "xlsx", "csv.gz"])
@pytest.mark.parametrize("content", ["", CLEAN])
def test_a_damaged_file_is_named(read, suffix, content):
    with pytest.raises(ValueError, match=f"Cannot read .*t.{suffix}"):
        read(content, name=f"t.{suffix}")


def test_a_workbook(tmp_path):
    FRAME.to_excel(tmp_path / "t.xlsx", startrow=2, startcol=1)
    assert_clean(read_numbers(tmp_path / "t.xlsx", label="kind"))
    pd.DataFrame({"a": [1, "#DIV/0!", 2]}).to_excel(tmp_path / "t.xlsx", index=False)
    with pytest.raises(ValueError, match="line 3 holds '#DIV/0!'"):
        read_numbers(tmp_path / "t.xlsx")
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        pd.DataFrame({"About": ["Read me"]}).to_excel(book, sheet_name="Notes", index=False)
        FRAME.to_excel(book, sheet_name="Data")
    with pytest.raises(ValueError, match="sheet 'Notes' of 2; only the first"):
        read_numbers(tmp_path / "t.xlsx")


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_vectors_with_exact_ids_and_texts(tmp_path, suffix):
    ids, texts = [2**60 + n for n in range(4)], [" a", "b,\n2 c", 'd"', "É"]
    frame = pd.DataFrame({"id": ids, "v": list(VALUES), "text": texts}, index=[5, 3, 9, 1])
    getattr(frame, f"to_{suffix}")(tmp_path / f"t.{suffix}")
    table = read_numbers(tmp_path / f"t.{suffix}", texts=["id", "text"])
    assert (table.values.tolist(), table.names) == (VALUES.tolist(), ["v[0]", "v[1]", "v[2]"])
    assert ([int(each) for each in table.texts[0]], table.texts[1].tolist()) == (ids, texts)


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ([1.0, None], "row 2 holds nothing"),
        ([[1.0, 2], [3]], "row 2 .* a list of 2 numbers"),
        ([[1.0, 2], [3, None]], "row 2 .* a finite number"),
        (["u", "v"], "row 1 holds 'u'"),
    ],
)
def test_no_row_of_parquet_is_dropped(tmp_path, column, message):
    pd.DataFrame({"a": column}).to_parquet(tmp_path / "t.parquet")
    with pytest.raises(ValueError, match=message):
        read_numbers(tmp_path / "t.parquet")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    ("text", "lines"),
    [("é\rb\r\n\nc\fd", ["é\rb", "", "c\fd"]), ("é\rb\r", ["é", "b"]), ("é\n\n", ["é", ""])],
)
def test_one_item_for_each_line(tmp_path, encoding, text, lines):
    (tmp_path / "items.txt").write_bytes(text.encode(encoding))
    assert read_lines(tmp_path / "items.txt") == lines
