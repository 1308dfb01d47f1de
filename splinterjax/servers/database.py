"""Records that answer splinters with scores."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jaxtyping import Float

from splinterjax.core.arrays import ArrayLike, as_real, float_type
from splinterjax.core.checks import raise_if, require_choice
from splinterjax.core.gradients import refuse_gradient
from splinterjax.core.pytrees import pytree
from splinterjax.kernels.meshes import automatic, move_to, splitting_mesh
from splinterjax.schemes.database import NO_RECORD_GRADIENT, DatabaseInfo
from splinterjax.schemes.lattice.scheme import BAD_EXPONENT, noise_deviations, record_exponents
from splinterjax.schemes.lattice.server import answer
from splinterjax.schemes.lattice.table import Table, make_table
from splinterjax.schemes.metrics import METRICS, append_norms, find_centre, orient
from splinterjax.schemes.vectors import VectorSplinters, answer_vectors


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
    forward = make_table("scores", rows, exponents, mesh)
    backward = column_exponents = None
    if gradients:
        columns = oriented.T
        column_exponents = record_exponents(columns, noise)
        backward = make_table("gradients", columns, column_exponents, mesh)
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

    @property
    def on_one_device(self) -> bool:
        """Whether the records lie on a single device."""
        return self.forward.mesh is None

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
        determine the records. `gradients=True` allows backward queries, one of which can return a
        record. `noise` adds Gaussian noise of deviation `noise` × ‖query‖ to every product.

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
