"""What a server publishes about its records."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from splinterjax.core.checks import require_choice, require_count
from splinterjax.core.pytrees import pytree, static
from splinterjax.schemes.lattice import LatticeSplinters, Layout, Traffic
from splinterjax.schemes.messages import (
    Info,
    NotAllowedError,
    Request,
)
from splinterjax.schemes.metrics import METRICS
from splinterjax.schemes.vectors import VectorReply, VectorSplinters

NO_RECORD_GRADIENT = (
    "Lattice splinters give no gradient for the records. Stop it with jax.lax.stop_gradient, "
    "or use scheme=Statistical() on a Database made with public=True."
)


@pytree
class DatabaseInfo(Info):
    """What a client must know in order to splint a query.

    `exponents` bound each record's norm by a power of two, and `column_exponents` each column's
    where gradients are allowed. For "l2", norms are about `centre`; `radius` is typical of them,
    and `offsets` are the leading bits of gross outliers' squared norms.
    """

    exponents: Int[Array, " count"]
    column_exponents: Int[Array, " dim"] | None
    centre: Float[Array | np.ndarray, " dim"] | None
    radius: Float[Array, ""] | None
    offsets: Float[Array, " count"] | None
    noise: Float[Array, ""] | None
    count: int = static()
    dim: int = static()
    metric: str = static()
    public: bool = static()
    gradients: bool = static()

    requests = (LatticeSplinters, VectorSplinters)
    operations = ("scores", "gradients", VectorSplinters.operation)

    def layout(self, operation: str) -> Layout:
        """The shape of the table that answers "scores", or "gradients" if the owner allows them."""
        require_choice(operation, "operation", ("scores", "gradients"))
        if operation == "scores":
            return Layout(operation, self.count, self.dim + (self.metric == "l2"))
        if not self.gradients:
            raise NotAllowedError(
                "One backward query can return a whole record, so backward requests are refused. "
                "The owner allows them with gradients=True, or `serve --gradients`."
            )
        return Layout(operation, self.dim, self.count)

    def traffic(self, queries: int = 1, backward: bool = False) -> Traffic:
        """The bytes that lattice splinters move for a batch of queries, or for its gradient.

        >>> sj.Database.from_records(np.ones((100, 8)), public=True).info.traffic(queries=1)
        Traffic(up=24608, down=8600)
        """
        return self.layout("gradients" if backward else "scores").traffic(queries)

    def reply_like(self, splinters: Any) -> Any:
        """The reply, with shapes and types for leaves; an error if `splinters` get none."""
        if isinstance(splinters, LatticeSplinters):
            return self.layout(splinters.operation).check(splinters)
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

    def examples(self) -> list[Request]:
        """One query, and one backward query if those are allowed."""
        operations = ["scores", "gradients"] if self.gradients else ["scores"]
        return [self.layout(operation).splinters_like(1) for operation in operations]

    def require_valid(self) -> None:
        """Refuse a description that no real records have."""
        require_choice(self.metric, "metric", METRICS)
        count, dim = require_count(self.count, "count"), require_count(self.dim, "dim")
        is_l2 = self.metric == "l2"
        for name, wanted, shape, kind in (
            ("exponents", True, (count,), "i"),
            ("column_exponents", self.gradients, (dim,), "i"),
            ("centre", is_l2, (dim,), "f"),
            ("radius", is_l2, (), "f"),
            ("offsets", is_l2 and self.offsets is not None, (count,), "f"),
            ("noise", self.noise is not None, (), "f"),
        ):
            array = getattr(self, name)
            found = (
                None if array is None else (array.shape, array.dtype.kind, np.isfinite(array).all())
            )
            if found != ((shape, kind, True) if wanted else None):
                raise ValueError(f"`{name}` does not fit {count} × {dim} records and their metric.")
