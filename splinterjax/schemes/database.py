"""What a server publishes about its records."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int, UInt32

from splinterjax.core.arrays import ArrayLike, as_real, float_type
from splinterjax.core.checks import raise_if, require_choice, require_count, require_known_shape
from splinterjax.core.pytrees import pytree, static
from splinterjax.kernels.runtime.float64 import read_float64
from splinterjax.kernels.runtime.padding import as_result, fits_on_host, on_host
from splinterjax.schemes.lattice import LatticeLayout, LatticeSplinters
from splinterjax.schemes.lattice.encoding import MOST_PASSES, REMOVED, Encoding
from splinterjax.schemes.messages import (
    Info,
    NotAllowedError,
    OutdatedError,
    Request,
    Traffic,
    leaf_like,
    require_like,
)
from splinterjax.schemes.metrics import METRICS
from splinterjax.schemes.statistical.vectors import VectorReply, VectorSplinters

NO_RECORD_GRADIENT = (
    "Lattice splinters give no gradient for the records. Stop it with jax.lax.stop_gradient, "
    "or use scheme=Statistical() on a Database made with public=True."
)
OUTDATED = "These splinters were made from an outdated `info`. Get it again."
MOST_INDICES = 2**31 - 1


class RowFacts(NamedTuple):
    """What a client knows of each row of a table. `DatabaseInfo` describes these arrays."""

    exponents: Any
    offsets: Any = None
    indices: Any = None


def by_index(values: Any, indices: Any, count: int, fill: Any) -> Any:
    """`values`, whose last axis follows a table's rows, with an entry for each of `count` indices.

    An index that no longer has a row gets `fill`.
    """
    if indices is None:
        return values
    if fits_on_host(values, indices):
        spread = np.full((*values.shape[:-1], count), fill, values.dtype)
        spread[..., np.asarray(indices)] = values
        return spread if isinstance(values, np.ndarray) else as_result(spread)
    rows = jnp.arange(len(indices), dtype=jnp.int32)
    rows = jnp.full(count, len(indices), jnp.int32).at[indices].set(rows)
    return jnp.take(values, rows, axis=-1, fill_value=fill)


@pytree
class DatabaseInfo(Info):
    """What a server publishes about its records, and a client needs in order to splint a query.

    A record keeps its index for ever. Its row is its place in the table, and in a reply. The two
    are the same until the rows of removed records are reclaimed.

    Attributes:
        encoding: The metric, the passes, the noise, and the centre and radius.
        exponents: For each row, the power of two that bounds its norm, or a mark of removal.
        offsets: For "l2", the leading bits of the squared norms of rows that lie very far out.
        column_exponents: Where gradients are allowed, a bound on each column's norm.
        bias_bits: For a public database with a bias, each row's bias as the bits of a float64.
        indices: Each row's index, or None while they are the same.
        count: How many indices have been given out, those of removed records included.
        generation: How often the rows have been arranged or encoded anew. Splinters that were
            made for an earlier generation are refused.
        first_rows: How many rows there were when this generation began.
        dim: The number of columns.
        public: Whether real-valued splinters are answered.
        gradients: Whether backward queries are answered.
        has_removals: Whether any record has been removed.
    """

    encoding: Encoding
    exponents: Int[Array, " rows"]
    offsets: UInt32[Array, " rows"] | None
    column_exponents: Int[Array, " dim"] | None
    bias_bits: UInt32[Array, "rows 2"] | None
    indices: Int[Array, " rows"] | None
    count: int = static()
    generation: int = static()
    first_rows: int = static()
    dim: int = static()
    public: bool = static()
    gradients: bool = static()
    has_removals: bool = static()

    requests = (LatticeSplinters, VectorSplinters)
    operations = ("scores", "gradients", VectorSplinters.operation)

    @property
    def metric(self) -> str:
        """What a score is: "dot", "cosine" or "l2"."""
        return self.encoding.metric

    @property
    def passes(self) -> int:
        """How many slots one query takes. Each further pass gives 14 more bits of its scores."""
        return self.encoding.passes

    @property
    def centre(self) -> Array | np.ndarray | None:
        """For "l2", the point from which norms are measured."""
        return read_float64(self.encoding.centre_bits)

    @property
    def radius(self) -> Array | np.ndarray | None:
        """The last entry of every query: a typical norm for "l2", or the scale of a bias."""
        return read_float64(self.encoding.radius_bits)

    @property
    def has_bias(self) -> bool:
        """Whether a number of each record's own is added to its dot product."""
        return self.metric == "dot" and self.encoding.radius_bits is not None

    @property
    def rows(self) -> int:
        """How many rows the table has, which is what a query's cost follows."""
        return self.exponents.shape[-1]

    @property
    def live(self) -> int:
        """How many records have not been removed. Read it outside `jit`."""
        return len(live_rows(self))

    @property
    def removed(self) -> Array | np.ndarray:
        """For each index, whether its record has been removed."""
        return by_index(on_host(self.exponents) == REMOVED, self.indices, self.count, True)

    def layout(self, operation: str) -> LatticeLayout:
        """The shape of the table that answers "scores", or "gradients" if the owner allows them.

        Args:
            operation: "scores" or "gradients".
        """
        require_choice(operation, "operation", ("scores", "gradients"))
        if operation == "scores":
            return LatticeLayout(
                operation, self.rows, self.encoding.columns(self.dim), self.generation
            )
        if not self.gradients:
            raise NotAllowedError(
                "One backward query can return a whole record, so backward requests are refused. "
                "The owner allows them with gradients=True."
            )
        return LatticeLayout(operation, self.dim, self.rows, self.generation)

    def published(self, operation: str) -> tuple[Encoding, RowFacts]:
        """What turns one table's products into scores.

        Args:
            operation: "scores" or "gradients".
        """
        if operation == "scores":
            return self.encoding, RowFacts(self.exponents, self.offsets, self.indices)
        return self.encoding.backward, RowFacts(self.column_exponents)

    def traffic(self, queries: int = 1, backward: bool = False) -> Traffic:
        """The bytes that lattice splinters move for a batch of queries, or for its gradient.

        Args:
            queries: The size of the batch.
            backward: Whether to count the backward query instead of the forward one.

        >>> sj.Database.from_records(np.ones((100, 8)), public=True).info.traffic(queries=1)
        Traffic(up=24608, down=8600)
        """
        operation = "gradients" if backward else "scores"
        return self.layout(operation).traffic(queries * self.published(operation)[0].passes)

    def reply_like(self, splinters: Any) -> Any:
        """The reply, with shapes and types for leaves; an error if `splinters` get none.

        Args:
            splinters: A request, of which only the shapes and types are read.
        """
        if getattr(splinters, "generation", self.generation) != self.generation:
            raise OutdatedError(OUTDATED)
        if isinstance(splinters, LatticeSplinters):
            layout = self._layout_known_to(splinters)
            require_like(splinters, layout.splinters_like(splinters.queries), "splinters")
            return layout.reply_like(splinters.queries)
        if not isinstance(splinters, VectorSplinters):
            raise TypeError(f"A Database cannot answer {type(splinters).__name__}.")
        if not self.public:
            raise NotAllowedError(
                "A reply to real-valued splinters determines the records. If they may be known, "
                "the owner allows it with public=True."
            )
        shape, dtype = splinters.vectors.shape, splinters.vectors.dtype
        if len(shape) < 2 or shape[-1] != self.dim or not jnp.issubdtype(dtype, jnp.floating):
            raise ValueError(
                f"`splinters` must be float vectors of the records' dimension {self.dim}, "
                f"not {dtype}{list(shape)}."
            )
        products = leaf_like(*shape[:-1], self.rows, dtype=dtype)
        norms = leaf_like(*shape[:-2], self.rows, dtype=dtype)
        return VectorReply(products, norms if self.metric == "l2" else None)

    def _layout_known_to(self, splinters: LatticeSplinters) -> LatticeLayout:
        """Scores are given for the records that an older `info` knew."""
        layout, earlier = self.layout(splinters.operation), range(self.first_rows, self.rows)
        if layout.operation == "gradients" and splinters.dim in earlier:
            raise OutdatedError(OUTDATED)
        if layout.operation == "scores" and splinters.count in earlier:
            return dataclasses.replace(layout, count=splinters.count)
        return layout

    def examples(self) -> list[Request]:
        """One query, and one backward query if those are allowed."""
        backward = [self.layout("gradients").splinters_like(1)] if self.gradients else []
        return [self.layout("scores").splinters_like(self.passes), *backward]

    def require_valid(self) -> None:
        """Refuse a description that no real records have."""
        encoding = self.encoding
        require_choice(self.metric, "metric", METRICS)
        count, dim = require_count(self.count, "count"), require_count(self.dim, "dim")
        rows = count if self.indices is None else require_count(self.indices.size, "rows")
        if not (1 <= self.passes <= MOST_PASSES and 0 <= encoding.noise < math.inf):
            raise ValueError(f"`passes` must be from 1 to {MOST_PASSES}, and `noise` finite.")
        is_l2, has_bias = self.metric == "l2", self.has_bias
        for name, array, wanted, shape, dtype in (
            ("exponents", self.exponents, True, (rows,), np.int16),
            ("offsets", self.offsets, is_l2, (rows,), np.uint32),
            ("column_exponents", self.column_exponents, self.gradients, (dim,), np.int16),
            ("bias", self.bias_bits, has_bias and self.public, (rows, 2), np.uint32),
            ("indices", self.indices, self.indices is not None, (rows,), np.int32),
            ("centre", encoding.centre_bits, is_l2, (dim, 2), np.uint32),
            ("radius", encoding.radius_bits, is_l2 or has_bias, (2,), np.uint32),
        ):
            found = None if array is None else (array.shape, array.dtype)
            is_float64 = found is not None and name in ("bias", "centre", "radius")
            if found != ((shape, dtype) if wanted else None) or (
                is_float64 and not np.isfinite(read_float64(array)).all()
            ):
                raise ValueError(f"`{name}` does not fit {count} × {dim} records and their metric.")
        indices = () if self.indices is None else self.indices
        if count > MOST_INDICES or (np.diff(np.hstack([-1, indices, count])) <= 0).any():
            raise ValueError(f"`indices` must rise, and stay below a `count` of {MOST_INDICES:,}.")


def live_rows(info: DatabaseInfo) -> Int[np.ndarray, " live"]:
    """The rows whose records have not been removed."""
    return np.flatnonzero(np.asarray(info.exponents) != REMOVED)


def require_queries(queries: ArrayLike, info: DatabaseInfo) -> Array | np.ndarray:
    """Finite queries of the records' dimension. Host data stays there, with all its digits."""
    vectors = as_real(queries, "queries")
    require_known_shape(vectors, "queries")
    if vectors.shape[-1:] != (info.dim,):
        raise ValueError(f"`queries` must have shape (..., {info.dim}), not {vectors.shape}.")
    if fits_on_host(vectors):
        # A value beyond the range of the scores' type counts as infinite.
        is_finite = np.abs(np.asarray(vectors)) <= np.finfo(float_type(vectors)).max
        raise_if(~is_finite.all(axis=-1).reshape(-1), "Query {index} holds NaN or infinity.")
    return vectors
