"""What a collection publishes, and the rule that both sides apply to a request before any work."""

from typing import Any

import msgspec

from splinterjax.core.checks import require_choice
from splinterjax.core.pytrees import pytree, static
from splinterjax.schemes.database import DatabaseInfo
from splinterjax.schemes.lookup.messages import ItemSetInfo, ItemTableInfo
from splinterjax.schemes.matrix import InverterInfo
from splinterjax.schemes.messages import Info, Limits, Message, Request, require_at_most, size_of

# Each thing that a collection can hold: its description, and what its owner gives the server.
HOLDINGS: dict[str, tuple[type[Info], str]] = {
    "database": (DatabaseInfo, "records"),
    "items": (ItemTableInfo, "items"),
    "item_set": (ItemSetInfo, "a set"),
    "inverter": (InverterInfo, "the inverter"),
}
REQUESTS = tuple(dict.fromkeys(kind for info, _ in HOLDINGS.values() for kind in info.requests))
_HOLDING_FOR = {each: name for name, (info, _) in HOLDINGS.items() for each in info.operations}


class Labelled(msgspec.Struct):
    """The item of a record that has an ID. It is stored as JSON."""

    id: str
    text: str


def holding_for(request: Any) -> str:
    """Which of the `HOLDINGS` answers `request`."""
    if not isinstance(request, Request):
        raise TypeError(f"A server cannot answer {type(request).__name__}.")
    require_choice(request.operation, "operation", _HOLDING_FOR)
    return _HOLDING_FOR[request.operation]


@pytree
class Catalogue(Message):
    """The `info` of each holding, and the limits.

    `edition` lasts while records are added and removed, and changes when anything is built anew.
    Where `has_ids`, each item is a JSON object with its record's "id" and "text".
    """

    database: DatabaseInfo | None
    items: ItemTableInfo | None
    item_set: ItemSetInfo | None
    inverter: InverterInfo | None
    limits: Limits
    edition: str = static()
    has_ids: bool = static(default=False)

    @property
    def infos(self) -> list[Info]:
        """The description of each thing that it holds."""
        return [info for name in HOLDINGS if (info := getattr(self, name)) is not None]

    @property
    def count(self) -> int:
        """How many indices its table has given out, or 0 if it has no table."""
        table = self.database or self.items
        return table.count if table else 0

    def info(self, holding: str) -> Any:
        """The description of one holding, or an error that says how a server gets it."""
        if (info := getattr(self, holding)) is None:
            raise ValueError(
                f"This server cannot answer that: it was started without {HOLDINGS[holding][1]}, "
                "or has it in another collection."
            )
        return info

    def reply_like(self, request: Any) -> Any:
        """Refuse `request` or give its reply's shapes and types, from its own alone."""
        reply = self.info(holding_for(request)).reply_like(request)
        request.require_within(self.limits)
        for name, message in (("request", request), ("reply", reply)):
            require_at_most(size_of(message), self.limits.body, f"The {name}'s size", "max_body")
        return reply

    def require_valid(self) -> None:
        """Refuse an edition that a header cannot carry."""
        if not (self.edition.isascii() and self.edition.isalnum()):
            raise ValueError("`edition` must be letters and digits.")
