"""Starting a server, from Python or for the `serve` command."""

import contextlib
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from splinterjax.core.checks import require_count
from splinterjax.schemes.messages import Limits
from splinterjax.schemes.protocol import Server
from splinterjax.service.catalogue import HOLDINGS
from splinterjax.service.server.exposure import Exposure
from splinterjax.service.server.holdings import Collection
from splinterjax.service.server.state import ACCOUNTS, State, require_slots
from splinterjax.service.server.tables import Contents, LiveTable, Source

if TYPE_CHECKING:
    from splinterjax.service.server.running import Running

_Path = str | os.PathLike[str]
_Held = Server | Sequence[Server]


class Offer(NamedTuple):
    """What to serve. A table whose source is None is the one that the state holds."""

    tables: Mapping[str, Source | None]
    fixed: Mapping[str, dict[str, Server]]


def budgets_of(budget: int | None, item_budget: int | None, public: bool) -> dict[str, int] | None:
    """The slots in each account of a token that has no budget of its own, or None for no bound."""
    if (budget is None) != public or (public and item_budget is not None):
        raise ValueError(
            "Give either --budget N or --public (budget= or public=True). Encryption hides the "
            "queries, not the answers: as many answers as there are columns, a few hundred at most "
            "for embeddings, determine the whole database. Set N well below that, or say that the "
            "data may be known."
        )
    if budget is None:
        return None
    item_budget = budget if item_budget is None else item_budget
    require_slots(budget, "budget")
    require_slots(item_budget, "item_budget")
    return dict(zip(ACCOUNTS, (budget, item_budget), strict=True))


def start(
    offer: Callable[[State], Offer],
    folder: _Path,
    budgets: dict[str, int] | None,
    exposure: Exposure,
    limits: Limits,
    rebuild: bool,
) -> "Running":
    """Claim the address, build or load each collection, and answer."""
    from splinterjax.service.server.running import Running  # Only a server needs the extra.

    with contextlib.ExitStack() as on_failure:
        listener = on_failure.enter_context(exposure.bind())
        tables, fixed = offer(state := State(folder))
        names = list(dict.fromkeys(["", *tables, *fixed]))
        for name in names:
            if not (isinstance(name, str) and re.fullmatch(r"[\w./-]{0,128}", name)):
                raise ValueError(f"{name!r} must be up to 128 letters, digits or any of _ . / -")
        live = {
            name: LiveTable(state, name, source, budgets is None, rebuild)
            for name, source in tables.items()
        }
        held = {
            name: Collection(state, limits, live.get(name), fixed.get(name, {})) for name in names
        }
        running = Running(state, held, budgets, exposure, listener)
        on_failure.pop_all()
    return running


def _by_holding(held: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for server in held if isinstance(held, list | tuple) else [held]:
        info = getattr(server, "info", None)
        name = next((name for name, (kind, _) in HOLDINGS.items() if isinstance(info, kind)), None)
        if name is None or name in found:
            raise TypeError(
                "A collection holds at most one each of Database, ItemTable, ItemSet and Inverter, "
                f"so it cannot take this {type(server).__name__}."
            )
        found[name] = server
    return found


def serve(
    held: _Held | Mapping[str, _Held],
    state: _Path,
    *,
    budget: int | None = None,
    item_budget: int | None = None,
    public: bool = False,
    rebuild: bool = False,
    host: str = "127.0.0.1",
    port: int = 0,
    tls_cert: _Path | None = None,
    tls_key: _Path | None = None,
    behind_proxy: bool = False,
    max_body: int = Limits.body,
    max_batch: int = Limits.batch,
    max_matrix: int = Limits.matrix,
) -> "Running":
    """Answer over HTTP on a thread of this process, until the result's `stop` is called.

    `held` is a local server, a list of them, or a dictionary of either from collections' names.
    `state` is the folder for the key, tokens, charges and tables. The options are those of
    `splinterjax serve`, except that `max_body` is in bytes and the default port is any free one.
    The result has `url`, `add`, `remove`, and a `state` that creates tokens.

    >>> with sj.serve(database, "state", budget=100) as running:  # doctest: +SKIP
    ...     server = sj.connect(running.url, token=running.state.create_token("ada"))
    """
    budgets = budgets_of(budget, item_budget, public)
    exposure = Exposure(host, port, tls_cert, tls_key, behind_proxy)
    tables, fixed = {}, {}
    for name, servers in (held if isinstance(held, Mapping) else {"": held}).items():
        fixed[name] = found = _by_holding(servers)
        if any(contents := Contents(found.pop("database", None), found.pop("items", None))):
            tables[name] = Source.of(contents)
    given = {"max_body": max_body, "max_batch": max_batch, "max_matrix": max_matrix}
    limits = Limits(*(require_count(value, name) for name, value in given.items()))
    return start(lambda _: Offer(tables, fixed), state, budgets, exposure, limits, rebuild)
