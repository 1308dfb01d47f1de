"""The `splinterjax` command: its subcommands, and how their errors reach the user."""

import sys

import typer

from splinterjax.cli import query, serve, token

app = typer.Typer(
    help="Private computation by splintering.",
    no_args_is_help=True,
    add_completion=False,
    # A traceback with locals would print secrets.
    pretty_exceptions_enable=False,
)
app.command()(serve.serve)
app.command()(query.query)
app.add_typer(token.app, name="token")


def main() -> None:
    """Run the command. Bad input gives one line and exit status 2."""
    try:
        app()
    except (ValueError, TypeError, OSError, ImportError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
