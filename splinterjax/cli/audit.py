"""`splinterjax audit`: the group of commands that measure what each party can learn."""

import typer

from splinterjax.cli.audit_budget import budget
from splinterjax.cli.audit_leaks import leaks

audit = typer.Typer(no_args_is_help=True)
audit.command()(leaks)
audit.command()(budget)
