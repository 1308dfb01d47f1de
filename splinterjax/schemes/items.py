"""What a server publishes about a table of items."""

from typing import Any

from splinterjax.core.checks import require_choice
from splinterjax.core.pytrees import pytree
from splinterjax.schemes.entries import Grid
from splinterjax.schemes.lattice import LatticeReply, LatticeSplinters, Traffic
from splinterjax.schemes.messages import (
    Info,
    Request,
)


@pytree
class ItemTableInfo(Info):
    """What a client must know in order to ask for an item."""

    grid: Grid

    requests = (LatticeSplinters,)
    operations = ("items",)

    @property
    def count(self) -> int:
        """How many items there are."""
        return self.grid.count

    def traffic(self, queries: int = 1) -> Traffic:
        """The bytes that retrieving a batch of items moves."""
        return self.grid.traffic(queries)

    def reply_like(self, splinters: Any) -> LatticeReply:
        """The reply, with shapes and types for leaves; an error if `splinters` get none."""
        if not isinstance(splinters, LatticeSplinters):
            raise TypeError(f"An ItemTable cannot answer {type(splinters).__name__}.")
        return self.grid.layout.check(splinters)

    def examples(self) -> list[Request]:
        """A query for one row."""
        return [self.grid.layout.splinters_like(1)]

    def require_valid(self) -> None:
        """Refuse the grid of another kind of table."""
        require_choice(self.grid.operation, "operation", ["items"])
