import subprocess
import sys
from importlib import metadata

import pytest
from typer.testing import CliRunner

from splinterjax.cli.app import create_app

COMMANDS = ["demo", "train", "serve", "query", "token", "audit"]


def run(prelude, *arguments):
    script = f"import sys; {prelude}; from splinterjax.cli.app import main; main()"
    return subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True
    )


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
        "import signal, weakref; from splinterjax.service.state import State; "
        "signal.signal(signal.SIGINT, signal.default_int_handler); "
        "State.create_token = lambda *_: weakref.ref(set(), lambda _: signal.raise_signal(2))"
    )
    result = run(prelude, "token", "create", "ada", "--state", tmp_path)
    assert (result.returncode, result.stdout, result.stderr) == (130, "", "")


def test_a_missing_extra_is_named(tmp_path):
    options = "--inverter", "--public", "--port", "0", "--state", tmp_path
    result = run("sys.modules['uvicorn'] = None", "serve", *options)
    assert result.returncode == 2
    assert result.stderr.endswith("uvicorn, from an extra: pip install 'splinterjax[serve]'\n")
