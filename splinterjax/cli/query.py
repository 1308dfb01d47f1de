"""`splinterjax query`: each task, from files, against a running server."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import jax
import numpy as np
import typer

from splinterjax.cli.items import read_members
from splinterjax.cli.results import Output, Result
from splinterjax.cli.tables import LabelOption, read_table
from splinterjax.core.checks import bad_rows, raise_if
from splinterjax.keys import secret_key
from splinterjax.schemes.messages import SMALL_SLOTS
from splinterjax.service.client import TIMEOUT, RemoteServer, connect
from splinterjax.tasks.inverse import inverse, solve
from splinterjax.tasks.nearest import nearest
from splinterjax.tasks.products import inner_products
from splinterjax.tasks.retrieval import retrieve
from splinterjax.tasks.sets import contains

Task = Literal["scores", "nearest", "retrieve", "contains", "inverse", "solve"]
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
    label: LabelOption = None,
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
    nearest   the closest records to each row of FILE, best first
    retrieve  the items whose positions, counted from 0, are in FILE
    contains  whether each line of FILE, or row of a .npy file, is in the set
    inverse   the inverse of the matrix in FILE
    solve     the x with FILE @ x = RHS
    """
    if (rhs is None) == (task == "solve"):
        raise ValueError("`solve` takes two files, the matrix and RHS. Other tasks take one.")
    if (k or fetch) and task != "nearest":
        raise ValueError("-k and --fetch belong to the task `nearest`.")
    if label is not None and task == "contains":
        raise ValueError("`contains` takes no --label.")
    out = Output(output, as_json)
    asked = read_members(file) if task == "contains" else read_table(file, label).values
    server = connect(url, token, timeout=timeout, ca_file=ca_file)
    if task == "scores":
        result = _in_batches(inner_products, _as_queries(asked, server), server, "database")
    elif task == "nearest":
        result = _search(_as_queries(asked, server), server, k or _DEFAULT_K, fetch)
    elif task == "retrieve":
        result = _fetch(asked.reshape(-1), server)
    elif task == "contains":
        result = _in_batches(contains, asked, server, "item_set")
    else:
        result = _invert(asked, None if rhs is None else read_table(rhs).values, server)
    out.write(result)


def _require_budget(server: RemoteServer, slots: int) -> None:
    """Refuse at the start what would stop part of the way, with the budget spent."""
    remaining = server.remaining()
    if remaining is not None and slots > remaining:
        raise PermissionError(
            f"This needs {slots:,} slots, and the token's budget has {remaining:,} left."
        )


def _in_batches(task: Callable[..., Any], rows: Any, server: RemoteServer, holding: str) -> Any:
    """`task` on batches of `rows` that fit the server's limits, with the results joined."""
    info = server.catalogue.info(holding)
    _require_budget(server, len(rows))
    total, most = max(len(rows), 1), server.limits.batch
    # Set items go in larger batches, unless each needs a query for its bucket.
    is_small = holding == "item_set" and info.downloads(min(total, SMALL_SLOTS * most))
    length = min(total, SMALL_SLOTS * most if is_small else most)
    while length > 1 and max(info.traffic(length)) > server.limits.body:
        length //= 2
    parts = [task(secret_key(), rows[i : i + length], server) for i in range(0, total, length)]
    return jax.tree.map(lambda *same: np.concatenate(same), *parts)


def _as_queries(table: np.ndarray, server: RemoteServer) -> np.ndarray:
    dim = server.catalogue.info("database").dim
    # A .npy file of one vector is read as a column.
    queries = table.T if table.shape == (dim, 1) else table
    if queries.shape[1] != dim:
        raise ValueError(
            f"The queries have {queries.shape[1]} columns, and the server's records have {dim}."
        )
    raise_if(bad_rows(queries), "Query {index} holds NaN or infinity.")
    return queries


def _search(queries: np.ndarray, server: RemoteServer, k: int, fetch: bool) -> Result:
    if fetch:
        records, items = map(server.catalogue.info, ("database", "items"))
        if items.count != records.count:
            raise ValueError(
                f"--fetch needs {records.count} items, one a record, not {items.count}."
            )
        _require_budget(server, len(queries) * (1 + k))
    indices, scores = _in_batches(partial(nearest, k=k), queries, server, "database")
    result = {"index": indices, "score": scores}
    if fetch:
        result["item"] = _fetch(indices.reshape(-1), server).reshape(indices.shape)
    return result


def _fetch(indices: np.ndarray, server: RemoteServer) -> np.ndarray:
    def texts(*arguments: Any) -> np.ndarray:
        items: Any = retrieve(*arguments)
        return np.array([item.decode(errors="backslashreplace") for item in items], object)

    count = server.catalogue.info("items").count
    raise_if(
        ~((indices >= 0) & (indices < count) & (indices == np.floor(indices))),
        f"The index at position {{index}} is not a whole number from 0 to {count - 1}.",
    )
    return _in_batches(texts, indices.astype(np.int64), server, "items")


def _invert(matrix: np.ndarray, rhs: np.ndarray | None, server: RemoteServer) -> np.ndarray:
    server.catalogue.info("inverter")  # or an error that names the option
    # Text and float64 files keep all their digits.
    with jax.enable_x64(True):
        if rhs is None:
            return np.asarray(inverse(secret_key(), matrix, server))
        sides = rhs[:, 0] if rhs.shape[1] == 1 else rhs
        return np.asarray(solve(secret_key(), matrix, sides, server))
