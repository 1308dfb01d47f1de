"""`splinterjax serve`: holding records, items, a set and the inverter behind HTTP."""

import logging
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from splinterjax.cli.items import read_lines, read_members
from splinterjax.cli.tables import LabelOption, read_table
from splinterjax.cli.token import StateOption
from splinterjax.keys import secret_key
from splinterjax.schemes.messages import Limits
from splinterjax.servers.database import Database
from splinterjax.servers.inverter import Inverter
from splinterjax.servers.items import ItemTable
from splinterjax.servers.sets import ItemSet
from splinterjax.service.exposure import Exposure
from splinterjax.service.holdings import Holdings, derive
from splinterjax.service.state import State

_HOLDS, _GIVES, _NETWORK, _LIMITS = "What it holds", "What clients get", "Network", "Limits"
_MEBIBYTE = 2**20


def _option(panel: str, help: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel, **more)


def _file(panel: str, help: str, *names: str) -> Any:
    return _option(panel, help, *names, exists=True, dir_okay=False, metavar="FILE")


def serve(
    state: StateOption,
    records: Annotated[
        Path | None,
        typer.Argument(exists=True, dir_okay=False, help="A table with one record in each row."),
    ] = None,
    label: LabelOption = None,
    metric: Annotated[
        Literal["dot", "cosine", "l2"], _option(_HOLDS, "How records score.")
    ] = "dot",
    items: Annotated[Path | None, _file(_HOLDS, "Items to retrieve, one on each line.")] = None,
    members: Annotated[
        Path | None, _file(_HOLDS, "A set: lines of text, or a .npy file.", "--set")
    ] = None,
    inverter: Annotated[bool, _option(_HOLDS, "Invert matrices.", "--inverter")] = False,
    budget: Annotated[
        int | None,
        _option(_GIVES, "Queries, items and matrices that each token gets.", min=0, metavar="N"),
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
    if (budget is None) != public:
        raise ValueError(
            "Give either --budget N or --public. Encryption hides the queries, not the answers: "
            "as many answers as there are columns, a few hundred at most for embeddings, determine "
            "the whole database. Set N well below that, or say that the data may be known."
        )
    if not (records or items or members or inverter):
        raise ValueError("There is nothing to serve. Give RECORDS, --items, --set or --inverter.")
    if not records and (gradients or noise or label or metric != "dot"):
        raise ValueError("--gradients, --noise, --label and --metric need RECORDS.")
    if public and noise:
        raise ValueError("--noise would hide nothing of --public records; drop one of them.")
    exposure = Exposure(host, port, tls_cert, tls_key, behind_proxy)
    from splinterjax.service.server import serve as run  # --help needs no extra

    log = _start_log()
    with exposure.bind() as listener:
        ledger = State(state)
        held: dict[str, Any] = {}
        if records:
            values = read_table(records, label).values
            held["database"] = Database.from_records(values, metric, public, gradients, noise=noise)
            _warn_of_budget(log, budget, held["database"].info.dim)
        if items:
            held["items"] = ItemTable.from_items(read_lines(items))
        if members:
            key = secret_key(derive(ledger, "set"))
            held["item_set"] = ItemSet.from_items(key, read_members(members))
        if inverter:
            held["inverter"] = Inverter()
        limits = Limits(max_body * _MEBIBYTE, max_batch, max_matrix)
        holdings = Holdings(ledger, budget, limits, **held)
        log.info("Holding %s. Warming up.", ", ".join(map(repr, held.values())))
        if all(token.revoked for token in ledger.tokens()):
            log.warning("No token is valid yet. Run: splinterjax token create NAME --state DIR")
        ready = f"Ready at {exposure.url(listener)}"
        run(holdings, exposure, listener, lambda: print(ready, flush=True))
    log.info("Stopped.")


def _warn_of_budget(log: logging.Logger, budget: int | None, dim: int) -> None:
    if budget is not None and budget >= dim:
        log.warning("With --budget %d, one token can determine all %d columns.", budget, dim)


def _start_log() -> logging.Logger:
    handler, log = logging.StreamHandler(), logging.getLogger("splinterjax.service")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)
    return log
