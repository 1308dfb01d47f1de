"""`splinterjax serve`: holding records, items, a set and the inverter behind HTTP."""

import contextlib
import logging
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from splinterjax.cli.items import read_members
from splinterjax.cli.records import Reading
from splinterjax.cli.sources import Scoring, sources_of
from splinterjax.cli.tables import DecimalOption, HeaderOption, IgnoreOption, LabelOption
from splinterjax.cli.token import StateOption
from splinterjax.keys import secret_key
from splinterjax.schemes.messages import Limits
from splinterjax.servers.inverter import Inverter
from splinterjax.servers.sets import ItemSet
from splinterjax.service.server import journal
from splinterjax.service.server.exposure import Exposure
from splinterjax.service.server.start import Offer, budgets_of, start
from splinterjax.service.server.state import State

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
    label: LabelOption = None,
    ignore: IgnoreOption = None,
    header: HeaderOption = None,
    decimal: DecimalOption = None,
    metric: Annotated[
        Literal["dot", "cosine", "l2"], _option(_HOLDS, "How records score.")
    ] = "dot",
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
        bool, _option(_GIVES, "Allow backward requests; one can return a record.", "--gradients")
    ] = False,
    noise: Annotated[
        float, _option(_GIVES, "Deviation of Gaussian noise on a unit query's scores.", min=0)
    ] = 0.0,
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
    budgets = budgets_of(budget, item_budget, public)
    reading = Reading(label, ignore, header, decimal, id_column, text_column)
    if not (records or items or members or inverter or resume):
        raise ValueError("There is nothing to serve. Give RECORDS, --items, --set or --inverter.")
    if resume and (records or items or rebuild):
        raise ValueError("--resume takes the place of RECORDS and --items, and rebuilds nothing.")
    if not records and (gradients or noise or passes or any(reading) or metric != "dot"):
        raise ValueError("The options for scores and for columns need RECORDS.")
    if public and noise:
        raise ValueError("--noise would hide nothing of --public records; drop one of them.")

    def offer(ledger: State) -> Offer:
        fixed: dict[str, Any] = {"inverter": Inverter()} if inverter else {}
        if members:
            key = secret_key(ledger.derive("set"))
            fixed["item_set"] = ItemSet.from_items(key, read_members(members))
        if resume:
            return Offer(dict.fromkeys(journal.table_names(ledger) or [""]), {"": fixed})
        scoring = Scoring(metric, public, gradients, noise, passes)
        return Offer(sources_of(records or [], items, reading, scoring), {"": fixed})

    exposure = Exposure(host, port, tls_cert, tls_key, behind_proxy)
    limits = Limits(max_body * _MEBIBYTE, max_batch, max_matrix)
    with _logging() as log, start(offer, state, budgets, exposure, limits, rebuild) as running:
        signals: list[int] = []
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: signals.append(number))
        if all(token.revoked for token in running.state.tokens()):
            log.warning("No token is valid yet. Run: splinterjax token create NAME --state DIR")
        print(f"Ready at {running.url}", flush=True)
        while running.is_alive() and not signals:
            time.sleep(0.1)


@contextlib.contextmanager
def _logging() -> Iterator[logging.Logger]:
    handler, log = logging.StreamHandler(), logging.getLogger("splinterjax.service")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield log
        log.info("Stopped.")
    finally:
        log.removeHandler(handler)
