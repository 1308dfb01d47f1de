import json
import re

import pytest
from typer.testing import CliRunner

from splinterjax.cli.app import create_app
from splinterjax.service.server.state import State


def run(*arguments, state):
    command = ["token", *arguments, "--state", str(state)]
    return CliRunner().invoke(create_app("token"), command, catch_exceptions=False).output


def test_create_prints_the_token_alone_and_list_never_does(tmp_path):
    printed = run("create", "ada", state=tmp_path)
    assert re.fullmatch(r"sj_[\w-]{43}\n", printed)
    assert State(tmp_path).find_token(printed.strip()).name == "ada"
    assert re.fullmatch(
        r"name .*\nada +\S+ +0 +0 +- +- +0 +0 +valid *\n", run("list", state=tmp_path)
    )


def test_revoke_shows_in_the_list(tmp_path):
    run("create", "ada", state=tmp_path)
    run("revoke", "ada", state=tmp_path)
    assert [row["status"] for row in json.loads(run("list", "--json", state=tmp_path))] == [
        "revoked"
    ]
    with pytest.raises(ValueError, match="No valid token"):
        run("revoke", "ada", state=tmp_path)


def test_a_mistyped_folder_is_not_taken_for_an_empty_one(tmp_path):
    with pytest.raises(FileNotFoundError, match="not the state folder"):
        run("list", state=tmp_path / "typo")


def test_a_budget_of_its_own_and_a_top_up(tmp_path):
    run("create", "ada", "--budget", "5", state=tmp_path)
    run("top-up", "ada", "--items", "30", state=tmp_path)
    (row,) = json.loads(run("list", "--json", state=tmp_path))
    names = "budget", "item_budget", "added", "added_items"
    assert [row[name] for name in names] == [5, None, 0, 30]
    with pytest.raises(ValueError, match="--queries N"):
        run("top-up", "ada", state=tmp_path)
