"""The server's records, and what it publishes about them."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jaxtyping import Float, Int

from splinterjax.core.arrays import ArrayLike, as_real, float_type
from splinterjax.core.checks import raise_if, require_choice
from splinterjax.core.gradients import refuse_gradient
from splinterjax.core.pytrees import pytree, static
from splinterjax.kernels.meshes import automatic, move_to, splitting_mesh
from splinterjax.schemes.lattice import LatticeSplinters, Layout, Traffic
from splinterjax.schemes.lattice.scheme import BAD_EXPONENT, noise_deviations, record_exponents
from splinterjax.schemes.lattice.server import answer
from splinterjax.schemes.lattice.table import Table, make_table
from splinterjax.schemes.metrics import METRICS, append_norms, find_centre, orient
from splinterjax.schemes.vectors import VectorReply, VectorSplinters, answer_vectors

NO_RECORD_GRADIENT = (
    "Lattice splinters give no gradient for the records. Stop it with jax.lax.stop_gradient, "
    "or use scheme=Statistical() on a Database made with public=True."
)


@pytree
class DatabaseInfo:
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

    def layout(self, operation: str) -> Layout:
        """The shape of the table that answers "scores", or "gradients" if the owner allows them."""
        require_choice(operation, "operation", ("scores", "gradients"))
        if operation == "scores":
            return Layout(operation, self.count, self.dim + (self.metric == "l2"))
        if not self.gradients:
            raise ValueError(
                "One backward query can return a whole record. "
                "Make the Database with gradients=True if that is acceptable."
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
            raise ValueError(
                "A reply to real-valued splinters determines the records. "
                "Make the Database with public=True if they may be known."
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


def _prepare(
    records: Array | np.ndarray,
    mesh: Mesh | None,
    metric: str,
    public: bool,
    gradients: bool,
    noise: float,
) -> tuple[DatabaseInfo, Array | None, Table, Table | None]:
    centre = find_centre(records) if metric == "l2" else None
    if isinstance(records, np.ndarray) and metric == "dot":
        # A CPU may share a NumPy array's memory, and a later write would change the answers.
        records = jnp.array(records, float_type(records))
    oriented = orient(records, metric, centre)
    rows, radius, offsets = append_norms(oriented) if metric == "l2" else (oriented, None, None)
    exponents = record_exponents(rows, noise)
    raise_if(exponents == BAD_EXPONENT, "Record {index} holds NaN or infinity, or overflows.")
    forward = make_table("scores", rows, exponents, mesh, prepare=not public)
    backward = column_exponents = None
    if gradients:
        columns = oriented.T
        column_exponents = record_exponents(columns, noise)
        backward = make_table("gradients", columns, column_exponents, mesh, prepare=not public)
    deviation = jnp.asarray(noise, rows.dtype) if noise else None
    published = exponents, column_exponents, centre, radius, offsets, deviation
    info = DatabaseInfo(*published, len(records), records.shape[1], metric, public, gradients)
    return info, oriented if public else None, forward, backward


@pytree
class Database:
    """Records that answer splinters with scores."""

    info: DatabaseInfo
    records: Float[Array, "count dim"] | None
    forward: Table
    backward: Table | None

    def __repr__(self) -> str:
        return f"Database({self.info.count} × {self.info.dim}, metric={self.info.metric!r})"

    @classmethod
    def from_records(
        cls,
        records: ArrayLike,
        metric: str = "dot",
        public: bool = False,
        gradients: bool = False,
        *,
        noise: float = 0.0,
    ) -> "Database":
        """Prepare one record per row. Records that are sharded across devices stay so.

        A score is the dot product, the cosine, or for "l2" minus the squared distance, so that
        higher is always closer. `public=True` allows real-valued splinters, whose replies
        determine the records; it also skips the preparation that makes single lattice queries
        fast. `gradients=True` allows backward queries, one of which can return a record.
        `noise` adds Gaussian noise of deviation `noise` × ‖query‖ to every product.

        >>> sj.Database.from_records([[1.0, 2.0], [3.0, 4.0]])
        Database(2 × 2, metric='dot')
        """
        require_choice(metric, "metric", METRICS)
        if not (math.isfinite(noise) and 0 <= noise < 1e25):
            raise ValueError(f"`noise` must be a deviation from 0 to 1e25, not {noise}.")
        if noise and public:
            raise ValueError("`noise` would hide nothing of public=True records; drop one of them.")
        values = as_real(records, "records")
        if values.ndim != 2 or 0 in values.shape:
            raise ValueError(f"`records` must have shape (records, dim), not {values.shape}.")
        options = metric, bool(public), bool(gradients), float(noise)
        mesh = splitting_mesh(values)
        if mesh is None:
            return cls(*_prepare(values, None, *options))
        with jax.set_mesh(inner := automatic(mesh)):
            info, *held = _prepare(move_to(inner, values), inner, *options)
        # Clients have no part in the mesh.
        return cls(jax.tree.map(jnp.asarray, jax.device_get(info)), *move_to(mesh, held))

    def respond(self, key: Array, splinters: Any) -> Any:
        """Answer splinters of any scheme that the owner allows."""
        self.info.reply_like(splinters)
        if isinstance(splinters, VectorSplinters):
            reply = answer_vectors(self.records, splinters, with_norms=self.info.metric == "l2")
            return jax.tree.map(lambda leaf: leaf.astype(splinters.vectors.dtype), reply)
        table, exponents = (
            (self.forward, self.info.exponents)
            if splinters.operation == "scores"
            else (self.backward, self.info.column_exponents)
        )
        noise = self.info.noise
        deviations = None if noise is None else noise_deviations(noise, exponents)
        return answer(key, refuse_gradient(table, NO_RECORD_GRADIENT), splinters, deviations)
