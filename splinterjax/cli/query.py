"""`splinterjax query`: each task, from files, against a running server."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import jax
import msgspec
import numpy as np
import typer
from jax import Array

from splinterjax.cli.items import read_members
from splinterjax.cli.jobs import Arrays, Job, job_for
from splinterjax.cli.records import CollectionOption, Record
from splinterjax.cli.results import Output, Result
from splinterjax.cli.tables import (
    DecimalOption,
    HeaderOption,
    IgnoreOption,
    LabelOption,
    read_table,
)
from splinterjax.core.checks import bad_rows, raise_if
from splinterjax.schemes.lookup.oprf import ELEMENT_BYTES
from splinterjax.schemes.messages import SMALL_SLOTS
from splinterjax.service.catalogue import Catalogue
from splinterjax.service.client.remote import TIMEOUT, RemoteServer, connect
from splinterjax.tasks.inverse import inverse, solve
from splinterjax.tasks.nearest import nearest
from splinterjax.tasks.products import inner_products
from splinterjax.tasks.retrieval import retrieve
from splinterjax.tasks.sets import contains

Task = Literal["scores", "nearest", "retrieve", "contains", "inverse", "solve"]
_Batch = Callable[[Array, Any], Arrays]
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

    If it is cut short, run it again: it goes on, and pays for nothing twice.
    """
    if (rhs is None) == (task == "solve"):
        raise ValueError("`solve` takes two files, the matrix and RHS. Other tasks take one.")
    if (k or fetch) and task != "nearest":
        raise ValueError("-k and --fetch belong to the task `nearest`.")
    if (label or ignore) and task == "contains":
        raise ValueError("`contains` takes no --label or --ignore.")
    out, k = Output(output, as_json), k or _DEFAULT_K
    read = partial(read_table, header=header, decimal=decimal)
    asked = read_members(file) if task == "contains" else read(file, label, ignore).values
    sides = None if rhs is None else read(rhs).values
    server = _choose(connect(url, token, timeout=timeout, ca_file=ca_file), collection)
    asked, slots = _check(task, asked, server.catalogue, k if fetch else 0)
    parts = [token.strip(), collection, task, k, fetch, asked, sides]
    with job_for(parts, server, partial(_require_budget, server, slots)) as job:
        result: Result
        if task == "scores":
            result = _score(job, asked, _scores)["score"]
        elif task == "nearest":
            found = _score(job, asked, partial(_nearest, k=k))
            result = {"index": found["index"], "score": found["score"]}
            result |= _fetch(job, found["index"], server) if fetch else {}
        elif task == "retrieve":
            result = _fetch(job, asked, server)
            result = result.get("item", result)
        elif task == "contains":
            batches = _look_up(job, asked, lambda key, part: {"found": contains(key, part, server)})
            result = _joined(batches)["found"]
        else:
            result = job.step(task, partial(_invert, asked, sides, server))["result"]
        out.write(result)


def _choose(server: RemoteServer, collection: str) -> RemoteServer:
    if not collection and server.catalogue.infos:
        return server
    if collection not in (names := list(server)):
        raise ValueError(f"Give --collection, with one of the server's names: {names}.")
    return server[collection]


def _slots_for_a_query(info: Any) -> int:
    return info.examples()[0].slots


def _check(
    task: Task, asked: Any, catalogue: Catalogue, fetched: int
) -> tuple[Any, dict[str, int]]:
    """The input as its task takes it, and the slots that the job needs of each account."""
    if task == "contains":
        catalogue.info("item_set")
        return asked, {"queries": len(asked)}
    if task in ("inverse", "solve"):
        catalogue.info("inverter")
        return asked, {"queries": 1}
    if task == "retrieve":
        count, indices = catalogue.info("items").count, asked.reshape(-1)
        raise_if(
            ~((indices >= 0) & (indices < count) & (indices == np.floor(indices))),
            f"The index at position {{index}} is not a whole number from 0 to {count - 1}.",
        )
        return indices.astype(np.int64), {"items": len(indices)}
    info = catalogue.info("database")
    # A .npy file of one vector is read as a column.
    queries = asked.T if asked.shape == (info.dim, 1) else asked
    if (columns := queries.shape[1]) != info.dim:
        raise ValueError(
            f"The queries have {columns} columns, and the server's records have {info.dim}."
        )
    raise_if(bad_rows(queries), "Query {index} holds NaN or infinity.")
    if fetched:
        catalogue.info("items")
    slots = len(queries) * _slots_for_a_query(info)
    return queries, {"queries": slots, "items": len(queries) * fetched}


def _require_budget(server: RemoteServer, needed: dict[str, int]) -> None:
    """Refuse at the start what would stop part of the way, with the budget spent."""
    for account, slots in needed.items():
        if slots and (left := server.remaining(account)) is not None and slots > left:
            raise PermissionError(
                f"This needs {slots:,} slots for {account}, and the token has {left:,} left."
            )


def _in_batches(job: Job, name: str, rows: Any, length: int, task: _Batch) -> list[Arrays]:
    return [
        job.step(f"{name}-{start}", lambda key: task(key, rows[start : start + length]))  # noqa: B023
        for start in range(0, max(len(rows), 1), length)
    ]


def _joined(batches: list[Arrays]) -> Arrays:
    return jax.tree.map(lambda *same: np.concatenate(same), *batches)


def _scores(key: Array, queries: np.ndarray, server: RemoteServer) -> dict[str, Any]:
    return {"score": inner_products(key, queries, server)}


def _nearest(key: Array, queries: np.ndarray, server: RemoteServer, k: int) -> dict[str, Any]:
    return dict(zip(("index", "score"), nearest(key, queries, server, k), strict=False))


def _score(job: Job, queries: np.ndarray, task: Callable[..., Arrays]) -> Arrays:
    """`task` on batches that fit the server's limits, for the records that the job began with."""
    limits, info = job.pinned.limits, job.pinned.catalogue.info("database")
    most = min(len(queries), max(limits.batch // _slots_for_a_query(info), 1))
    length = limits.longest_batch(most, info.traffic)
    return _joined(_in_batches(job, "scores", queries, length, partial(task, server=job.pinned)))


def _look_up(job: Job, asked: Any, task: _Batch) -> list[Arrays]:
    limits = job.pinned.limits
    length = min(SMALL_SLOTS * limits.batch, limits.body // ELEMENT_BYTES)
    return _in_batches(job, "items", asked, length, task)


def _fetch(job: Job, indices: np.ndarray, server: RemoteServer) -> Arrays:
    """The column "item", or "id" and "text", with None for a record that was removed."""

    def packed(key: Array, part: np.ndarray) -> Arrays:
        items = msgspec.msgpack.encode(retrieve(key, np.maximum(part, 0), server))
        return {"packed": np.frombuffer(items, np.uint8)}

    batches = _look_up(job, indices.reshape(-1), packed)
    items = [item for each in batches for item in msgspec.msgpack.decode(each["packed"].data)]
    names = Record.__struct_fields__ if server.catalogue.has_ids else ("item",)
    cells = np.full((len(names), *indices.shape), None, object)
    for place, item in zip(np.ndindex(indices.shape), items, strict=True):
        if item is None or indices[place] < 0:
            continue
        if server.catalogue.has_ids:
            cells[:, *place] = msgspec.structs.astuple(msgspec.json.decode(item, type=Record))
        else:
            cells[0, *place] = item.decode(errors="backslashreplace")
    return dict(zip(names, cells, strict=True))


def _invert(matrix: np.ndarray, rhs: np.ndarray | None, server: RemoteServer, key: Array) -> Arrays:
    # Text and float64 files keep all their digits.
    with jax.enable_x64(True):
        if rhs is None:
            return {"result": np.asarray(inverse(key, matrix, server))}
        sides = rhs[:, 0] if rhs.shape[1] == 1 else rhs
        return {"result": np.asarray(solve(key, matrix, sides, server))}
