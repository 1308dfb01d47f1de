"""What a server publishes, and the rule that both sides apply to a request before any work."""

from typing import Any, NamedTuple

from splinterjax.core.checks import require_choice
from splinterjax.core.pytrees import pytree, static
from splinterjax.schemes.database import DatabaseInfo
from splinterjax.schemes.lookup import ItemSetInfo, ItemTableInfo
from splinterjax.schemes.matrix import InverterInfo
from splinterjax.schemes.messages import (
    Info,
    Limits,
    Message,
    Request,
    require_at_most,
    size_of,
)

_INFOS: dict[str, type[Info]] = {
    "database": DatabaseInfo,
    "items": ItemTableInfo,
    "item_set": ItemSetInfo,
    "inverter": InverterInfo,
}
REQUESTS = tuple(dict.fromkeys(kind for info in _INFOS.values() for kind in info.requests))
_HOLDING_FOR = {operation: name for name, info in _INFOS.items() for operation in info.operations}
_OPTION_FOR = {
    "database": "RECORDS",
    "items": "--items",
    "item_set": "--set",
    "inverter": "--inverter",
}


class Plan(NamedTuple):
    """Which holding answers a request, what it costs, and the reply's shapes and types."""

    holding: str
    slots: int
    reply: Any


@pytree
class Catalogue(Message):
    """The `info` of each holding, and the limits. `edition` changes when any holding does."""

    database: DatabaseInfo | None
    items: ItemTableInfo | None
    item_set: ItemSetInfo | None
    inverter: InverterInfo | None
    limits: Limits
    edition: str = static()

    def info(self, holding: str) -> Any:
        """The description of one holding, or an error that says how a server gets it."""
        if (info := getattr(self, holding)) is None:
            option = _OPTION_FOR[holding]
            raise ValueError(f"This server cannot answer that: it was started without {option}.")
        return info

    def plan(self, request: Any) -> Plan:
        """Refuse `request` or say how it is answered, from its shapes and types alone."""
        if not isinstance(request, Request):
            raise TypeError(f"A server cannot answer {type(request).__name__}.")
        require_choice(request.operation, "operation", _HOLDING_FOR)
        holding = _HOLDING_FOR[request.operation]
        info = self.info(holding)
        reply = info.reply_like(request)
        request.require_within(self.limits)
        for name, message in (("request", request), ("reply", reply)):
            require_at_most(size_of(message), self.limits.body, f"The {name}'s size", "--max-body")
        return Plan(holding, request.slots, reply)

    def require_valid(self) -> None:
        """Refuse an edition that a header cannot carry."""
        if not (self.edition.isascii() and self.edition.isalnum()):
            raise ValueError("`edition` must be letters and digits.")
