import csv
import datetime

import pandas as pd
import pyarrow as pa
import pytest

from splinterjax.tables.files import check_writable, write_table


@pytest.mark.parametrize("suffix", ["csv", "tsv", "parquet"])
def test_pandas_reads_back_what_was_written(tmp_path, suffix):
    texts = ["<=50K", "-", 'a,"b"\n\tc', "é", None]
    table = pa.table(
        {
            "text, or not": pa.array(texts).dictionary_encode(),
            "x": [-0.1, 1e10, 1e-7, 1e300, None],
            "flag": [True, False, True, True, False],
        }
    )
    write_table(path := tmp_path / f"t.{suffix}", iter([table[:2], table[:0], table[2:]]))
    separator = {"csv": ",", "tsv": "\t"}.get(suffix)
    frame = pd.read_csv(path, sep=separator) if separator else pd.read_parquet(path)
    assert pa.table(frame).to_pydict() == table.to_pydict()


def test_cells_are_written_plainly(tmp_path):
    columns = {
        "x": [-0.0, 12345678901.5, 1e-7, float("nan")],
        "y": pa.array([0.1, 40, -3, None], "float32"),
        "t": [datetime.datetime(2020, 1, 2, 3), None, None, None],
    }
    write_table(tmp_path / "t.csv", pa.table(columns))
    expected = "x,y,t\n0,0.1,2020-01-02 03:00:00\n12345678901.5,40,\n0.0000001,-3,\n,,\n"
    assert (tmp_path / "t.csv").read_text() == expected


def test_text_stays_text_in_a_spreadsheet(tmp_path):
    formulas, others = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1"], ["-5", "-", "a=b", ""]
    write_table(tmp_path / "t.csv", pa.table({"=name": formulas + others}))
    with (tmp_path / "t.csv").open(newline="") as file:
        cells = [cell for (cell,) in csv.reader(file)]
    assert cells == [f"'{cell}" for cell in ["=name", *formulas]] + others


def test_a_failure_leaves_the_old_file(tmp_path):
    def tables():
        yield pa.table({"x": [1]})
        raise RuntimeError

    (tmp_path / "t.csv").write_text("old")
    with pytest.raises(RuntimeError):
        write_table(tmp_path / "t.csv", tables())
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("name", "message"), [("t.json", "must end in"), ("no/t.csv", "no folder")]
)
def test_a_bad_path_is_refused_first(tmp_path, name, message):
    with pytest.raises((ValueError, OSError), match=message):
        check_writable(tmp_path / name)
