"""The `splinterjax` command: its subcommands, and how their errors reach the user."""

import sys

import typer

from splinterjax.cli import audit_budget, audit_leaks, demo, query, serve, token, train
from splinterjax.cli.runtime import remember_programs

app = typer.Typer(
    help="Private computation by splintering.",
    no_args_is_help=True,
    add_completion=False,
    # A traceback with locals would print secrets.
    pretty_exceptions_enable=False,
)
audit = typer.Typer(help="Measure what each party can learn.", no_args_is_help=True)
audit.command()(audit_leaks.leaks)
audit.command()(audit_budget.budget)

app.command()(demo.demo)
app.command()(train.train)
app.command()(serve.serve)
app.command()(query.query)
app.add_typer(token.app, name="token")
app.add_typer(audit, name="audit")


def main() -> None:
    """Run the command. Bad input gives one line and exit status 2."""
    remember_programs()
    try:
        app()
    except (ValueError, TypeError, OSError, ImportError) as error:
        lacks_extra = isinstance(error, ImportError) and sys.argv[1:2] == ["audit"]
        mend = "; install splinterjax with its `audit` extra" if lacks_extra else ""
        print(f"error: {error}{mend}", file=sys.stderr)
        sys.exit(2)
