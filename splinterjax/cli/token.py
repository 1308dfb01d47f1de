"""`splinterjax token`: creating, listing, topping up and revoking the tokens of a server."""

import json
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from splinterjax.cli.service import StateOption
from splinterjax.service.server.state import ACCOUNTS, State, Token

Name = Annotated[str, typer.Argument(help="Who holds the token.")]
_COLUMNS = "name created spent fetched budget item_budget added added_items status".split()  # noqa: SIM905

token = typer.Typer(no_args_is_help=True)


def _slots(help: str) -> Any:
    return typer.Option(min=0, metavar="N", help=help)


@token.command()
def create(
    name: Name,
    state: StateOption,
    budget: Annotated[int | None, _slots("Its queries, in place of the server's budget.")] = None,
    item_budget: Annotated[int | None, _slots("Its fetched items, likewise.")] = None,
) -> None:
    """Print a new token. Only its hash is stored, so it cannot be shown again."""
    print(State(state).create_token(name, budget, item_budget))


def _describe(state: State, token: Token) -> list[Any]:
    accounts = [state.account(token, name) for name in ACCOUNTS]
    counts = [count for pair in zip(*accounts, strict=True) for count in pair]
    return [token.name, token.created, *counts, "revoked" if token.revoked else "valid"]


@token.command("list")
def list_tokens(
    state: StateOption,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Show each token's queries spent and items fetched, its own budgets and its top-ups."""
    ledger = State(state, create=False)
    rows = [_describe(ledger, each) for each in ledger.tokens()]
    if as_json:
        print(json.dumps([dict(zip(_COLUMNS, row, strict=True)) for row in rows]))
        return
    table = Table(*_COLUMNS, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*("-" if cell is None else str(cell) for cell in row))
    Console(width=200).print(table)


@token.command("top-up")
def top_up(
    name: Name,
    state: StateOption,
    queries: Annotated[int, _slots("More queries.")] = 0,
    items: Annotated[int, _slots("More fetched items.")] = 0,
) -> None:
    """Give a token more slots, beyond its budget."""
    if not (queries or items):
        raise ValueError("Give --queries N, --items N or both.")
    State(state, create=False).top_up(name, queries, items)


@token.command()
def revoke(name: Name, state: StateOption) -> None:
    """End a token. A running server refuses it from the next request."""
    State(state, create=False).revoke_token(name)
