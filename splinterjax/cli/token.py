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

app = typer.Typer(help="Create, list and revoke a server's tokens.", no_args_is_help=True)


@app.command()
def create(name: Name, state: StateOption) -> None:
    """Print a new token. Only its hash is stored, so it cannot be shown again."""
    print(State(state).create_token(name))


@app.command("list")
def list_tokens(
    state: StateOption,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Show each token's name and the slots that it has spent."""
    columns = "name", "created", "spent", "status"
    rows = [
        (token.name, token.created, token.spent, "revoked" if token.revoked else "valid")
        for token in State(state, create=False).tokens()
    ]
    if as_json:
        print(json.dumps([dict(zip(columns, row, strict=True)) for row in rows]))
        return
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(str, row))
    Console(width=120).print(table)


@app.command()
def revoke(name: Name, state: StateOption) -> None:
    """End a token. A running server refuses it from the next request."""
    State(state, create=False).revoke_token(name)
