"""`splinterjax token`: creating, listing and revoking the tokens that a server accepts."""

import json
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from splinterjax.service.state import State

StateOption = Annotated[
    Path,
    typer.Option(metavar="DIR", file_okay=False, help="The server's key, tokens and budgets."),
]
Name = Annotated[str, typer.Argument(help="Who holds the token.")]

token = typer.Typer(no_args_is_help=True)


@token.command()
def create(name: Name, state: StateOption) -> None:
    """Print a new token. Only its hash is stored, so it cannot be shown again."""
    print(State(state).create_token(name))


@token.command("list")
def list_tokens(
    state: StateOption,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Show each token's name and the slots that it has spent."""
    columns = "name", "created", "spent", "status"
    rows = [
        (each.name, each.created, each.spent, "revoked" if each.revoked else "valid")
        for each in State(state, create=False).tokens()
    ]
    if as_json:
        print(json.dumps([dict(zip(columns, row, strict=True)) for row in rows]))
        return
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(str, row))
    Console(width=120).print(table)


@token.command()
def revoke(name: Name, state: StateOption) -> None:
    """End a token. A running server refuses it from the next request."""
    State(state, create=False).revoke_token(name)
