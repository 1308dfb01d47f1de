import subprocess
import sys

import pytest

from splinterjax.cli.tables import read_private_table, read_table


def test_it_says_what_it_read(tmp_path, capsys):
    (tmp_path / "t.csv").write_text("Title\n,id,x,\x1b,kind\n0,5,1,2,u\n\n1,6,3,4,v\n")
    read_table(tmp_path / "t.csv", "kind", ["id"])
    assert capsys.readouterr().err.endswith(
        "t.csv: 2 rows of 2 columns (x, '\\x1b'); header on line 2; skipped 1 line above the "
        "table; set aside row names, id, kind (label)\n"
    )


def test_one_message_names_every_column_that_is_not_numeric(tmp_path):
    (tmp_path / "t.csv").write_text("name,sex,age,fare\nAnn,f,30,7.5\nBo,m,,8\nCy,m,4,9\n")
    message = r"'name'.*'sex'.*line 3 holds nothing in column 'age'.*--ignore.*--label.*publish"
    with pytest.raises(ValueError, match=message):
        read_table(tmp_path / "t.csv")


def test_a_private_reading_tells_the_owner_what_was_lost(tmp_path, capsys):
    (tmp_path / "t.csv").write_bytes(b"Sales in May\na,b\n1,\xff\n2\n")
    with pytest.raises(ValueError, match=r"'Sales in May'.*--skip"):
        read_private_table(tmp_path / "t.csv")
    read_private_table(tmp_path / "t.csv", skip=1)
    dropped, replaced = capsys.readouterr().err.splitlines()
    assert "Dropped 1 row" in dropped
    assert "in 1 cell" in replaced


def test_the_reader_needs_no_jax():
    program = "import sys, splinterjax.cli.tables; assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
