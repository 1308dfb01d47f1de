"""`splinterjax query`: each task, from files, against a running server."""

import io
import json
import os
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from splinterjax.cli import tables
from splinterjax.cli.service import CollectionOption, printing_the_log, read_members
from splinterjax.core.files import atomically
from splinterjax.service.client.jobs import Result, Task, run_job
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
    label: tables.LabelOption = None,
    ignore: tables.IgnoreOption = None,
    header: tables.HeaderOption = None,
    decimal: tables.DecimalOption = None,
    skip: tables.SkipOption = 0,
    encoding: tables.EncodingOption = None,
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

    * `scores`: every record's score, for each row of FILE
    * `nearest`: the closest records to each row of FILE, best first, with ties marked
    * `retrieve`: the items whose positions, counted from 0, are in FILE
    * `contains`: whether each line of FILE, or row of a .npy file, is in the set
    * `inverse`: the inverse of the matrix in FILE
    * `solve`: the x with FILE @ x = RHS

    If it is cut short, run it again. It goes on, and pays again only if the table has changed,
    for the one batch that was under way.
    """
    if (rhs is None) == (task == "solve"):
        raise ValueError("`solve` takes two files, the matrix and RHS. Other tasks take one.")
    if (k or fetch) and task != "nearest":
        raise ValueError("-k and --fetch belong to the task `nearest`.")
    if (label or ignore) and task == "contains":
        raise ValueError("`contains` takes no --label or --ignore.")
    if output is not None:
        _require_writable(output, as_json)
    k = k or _DEFAULT_K
    read = partial(tables.read_table, header=header, decimal=decimal, skip=skip, encoding=encoding)
    asked = read_members(file, encoding) if task == "contains" else read(file, label, ignore).values
    sides = None if rhs is None else read(rhs).values
    server = _choose(connect(url, token, timeout=timeout, ca_file=ca_file), collection)
    with printing_the_log(), run_job(server, task, asked, sides, k=k, fetch=fetch) as result:
        if output is not None:
            _save(result, output)
        else:
            for line in [_json(result)] if as_json else _table(result):
                print(line)
            sys.stdout.flush()


def _choose(server: RemoteServer, collection: str) -> RemoteServer:
    if not collection and server.catalogue.infos:
        return server
    if collection not in (names := list(server)):
        raise ValueError(f"Give --collection, with one of the server's names: {names}.")
    return server[collection]


def _require_writable(path: Path, as_json: bool) -> None:
    """This is checked first, since a result costs budget."""
    if path.suffix.lower() not in ((".json",) if as_json else (".json", ".npy")):
        raise ValueError("--output must end in .json, or without --json in .npy.")
    places = [path.parent, path] if path.exists() else [path.parent]
    if not (path.parent.is_dir() and all(os.access(each, os.W_OK) for each in places)):
        raise OSError(f"Cannot write {path}: its folder is missing, or it is read-only.")


def _save(result: Result, path: Path) -> None:
    with atomically(path) as unfinished:
        if path.suffix.lower() == ".json":
            unfinished.write_bytes(_json(result).encode() + b"\n")
        else:
            # In memory first, because NumPy's own writes do not say why they failed.
            np.save(content := io.BytesIO(), _array(result), allow_pickle=False)
            unfinished.write_bytes(content.getbuffer())


def _json(result: Result) -> str:
    """A removed record's score and item are null."""

    def listed(array: np.ndarray) -> Any:
        if array.dtype.kind == "f" and not (finite := np.isfinite(array)).all():
            array = np.where(finite, array.astype(object), None)  # type: ignore[call-overload]
        return array.tolist()

    return json.dumps(result, default=listed)


def _array(result: Result) -> np.ndarray:
    if not isinstance(result, dict):
        return np.where(result, result, "").astype(str) if result.dtype == object else result
    return np.rec.fromarrays(list(map(_array, result.values())), names=list(result))  # type: ignore


def _cell(value: Any) -> str:
    if isinstance(value, str):
        # A server's text must not steer the terminal.
        return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in value)
    return "" if value is None else str(value).lower()


def _table(result: Result) -> Iterator[str]:
    """Tab-separated rows. Named columns get a header, and the number of the input's row."""
    if not isinstance(result, dict):
        for row in result if result.ndim > 1 else result[:, None]:
            yield "\t".join(map(_cell, row))
        return
    yield "\t".join(["query", *result])
    for index in np.ndindex(next(iter(result.values())).shape):
        yield "\t".join([str(index[0]), *(_cell(column[index]) for column in result.values())])
