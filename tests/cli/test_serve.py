"""Refusals that come before any socket is opened. tests/service runs the command itself."""

import jax
import numpy as np
import pytest
from typer.testing import CliRunner

from splinterjax.cli.app import create_app
from splinterjax.cli.serve import _database


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--inverter", "--budget N or --public.*a few hundred.*determine the whole database"),
        ("--inverter --public --budget 5", "either"),
        ("--budget 5", "nothing to serve"),
        ("--inverter --budget 5 --noise 1", "need RECORDS"),
    ],
)
def test_an_unsafe_or_empty_server_does_not_start(tmp_path, options, cause):
    command = ["serve", "--state", str(tmp_path / "state"), "--port", "0", *options.split()]
    with pytest.raises(ValueError, match=cause):
        CliRunner().invoke(create_app("serve"), command, catch_exceptions=False)
    assert not (tmp_path / "state").exists()


def test_public_records_do_not_follow_their_file(tmp_path):
    np.save(path := tmp_path / "records.npy", np.ones((4, 3), np.float32))
    database = jax.block_until_ready(_database(path, None, "dot", True, False, 0.0))
    np.save(path, np.zeros((4, 3), np.float32))
    np.testing.assert_array_equal(database.records, 1)
