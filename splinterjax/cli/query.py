"""`splinterjax query`: each task, from files, against a running server."""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from splinterjax.cli.items import read_members
from splinterjax.cli.results import Output
from splinterjax.cli.service import CollectionOption, printing_the_log
from splinterjax.cli.tables import (
    DecimalOption,
    EncodingOption,
    HeaderOption,
    IgnoreOption,
    LabelOption,
    SkipOption,
    read_table,
)
from splinterjax.service.client.jobs import Task, run_job
from splinterjax.service.client.remote import TIMEOUT, RemoteServer, connect

_DEFAULT_K = 10


def query(
    task: Annotated[Task, typer.Argument(metavar="TASK", help="One of the six above.")],
    url: Annotated[str, typer.Argument(help="The server, such as http://127.0.0.1:8000.")],
    file: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="What to ask.")],
    token: Annotated[
        str, typer.Option(envvar="SPLINTERJAX_TOKEN", help="Prefer the variable: ps shows options.")
    ],
    rhs: Annotated[
        Path | None, typer.Argument(exists=True, dir_okay=False, help="Right-hand sides to solve.")
    ] = None,
    k: Annotated[
        int | None, typer.Option("-k", min=1, help=f"How many nearest; {_DEFAULT_K} by default.")
    ] = None,
    fetch: Annotated[bool, typer.Option("--fetch", help="Retrieve the nearest's items.")] = False,
    collection: CollectionOption = "",
    label: LabelOption = None,
    ignore: IgnoreOption = None,
    header: HeaderOption = None,
    decimal: DecimalOption = None,
    skip: SkipOption = 0,
    encoding: EncodingOption = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", dir_okay=False, help="Save as .npy or .json.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
    ca_file: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="A private authority's TLS certificate."),
    ] = None,
    timeout: Annotated[float, typer.Option(help="Seconds to wait for each reply.")] = TIMEOUT,
) -> None:
    """Ask a server, without showing it what is asked.

    \b
    scores    every record's score, for each row of FILE
    nearest   the closest records to each row of FILE, best first, with ties marked
    retrieve  the items whose positions, counted from 0, are in FILE
    contains  whether each line of FILE, or row of a .npy file, is in the set
    inverse   the inverse of the matrix in FILE
    solve     the x with FILE @ x = RHS

    If it is cut short, run it again. It goes on, and pays again only if the table has changed,
    for the one batch that was under way.
    """
    if (rhs is None) == (task == "solve"):
        raise ValueError("`solve` takes two files, the matrix and RHS. Other tasks take one.")
    if (k or fetch) and task != "nearest":
        raise ValueError("-k and --fetch belong to the task `nearest`.")
    if (label or ignore) and task == "contains":
        raise ValueError("`contains` takes no --label or --ignore.")
    out, k = Output(output, as_json), k or _DEFAULT_K
    read = partial(read_table, header=header, decimal=decimal, skip=skip, encoding=encoding)
    asked = read_members(file, encoding) if task == "contains" else read(file, label, ignore).values
    sides = None if rhs is None else read(rhs).values
    server = _choose(connect(url, token, timeout=timeout, ca_file=ca_file), collection)
    with printing_the_log(), run_job(server, task, asked, sides, k=k, fetch=fetch) as result:
        out.write(result)
        sys.stdout.flush()


def _choose(server: RemoteServer, collection: str) -> RemoteServer:
    if not collection and server.catalogue.infos:
        return server
    if collection not in (names := list(server)):
        raise ValueError(f"Give --collection, with one of the server's names: {names}.")
    return server[collection]
