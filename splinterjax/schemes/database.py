"""The server's records, and what it publishes about them."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from splinterjax.core.arrays import ArrayLike, as_floats, as_real
from splinterjax.core.checks import raise_if, require_choice
from splinterjax.core.pytrees import pytree, static
from splinterjax.schemes.metrics import METRICS, orient
from splinterjax.schemes.vectors import VectorSplinters, answer_vectors


@pytree
class DatabaseInfo:
    """What a client must know in order to splint a query."""

    centre: Float[Array, " dim"] | None
    count: int = static()
    dim: int = static()
    metric: str = static()
    public: bool = static()
    gradients: bool = static()


@pytree
class Database:
    """Records that answer splinters with scores."""

    info: DatabaseInfo
    records: Float[Array, "count dim"] | None

    @classmethod
    def from_records(
        cls, records: ArrayLike, metric: str = "dot", public: bool = False, gradients: bool = False
    ) -> "Database":
        """Prepare one record per row.

        A score is the dot product, the cosine, or for "l2" minus the squared distance, so that
        higher is always closer. `public=True` allows real-valued splinters, whose replies
        determine the records.
        """
        require_choice(metric, "metric", METRICS)
        rows = as_real(records, "records")
        if rows.ndim != 2 or 0 in rows.shape:
            raise ValueError(f"`records` must have shape (records, dim), not {rows.shape}.")
        floats = as_floats(rows, "records")
        raise_if(~jnp.isfinite(floats).all(axis=1), "Record {index} holds NaN or infinity.")
        centre = jax.lax.stop_gradient(jnp.median(floats, axis=0)) if metric == "l2" else None
        info = DatabaseInfo(centre, rows.shape[0], rows.shape[1], metric, public, gradients)
        return cls(info, orient(rows, metric, centre) if public else None)

    def respond(self, key: Array, splinters: Any) -> Any:
        """Answer splinters of any scheme that the owner allows."""
        if not isinstance(splinters, VectorSplinters):
            raise TypeError(f"A Database cannot answer {type(splinters).__name__}.")
        if self.records is None:
            raise ValueError(
                "A reply to real-valued splinters determines the records. "
                "Make the Database with public=True if they may be known."
            )
        if splinters.vectors.shape[-1] != self.info.dim:
            raise ValueError(
                f"`splinters` have dimension {splinters.vectors.shape[-1]}, "
                f"but the records have {self.info.dim}."
            )
        return answer_vectors(self.records, splinters, with_norms=self.info.metric == "l2")
