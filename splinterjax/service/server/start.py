"""Starting a server: checking what it is given, claiming its folder, and opening its tables."""

import contextlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from filelock import Timeout

from splinterjax.core.checks import require_count
from splinterjax.keys import secret_key
from splinterjax.schemes.messages import Limits
from splinterjax.schemes.protocol import Server
from splinterjax.servers.sets import ItemSet
from splinterjax.service.catalogue import HOLDINGS
from splinterjax.service.server.collection import Collection
from splinterjax.service.server.connections import Connections, tls_for
from splinterjax.service.server.records import PathLike, RecordFile, Records
from splinterjax.service.server.state import ACCOUNTS, State, require_slots
from splinterjax.service.server.store import inputs
from splinterjax.service.server.store.opening import open_tables

if TYPE_CHECKING:
    from splinterjax.service.server.running import Running

Part: TypeAlias = Server | Records | RecordFile | PathLike
Held: TypeAlias = Part | Sequence[Part]
# A writer takes the server's lock for a moment, to learn whether there is a server.
_CLAIM_SECONDS = 1.0


def serve(
    held: Held | Mapping[str, Held] | None,
    state: PathLike,
    *,
    budget: int | None = None,
    item_budget: int | None = None,
    public: bool = False,
    members: Iterable[Any] | None = None,
    metric: str | None = None,
    gradients: bool | None = None,
    noise: float | None = None,
    passes: int | None = None,
    resume: bool = False,
    rebuild: bool = False,
    host: str = "127.0.0.1",
    port: int = 0,
    tls_cert: PathLike | None = None,
    tls_key: PathLike | None = None,
    behind_proxy: bool = False,
    max_body: int = Limits.body,
    max_batch: int = Limits.batch,
    max_matrix: int = Limits.matrix,
) -> "Running":
    """Answer over HTTP on a thread of this process, until the result's `stop` is called.

    Given the same records again, it serves the stored table with all its changes. If `metric`,
    `gradients`, `noise`, `passes` or `public` differ, the table is prepared anew with its changes
    and indices kept. The first four apply to `Records`, to files and to resumed tables, since a
    `Database` has its own.

    Args:
        held: One collection, or a dictionary of them by name. A collection is one thing or a list:
            `Records`, a `RecordFile` or a path, or else a `Database` and an `ItemTable`; and also
            an `ItemSet` and an `Inverter`. With `resume` it has no records, and may be None.
        state: The folder for the key, tokens, charges and tables. One server at a time owns it.
        budget: The slots for queries, tests and matrices that each token gets.
        item_budget: The items that each token may fetch. By default, as many as `budget`.
        public: In place of a budget, says that the data may be known. Nothing is then charged.
        members: The members of a set for the unnamed collection. Its key comes from the state
            folder, so clients carry on across restarts.
        metric: "dot", which is the default, "cosine" or "l2".
        gradients: Whether to answer backward queries, one of which can return a whole record.
        noise: The deviation of Gaussian noise on the scores of a unit query.
        passes: The slots for one query, from 1 to 3. By default, as many as the records need.
        resume: Serve every table that the folder holds, with its own options unless given.
        rebuild: Build the tables anew, and drop their changes.
        host: The address to listen on. Beyond loopback it needs TLS.
        port: The port to listen on. 0 takes a free one.
        tls_cert: A PEM file with the certificate chain.
        tls_key: A PEM file with the certificate's private key.
        behind_proxy: Says that a proxy in front of this server provides TLS.
        max_body: The most bytes of arrays in a request, and in its reply.
        max_batch: The most queries or matrices in a request.
        max_matrix: The most rows of a matrix.

    Returns:
        The running server, which has its `url`, makes tokens through its `state`, and can `add`,
        `remove` and `export` records.

    Raises:
        ValueError: If another server owns the folder, or if other records would take the place of
            a table that has been changed and `rebuild` is not given.

    >>> import tempfile
    >>> notes = sj.Records([[1, 0], [0, 1]], ["east", "north"], ids=["e", "n"])
    >>> with tempfile.TemporaryDirectory() as state, sj.serve(notes, state, budget=1) as running:
    ...     server = sj.connect(running.url, token=running.state.create_token("ada"))
    ...     sj.retrieve(sj.secret_key(), 1, server)
    b'{"id":"n","text":"north"}'
    """
    from splinterjax.service.server.running import Running  # Only a server needs the extra.

    budgets = _budgets(budget, item_budget, public)
    tls = tls_for(host, tls_cert, tls_key, behind_proxy)
    sizes = {"max_body": max_body, "max_batch": max_batch, "max_matrix": max_matrix}
    limits = Limits(*(require_count(value, name) for name, value in sizes.items()))
    options = _given_options(metric, gradients, noise, passes)
    tables, fixed = _sort_out(held if isinstance(held, Mapping) else {"": held})
    if resume and (tables or rebuild):
        raise ValueError("`resume` takes the place of records and items, and rebuilds nothing.")
    if options and not resume and all(given.built for given in tables.values()):
        raise ValueError(f"`{min(options)}` needs records that are not yet a Database.")
    if members is not None and "item_set" in fixed[""]:
        raise ValueError("Give an ItemSet or `members`, not both.")

    with contextlib.ExitStack() as on_failure:
        connections = Connections(host, port, tls)
        on_failure.enter_context(connections.listener)
        folder = State(state, create=not resume)
        claim = folder.lock("server")
        try:
            on_failure.enter_context(claim.acquire(timeout=_CLAIM_SECONDS))
        except Timeout:
            raise ValueError(f"Another server is running on {state}. Stop it first.") from None
        live = open_tables(folder, None if resume else tables, options, public, rebuild)
        if members is not None:
            fixed[""]["item_set"] = ItemSet.from_items(secret_key(folder.derive("set")), members)
        collections = {
            name: Collection(folder, limits, live.get(name), fixed.get(name, {}))
            for name in dict.fromkeys(["", *live, *fixed])
        }
        running = Running(folder, claim, collections, budgets, connections)
        on_failure.pop_all()
    return running


def _budgets(budget: int | None, item_budget: int | None, public: bool) -> dict[str, int] | None:
    """The slots in each account of a token that has no budget of its own, or None for no bound."""
    if (budget is None) != public or (public and item_budget is not None):
        raise ValueError(
            "Give either `budget` or `public`. Encryption hides the queries, not the answers: a "
            "few dozen answers give embeddings away roughly, and as many as there are columns "
            "determine the whole database. Set a small budget, or say that the data may be known."
        )
    if budget is None:
        return None
    item_budget = budget if item_budget is None else item_budget
    require_slots(budget, "budget")
    require_slots(item_budget, "item_budget")
    return dict(zip(ACCOUNTS, (budget, item_budget), strict=True))


def _given_options(metric: Any, gradients: Any, noise: Any, passes: Any) -> dict[str, Any]:
    """Those that are not None, as the plain values that the state folder stores."""
    options = {
        "metric": metric,
        "gradients": None if gradients is None else bool(gradients),
        "noise": None if noise is None else float(noise),
        "passes": None if passes is None else require_count(passes, "passes"),
    }
    return {name: value for name, value in options.items() if value is not None}


def _sort_out(collections: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The input of each collection's table, and the servers beside it that never change."""
    found: list[tuple[str, inputs.TableInput]] = []
    fixed: dict[str, Any] = {"": {}}
    for name, held in collections.items():
        _require_name(name)
        servers: dict[str, Any] = {}
        for part in [] if held is None else held if isinstance(held, list | tuple) else [held]:
            part = RecordFile(part) if isinstance(part, str | os.PathLike) else part
            if isinstance(part, Records):
                found.append((name, inputs.from_records(part)))
            elif isinstance(part, RecordFile):
                found += inputs.from_file(name, part).items()
            else:
                servers[_free_holding(part, servers)] = part
        if any(built := [servers.pop(each, None) for each in ("database", "items")]):
            found.append((name, inputs.from_servers(*built)))
        fixed |= {name: servers} if servers else {}
    tables: dict[str, inputs.TableInput] = {}
    for name, given in found:
        _require_name(name)
        if tables.setdefault(name, given) is not given:
            raise ValueError(f"Two tables are called {name!r}. Each needs a name of its own.")
    return tables, fixed


def _require_name(name: Any) -> None:
    if not (isinstance(name, str) and re.fullmatch(r"[\w./-]{0,128}", name)):
        raise ValueError(f"{name!r} must be up to 128 letters, digits or any of _ . / -")


def _free_holding(server: Any, taken: dict[str, Any]) -> str:
    for name, (kind, _) in HOLDINGS.items():
        if isinstance(getattr(server, "info", None), kind) and name not in taken:
            return name
    raise TypeError(
        "A collection holds Records or a file, and at most one each of Database, "
        f"ItemTable, ItemSet and Inverter. So it cannot take this {type(server).__name__}."
    )
