"""Refusals that come before any socket is opened. tests/service runs the command itself."""

import pytest
from typer.testing import CliRunner

from splinterjax.cli.app import create_app


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--inverter", "--budget or --public.*few dozen.*determine the whole database"),
        ("--inverter --public --budget 5", "either"),
        ("--budget 5", "nothing to serve"),
        ("--inverter --budget 5 --noise 1", "need RECORDS"),
        ("--resume --rebuild --public", "--resume takes the place"),
    ],
)
def test_an_unsafe_or_empty_server_does_not_start(tmp_path, options, cause):
    command = ["serve", "--state", str(tmp_path / "state"), "--port", "0", *options.split()]
    with pytest.raises(ValueError, match=cause):
        CliRunner().invoke(create_app("serve"), command, catch_exceptions=False)
    assert not (tmp_path / "state").exists()
