"""The `splinterjax` command: its subcommands, and how their errors reach the user."""

import errno
import gc
import importlib
import io
import os
import re
import signal
import sys
import traceback
from typing import Annotated, NoReturn

import typer

# Each is the function or group of that name, in the module of that name.
_COMMANDS = {
    "demo": "Train a decoy for a table, and query its rows privately.",
    "publish": "Turn a table into synthetic rows, with differential privacy.",
    "score": "Compare published rows with the real ones.",
    "train": "Fit a Gaussian target to vectors, and train decoys of it.",
    "sample": "Write synthetic rows from trained decoys.",
    "serve": "Answer private queries over HTTP.",
    "query": "Ask a server, without showing it what is asked.",
    "token": "Create, list, top up and revoke a server's tokens.",
    "records": "Add, remove or export the records of a served table.",
    "audit": "Measure what each party can learn.",
    "compare": "Time the paper's CPU method against this library's.",
    "reproduce": "Run the source paper's experiments again.",
}
_EXTRAS = {"serve": "serve", "reproduce": "paper"}
_EXTRAS |= dict.fromkeys(["audit", "compare", "score", "train"], "audit")
_WITHOUT_JAX = ("token", "score")
# Exit statuses. 1 is kept for a decoy that missed τ.
_BAD_INPUT, _DISK_FAILURE, _BUG = 2, 3, 4
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EROFS)
_SHOW_CURSOR = b"\x1b[?25h\n"  # progress bars hide it


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib import metadata

        print(metadata.version("splinterjax"))
        raise typer.Exit


def _overview(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print it and exit.")
    ] = False,
) -> None:
    """Private computation by splintering."""


def create_app(command: str | None) -> typer.Typer:
    """An app that runs `command`. The others are only listed, since imports take a while."""
    app = typer.Typer(
        callback=_overview,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode="markdown",  # which wraps a docstring's lines as paragraphs
        # A traceback with locals would print secrets.
        pretty_exceptions_enable=False,
    )
    for name, summary in _COMMANDS.items():
        found = typer.Typer()
        if name == command:
            found = getattr(importlib.import_module(f"splinterjax.cli.{name}"), name)
        if isinstance(found, typer.Typer):
            app.add_typer(found, name=name, help=summary)
        else:
            app.command(short_help=summary)(found)
    return app


def _quit(*_: object) -> NoReturn:
    """End at once, which every stored file survives.

    A KeyboardInterrupt is lost if it lands in JAX's callbacks, and crashes a compilation.
    """
    if os.isatty(2):
        os.write(2, _SHOW_CURSOR)
    os._exit(130)


def _start(command: str | None) -> typer.Typer:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _quit)
    # Imports make no garbage, and searching their objects for some would take a quarter longer.
    gc.disable()
    app = create_app(command)
    gc.freeze()
    gc.enable()
    if command and command not in _WITHOUT_JAX:
        from splinterjax.cli.runtime import remember_programs, share_the_gpu

        share_the_gpu()
        remember_programs()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A result that was paid for must print, whatever the terminal can show.
        sys.stdout.reconfigure(errors="backslashreplace")
    return app


def _explain(error: Exception, command: str | None) -> tuple[str, int]:
    """What to tell the user, and the exit status."""
    if isinstance(error, OSError) and (error.filename or error.errno in _DISK_ERRORS):
        return f"{error.filename or 'Cannot write'}: {error.strerror}", _DISK_FAILURE
    if isinstance(error, ValueError | TypeError | OSError):
        return str(error), _BAD_INPUT
    if isinstance(error, MemoryError) or re.search("RESOURCE_EXHAUSTED|Out of memory", str(error)):
        return f"This job does not fit in memory. {error}".splitlines()[0], _BAD_INPUT
    if isinstance(error, ModuleNotFoundError) and command in _EXTRAS:
        install = f"pip install 'splinterjax[{_EXTRAS[command]}]'"
        return f"This needs {error.name}, from an extra: {install}", _BAD_INPUT
    traceback.print_exception(error)
    return "This is a fault in splinterjax. Please report it.", _BUG


def main() -> None:
    """Run the command. A failure gives one line, and an exit status that tells its kind."""
    command = next((word for word in sys.argv[1:] if word in _COMMANDS), None)
    try:
        try:
            _start(command)()
        finally:
            sys.stdout.flush()
    except Exception as error:
        message, status = _explain(error, command)
        print(f"error: {message}", file=sys.stderr)
        if status == _DISK_FAILURE:
            sys.stdout = io.StringIO()  # or Python tries a failed flush again, with its own status
        sys.exit(status)
