import os
import subprocess
import sys
from importlib import metadata

import pytest
from typer.testing import CliRunner

from splinterjax.cli.app import create_app

COMMANDS = ["demo", "train", "sample", "serve", "query", "token", "audit"]


def run(prelude, *arguments, **options):
    script = f"import sys; {prelude}; from splinterjax.cli.app import main; main()"
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    return subprocess.run([sys.executable, "-c", script, *arguments], **options)


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_is_listed_and_has_help(command):
    assert command in CliRunner().invoke(create_app(None), ["--help"]).output
    result = CliRunner().invoke(create_app(command), [command, "--help"])
    assert (result.exit_code, "Usage" in result.output) == (0, True)


def test_the_version():
    output = CliRunner().invoke(create_app(None), ["--version"]).output
    assert output.strip() == metadata.version("splinterjax")


def test_ctrl_c_ends_a_command_even_where_exceptions_are_ignored(tmp_path):
    prelude = (
        "import signal, weakref; from splinterjax.service.server.state import State; "
        "signal.signal(signal.SIGINT, signal.default_int_handler); "
        "State.create_token = lambda *_: weakref.ref(set(), lambda _: signal.raise_signal(2))"
    )
    result = run(prelude, "token", "create", "ada", "--state", tmp_path)
    assert (result.returncode, result.stdout, result.stderr) == (130, "", "")


def test_a_missing_extra_is_named(tmp_path):
    options = "--inverter", "--public", "--port", "0", "--state", tmp_path
    result = run("sys.modules['aiohttp'] = None", "serve", *options)
    assert result.returncode == 2
    assert result.stderr.endswith("aiohttp, from an extra: pip install 'splinterjax[serve]'\n")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs Linux")
def test_output_that_cannot_be_written_is_a_failure_of_the_disk():
    with open("/dev/full", "w") as full:
        result = run("pass", "--version", stdout=full)
    assert result.returncode == 3
    assert result.stderr == "error: Cannot write: No space left on device\n"


@pytest.mark.parametrize(("error", "status"), [("MemoryError()", 2), ("KeyError()", 4)])
def test_no_failure_has_the_status_of_a_missed_tau(error, status):
    prelude = f"import splinterjax.cli.app as app; app._start = lambda _: exec('raise {error}')"
    result = run(prelude)
    assert (result.returncode, "Traceback" in result.stderr) == (status, status == 4)
