"""What a server publishes about its records."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int, UInt32

from splinterjax.core.checks import require_choice, require_count
from splinterjax.core.pytrees import pytree, static
from splinterjax.kernels.runtime.float64 import read_float64
from splinterjax.kernels.runtime.padding import on_host
from splinterjax.schemes.lattice import LatticeSplinters, Layout, Traffic
from splinterjax.schemes.lattice.encoding import MOST_PASSES, REMOVED, Encoding
from splinterjax.schemes.messages import Info, NotAllowedError, OutdatedError, Request
from splinterjax.schemes.metrics import METRICS
from splinterjax.schemes.statistical.vectors import VectorReply, VectorSplinters

NO_RECORD_GRADIENT = (
    "Lattice splinters give no gradient for the records. Stop it with jax.lax.stop_gradient, "
    "or use scheme=Statistical() on a Database made with public=True."
)


@pytree
class DatabaseInfo(Info):
    """What a client must know in order to splint a query.

    `exponents` bound each record's norm by a power of two, and `column_exponents` each column's
    where gradients are allowed. `count` includes removed records, and was `first_count` before any
    were added. Only a public database shows its bias. Floats are kept as their bits.
    """

    encoding: Encoding
    exponents: Int[Array, " count"]
    offsets: UInt32[Array, " count"] | None
    column_exponents: Int[Array, " dim"] | None
    bias_bits: UInt32[Array, "count 2"] | None
    count: int = static()
    first_count: int = static()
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
    def removed(self) -> Array | np.ndarray:
        """Which records have been removed."""
        return on_host(self.exponents) == REMOVED

    def layout(self, operation: str) -> Layout:
        """The shape of the table that answers "scores", or "gradients" if the owner allows them."""
        require_choice(operation, "operation", ("scores", "gradients"))
        if operation == "scores":
            return Layout(operation, self.count, self.encoding.columns(self.dim))
        if not self.gradients:
            raise NotAllowedError(
                "One backward query can return a whole record, so backward requests are refused. "
                "The owner allows them with gradients=True, or `serve --gradients`."
            )
        return Layout(operation, self.dim, self.count)

    def published(self, operation: str) -> tuple[Encoding, Any, Any]:
        """That table's encoding, and its rows' exponents and offsets."""
        if operation == "scores":
            return self.encoding, self.exponents, self.offsets
        return self.encoding.backward, self.column_exponents, None

    def traffic(self, queries: int = 1, backward: bool = False) -> Traffic:
        """The bytes that lattice splinters move for a batch of queries, or for its gradient.

        >>> sj.Database.from_records(np.ones((100, 8)), public=True).info.traffic(queries=1)
        Traffic(up=24608, down=8600)
        """
        operation = "gradients" if backward else "scores"
        return self.layout(operation).traffic(queries * self.published(operation)[0].passes)

    def reply_like(self, splinters: Any) -> Any:
        """The reply, with shapes and types for leaves; an error if `splinters` get none."""
        if isinstance(splinters, LatticeSplinters):
            return self._layout_known_to(splinters).check(splinters)
        if not isinstance(splinters, VectorSplinters):
            raise TypeError(f"A Database cannot answer {type(splinters).__name__}.")
        if not self.public:
            raise NotAllowedError(
                "A reply to real-valued splinters determines the records. If they may be known, "
                "the owner allows it with public=True, or `serve --public`."
            )
        shape, dtype = splinters.vectors.shape, splinters.vectors.dtype
        if len(shape) < 2 or shape[-1] != self.dim or not jnp.issubdtype(dtype, jnp.floating):
            raise ValueError(
                f"`splinters` must be float vectors of the records' dimension {self.dim}, "
                f"not {dtype}{list(shape)}."
            )
        products: Any = jax.ShapeDtypeStruct((*shape[:-1], self.count), dtype)
        norms: Any = jax.ShapeDtypeStruct((*shape[:-2], self.count), dtype)
        return VectorReply(products, norms if self.metric == "l2" else None)

    def _layout_known_to(self, splinters: LatticeSplinters) -> Layout:
        """Scores are given for the records that an older `info` knew."""
        layout, earlier = self.layout(splinters.operation), range(self.first_count, self.count)
        if layout.operation == "gradients":
            is_outdated = splinters.dim in earlier
        else:
            one_pass = layout.dim // self.passes
            is_outdated = splinters.dim in range(one_pass, layout.dim, one_pass)
            if splinters.count in earlier:
                layout = dataclasses.replace(layout, count=splinters.count)
        if is_outdated:
            raise OutdatedError("These splinters were made from an outdated `info`. Get it again.")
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
        if not (1 <= self.passes <= MOST_PASSES and 0 <= encoding.noise < math.inf):
            raise ValueError(f"`passes` must be from 1 to {MOST_PASSES}, and `noise` finite.")
        is_l2 = self.metric == "l2"
        has_bias = self.metric == "dot" and encoding.radius_bits is not None
        for name, array, wanted, shape, dtype in (
            ("exponents", self.exponents, True, (count,), np.int16),
            ("offsets", self.offsets, is_l2, (count,), np.uint32),
            ("column_exponents", self.column_exponents, self.gradients, (dim,), np.int16),
            ("bias", self.bias_bits, has_bias and self.public, (count, 2), np.uint32),
            ("centre", encoding.centre_bits, is_l2, (dim, 2), np.uint32),
            ("radius", encoding.radius_bits, is_l2 or has_bias, (2,), np.uint32),
        ):
            found = None if array is None else (array.shape, array.dtype)
            is_float64 = found is not None and name in ("bias", "centre", "radius")
            if found != ((shape, dtype) if wanted else None) or (
                is_float64 and not np.isfinite(read_float64(array)).all()
            ):
                raise ValueError(f"`{name}` does not fit {count} × {dim} records and their metric.")
