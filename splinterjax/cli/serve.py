"""`splinterjax serve`: holding records, items, a set and the inverter behind HTTP."""

import contextlib
import inspect
import re
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from splinterjax.cli import tables
from splinterjax.cli.service import StateOption, printing_the_log, read_members
from splinterjax.schemes.messages import Limits
from splinterjax.servers.inverter import Inverter
from splinterjax.service.server import start
from splinterjax.service.server.records import RecordFile

_HOLDS, _GIVES, _NETWORK, _LIMITS = "What it holds", "What clients get", "Network", "Limits"
_MEBIBYTE = 2**20


def _option(panel: str, help: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel, **more)


def _file(panel: str, help: str, *names: str) -> Any:
    return _option(panel, help, *names, exists=True, dir_okay=False, metavar="FILE")


def serve(
    state: StateOption,
    records: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[[NAME=]RECORDS]...",
            help="A table with one record in each row, or a safetensors file of layers.",
        ),
    ] = None,
    id_column: Annotated[
        str | None, _option(_HOLDS, "The column of IDs.", "--id", metavar="COLUMN")
    ] = None,
    text_column: Annotated[
        str | None, _option(_HOLDS, "The column of texts to retrieve.", "--text", metavar="COLUMN")
    ] = None,
    label: tables.LabelOption = None,
    ignore: tables.IgnoreOption = None,
    header: tables.HeaderOption = None,
    decimal: tables.DecimalOption = None,
    skip: tables.SkipOption = 0,
    encoding: tables.EncodingOption = None,
    metric: Annotated[
        Literal["dot", "cosine", "l2"] | None, _option(_HOLDS, "How records score; dot by default.")
    ] = None,
    passes: Annotated[
        int | None, _option(_HOLDS, "Slots for a query. By default, as many as the records need.")
    ] = None,
    items: Annotated[Path | None, _file(_HOLDS, "Items to retrieve, one on each line.")] = None,
    members: Annotated[
        Path | None, _file(_HOLDS, "A set: lines of text, or a .npy file.", "--set")
    ] = None,
    inverter: Annotated[bool, _option(_HOLDS, "Invert matrices.", "--inverter")] = False,
    resume: Annotated[
        bool, _option(_HOLDS, "Serve the state folder's tables, in place of files.", "--resume")
    ] = False,
    rebuild: Annotated[
        bool, _option(_HOLDS, "Build tables anew, and drop what `records` changed.", "--rebuild")
    ] = False,
    budget: Annotated[
        int | None,
        _option(_GIVES, "Queries, tests and matrices that each token gets.", min=0, metavar="N"),
    ] = None,
    item_budget: Annotated[
        int | None,
        _option(_GIVES, "Items that each token may fetch; as many by default.", min=0, metavar="N"),
    ] = None,
    public: Annotated[
        bool,
        _option(_GIVES, "All may be known: no budget, real-valued splinters allowed.", "--public"),
    ] = False,
    gradients: Annotated[
        bool | None, _option(_GIVES, "Allow backward requests; one can return a record.")
    ] = None,
    noise: Annotated[
        float | None,
        _option(_GIVES, "Deviation of Gaussian noise on a unit query's scores.", min=0),
    ] = None,
    host: Annotated[str, _option(_NETWORK, "Beyond loopback this needs TLS.")] = "127.0.0.1",
    port: Annotated[int, _option(_NETWORK, "0 takes a free one.", min=0, max=65535)] = 8000,
    tls_cert: Annotated[Path | None, _file(_NETWORK, "A PEM certificate chain.")] = None,
    tls_key: Annotated[Path | None, _file(_NETWORK, "The certificate's private key.")] = None,
    behind_proxy: Annotated[
        bool, _option(_NETWORK, "A proxy in front of this server provides TLS.", "--behind-proxy")
    ] = False,
    max_body: Annotated[
        int, _option(_LIMITS, "MiB in a request or a reply.", min=1, max=2**20)
    ] = Limits.body // _MEBIBYTE,
    max_batch: Annotated[
        int, _option(_LIMITS, "Queries in a request.", min=1, max=2**30)
    ] = Limits.batch,
    max_matrix: Annotated[
        int, _option(_LIMITS, "Rows of a matrix.", min=1, max=2**20)
    ] = Limits.matrix,
) -> None:
    """Answer private queries over HTTP, until interrupted."""
    if not (records or items or members or inverter or resume):
        raise ValueError("There is nothing to serve. Give RECORDS, --items, --set or --inverter.")
    reading = id_column, text_column, label, tuple(ignore or ()), header, decimal, skip, encoding
    scoring = () if resume else (metric, gradients, noise, passes)
    if not records and any([*reading[:-1], *scoring]):
        raise ValueError("The options for scores and for columns need RECORDS.")
    if items and len(records or ()) > 1:
        raise ValueError("--items goes with one table. Give several their texts with --text.")
    held: dict[str, list[Any]] = {"": [Inverter()] if inverter else []}
    for name, path in map(_split, records or ()):
        held.setdefault(name, []).append(RecordFile(path, items, *reading))
    if items and not records:
        held[""].append(RecordFile(items=items, encoding=encoding))

    with printing_the_log("%(asctime)s %(message)s") as log:
        with _naming_options():
            running = start.serve(
                held,
                state,
                budget=budget,
                item_budget=item_budget,
                public=public,
                members=read_members(members, encoding) if members else None,
                metric=metric,
                gradients=gradients,
                noise=noise,
                passes=passes,
                resume=resume,
                rebuild=rebuild,
                host=host,
                port=port,
                tls_cert=tls_cert,
                tls_key=tls_key,
                behind_proxy=behind_proxy,
                max_body=max_body * _MEBIBYTE,
                max_batch=max_batch,
                max_matrix=max_matrix,
            )
        with running:
            signals: list[int] = []
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, lambda number, _: signals.append(number))
            if all(token.revoked for token in running.state.tokens()):
                log.warning("No token is valid yet. Run: splinterjax token create NAME --state DIR")
            print(f"Ready at {running.url}", flush=True)
            while running.is_alive() and not signals:
                time.sleep(0.1)
        log.info("Stopped.")


def _split(argument: str) -> tuple[str, Path]:
    """The name and the file in FILE or NAME=FILE."""
    is_named = "=" in argument and not Path(argument).exists()
    name, file = argument.split("=", 1) if is_named else ("", argument)
    return name, Path(file)


@contextlib.contextmanager
def _naming_options() -> Iterator[None]:
    """Put this command's flags in place of the keywords that the library's errors name."""
    keywords = "|".join(inspect.signature(serve).parameters.keys() - {"records", "members"})
    try:
        with tables.naming_flags():
            yield
    except ValueError as error:
        flagged = re.sub(f"`({keywords})`", lambda m: f"--{m[1].replace('_', '-')}", str(error))
        raise ValueError(flagged) from None
