"""What a server publishes, and the rule that both sides apply to a request before any work."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from splinterjax.core.checks import require_choice, require_count
from splinterjax.core.pytrees import pytree, static
from splinterjax.schemes.database import DatabaseInfo
from splinterjax.schemes.entries import MOST_CHUNKS, Grid
from splinterjax.schemes.lattice import LatticeSplinters
from splinterjax.schemes.lattice.messages import require_like
from splinterjax.schemes.matrix import InverterInfo, MatrixReply, MatrixSplinters
from splinterjax.schemes.metrics import METRICS
from splinterjax.schemes.vectors import VectorSplinters
from splinterjax.tasks.retrieval import ItemTableInfo
from splinterjax.tasks.sets import AllBucketsRequest, ItemSetInfo, SetElements

REQUESTS = (LatticeSplinters, VectorSplinters, MatrixSplinters, SetElements, AllBucketsRequest)
# Set items and real-valued splinters are far smaller than queries, so a batch holds more of them.
SMALL_SLOTS = 32
MOST_RANK = 16

_HOLDING_FOR = {
    "scores": "database",
    "gradients": "database",
    "items": "items",
    "buckets": "item_set",
}
_OPTION_FOR = {
    "database": "RECORDS",
    "items": "--items",
    "item_set": "--set",
    "inverter": "--inverter",
}


class LimitError(ValueError):
    """A request is past one of the server's stated limits."""


@pytree
class Limits:
    """The most bytes of arrays in a request or a reply, slots in a batch, and rows in a matrix."""

    body: int = static(default=2**29)
    batch: int = static(default=4096)
    matrix: int = static(default=4096)


class Plan(NamedTuple):
    """Which holding answers a request, what it costs, and the reply's shapes and types."""

    holding: str
    slots: int
    reply: Any


def size_of(message: Any) -> int:
    """The bytes of a message's arrays, which may be mere shapes and types."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(message))


@pytree
class Catalogue:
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
        holding = _holding_for(request)
        info, most = self.info(holding), self.limits.batch
        _require_permission(request, info)
        if isinstance(request, MatrixSplinters):
            reply, slots = self._matrix_reply(request), math.prod(request.large.shape[:-2])
        elif isinstance(request, VectorSplinters):
            reply, slots = info.reply_like(request), math.prod(request.vectors.shape[:-1])
        else:
            reply, slots = info.reply_like(request), request.slots
        if isinstance(request, VectorSplinters | SetElements):
            most *= SMALL_SLOTS
        _require_within(slots, most, "The batch", "--max-batch")
        for name, message in (("request", request), ("reply", reply)):
            _require_within(size_of(message), self.limits.body, f"The {name}'s size", "--max-body")
        # Buckets say nothing without the set's function, whose evaluation is what is charged.
        return Plan(holding, 0 if getattr(request, "operation", "") == "buckets" else slots, reply)

    def _matrix_reply(self, request: MatrixSplinters) -> MatrixReply:
        large, small = request.large, request.small
        n, k = (z.shape[-1] if z.ndim else 0 for z in (large, small))
        if not 1 <= k <= min(n, MOST_RANK):
            raise ValueError(f"`splinters` must be n × n and k × k, with 1 ≤ k ≤ n, {MOST_RANK}.")
        dtype = np.float64 if large.dtype == np.float64 else np.float32
        like: Any = [jax.ShapeDtypeStruct((*large.shape[:-2], m, m), dtype) for m in (n, k)]
        require_like(request, MatrixSplinters(*like), "splinters")
        _require_within(n, self.limits.matrix, "The matrix's size", "--max-matrix")
        return MatrixReply(*like)

    def check(self) -> None:
        """Refuse a description that no real holdings have."""
        if not (self.edition.isascii() and self.edition.isalnum()):
            raise ValueError("`edition` must be letters and digits.")
        if self.database is not None:
            _check_database(self.database)
        for info, operation in ((self.items, "items"), (self.item_set, "buckets")):
            if info is not None:
                _check_grid(info.grid, operation)


def _holding_for(request: Any) -> str:
    if isinstance(request, LatticeSplinters):
        require_choice(request.operation, "operation", _HOLDING_FOR)
        return _HOLDING_FOR[request.operation]
    if isinstance(request, SetElements | AllBucketsRequest):
        return "item_set"
    if not isinstance(request, VectorSplinters | MatrixSplinters):
        raise TypeError(f"A server cannot answer {type(request).__name__}.")
    return "database" if isinstance(request, VectorSplinters) else "inverter"


def _require_permission(request: Any, info: Any) -> None:
    if isinstance(request, VectorSplinters) and not info.public:
        raise PermissionError(
            "This server refuses real-valued splinters, since the reply determines its records. "
            "Use the default scheme, or have the operator start it with --public."
        )
    if getattr(request, "operation", "") == "gradients" and not info.gradients:
        raise PermissionError(
            "This server refuses backward requests, since one can return a whole record. "
            "The operator allows them with --gradients."
        )


def _require_within(amount: int, limit: int, subject: str, option: str) -> None:
    if amount > limit:
        raise LimitError(
            f"{subject} is {amount:,}, over the server's limit of {limit:,}. "
            f"Send less at a time, or have the operator raise {option}."
        )


def _check_database(info: DatabaseInfo) -> None:
    require_choice(info.metric, "metric", METRICS)
    count, dim = require_count(info.count, "count"), require_count(info.dim, "dim")
    is_l2 = info.metric == "l2"
    for name, wanted, shape, kind in (
        ("exponents", True, (count,), "i"),
        ("column_exponents", info.gradients, (dim,), "i"),
        ("centre", is_l2, (dim,), "f"),
        ("radius", is_l2, (), "f"),
        ("offsets", is_l2 and info.offsets is not None, (count,), "f"),
        ("noise", info.noise is not None, (), "f"),
    ):
        array = getattr(info, name)
        found = None if array is None else (array.shape, array.dtype.kind, np.isfinite(array).all())
        if found != ((shape, kind, True) if wanted else None):
            raise ValueError(f"`{name}` does not fit {count} × {dim} records and their metric.")


def _check_grid(grid: Grid, operation: str) -> None:
    require_choice(grid.operation, "operation", [operation])
    require_count(grid.count, "count")
    # A row starts with two words for the length of each entry.
    require_count(grid.words, "words", minimum=2 * require_count(grid.per_row, "per_row"))
    if grid.layout.packing(1).chunks > MOST_CHUNKS:
        raise ValueError(f"A query cannot choose among {grid.rows:,} rows.")
