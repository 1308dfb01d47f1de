import json

from splinterjax.cli.score import score


def test_it_prints_and_plots(tmp_path, capsys):
    (tmp_path / "real.csv").write_text("1;u\n2;v\n" * 200)
    (tmp_path / "rows.csv").write_text("column_0,column_1\n" + "1,v\n2,u\n" * 200)
    score(tmp_path / "real.csv", tmp_path / "rows.csv", "-1", True, tmp_path / "plot.svg")
    assert json.loads(capsys.readouterr().out)["synthetic"] == {
        "one_way": 0,
        "two_way": 1,
        "three_way": None,
        "means": 0,
        "prediction": 0,
        "detection": 1,
    }
    assert "Synthetic" in (tmp_path / "plot.svg").read_text()
