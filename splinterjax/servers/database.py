"""Records that answer splinters with scores, and that can be added, removed and saved."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, UInt32

from splinterjax.core.arrays import ArrayLike, as_real
from splinterjax.core.checks import is_concrete, refuse_gradient, require_choice, require_count
from splinterjax.core.pytrees import pytree, static
from splinterjax.kernels.runtime.meshes import automatic, move_to, splitting_mesh
from splinterjax.kernels.runtime.padding import as_result, on_host
from splinterjax.schemes.database import (
    MOST_INDICES,
    NO_RECORD_GRADIENT,
    DatabaseInfo,
    by_index,
    live_rows,
)
from splinterjax.schemes.lattice.encoding import MOST_PASSES
from splinterjax.schemes.lattice.server import answer
from splinterjax.schemes.lattice.table import Table
from splinterjax.schemes.lookup.members import as_indices
from splinterjax.schemes.metrics import METRICS
from splinterjax.schemes.statistical.vectors import VectorSplinters, answer_vectors
from splinterjax.servers.preparation import from_plain, prepare
from splinterjax.servers.storage import from_tensors, to_tensors
from splinterjax.servers.updates import StoredRecords, apply_changes, indices_of, renumbered


def _checked(records: ArrayLike, bias: ArrayLike | None, dim: int | None = None) -> tuple[Any, Any]:
    values = as_real(records, "records")
    if values.ndim != 2 or (0 in values.shape if dim is None else values.shape[1] != dim):
        raise ValueError(
            f"`records` must have shape (records, {dim or 'dim'}), not {values.shape}."
        )
    if bias is None:
        return values, None
    shifts = refuse_gradient(as_real(bias, "bias"), "A Database gives no gradient for its bias.")
    if shifts.shape != values.shape[:1]:
        raise ValueError(f"`bias` must have shape ({len(values)},), not {shifts.shape}.")
    return values, on_host(shifts)


@pytree
class Database:
    """Records that answer splinters with scores. Make one with `from_records`.

    Its leaves are all 16- and 32-bit integers, so no optimiser trains it and no copy narrows it.
    Methods that change it return a new database, and leave this one as it is.

    Attributes:
        follows_records: Whether the number of passes is chosen again as the records change.
        info: What the server publishes, and a client needs in order to ask.
        plain: With `public` or `gradients`, the bits of each row as floats.
        forward: The table that answers queries.
        backward: With `gradients`, the transposed table that answers backward queries.
    """

    follows_records: bool = static()
    info: DatabaseInfo
    plain: Array | None
    forward: Table
    backward: Table | None

    def __repr__(self) -> str:
        return f"Database({self.info.count} × {self.info.dim}, metric={self.info.metric!r})"

    @property
    def records(self) -> Float[Array, "count dim"] | None:
        """With `public` or `gradients`, the records: unit for "cosine", and centred for "l2".

        A removed record is zeros.
        """
        if self.plain is None:
            return None
        columns = by_index(from_plain(self.plain).T, self.info.indices, self.info.count, 0)
        return as_result(columns.T)

    @property
    def digest(self) -> UInt32[Array, " 2"]:
        """Two words that change with any record. They would let a client test a guess."""
        return as_result(self.forward.digest)

    @classmethod
    def from_records(
        cls,
        records: ArrayLike,
        metric: str = "dot",
        public: bool = False,
        gradients: bool = False,
        *,
        noise: float = 0.0,
        bias: ArrayLike | None = None,
        passes: int | None = None,
    ) -> "Database":
        """Prepare records to be queried. Records that are sharded across devices stay so.

        Args:
            records: One record in each row, of shape (count, dim).
            metric: What a score is: the dot product ("dot"), the cosine ("cosine"), or minus the
                squared distance ("l2"). Higher is always closer.
            public: Also answer real-valued splinters, whose replies determine the records.
            gradients: Also answer backward queries, one of which can return a whole record.
            noise: Add Gaussian noise of deviation `noise` × ‖query‖ to every product.
            bias: For "dot", a number to add to each record's score, of shape (count,).
            passes: The precision, from 1 to 3, which is also the slots that one query costs. By
                default it is the least that puts the records' neighbours in order.

        Returns:
            The database, in which record i has index i.

        Raises:
            ValueError: A record is not finite, or neighbours are too close to be put in order.

        >>> sj.Database.from_records([[1.0, 2.0], [3.0, 4.0]])
        Database(2 × 2, metric='dot')
        """
        require_choice(metric, "metric", METRICS)
        if not (math.isfinite(noise) and 0 <= noise < 1e25):
            raise ValueError(f"`noise` must be a deviation from 0 to 1e25, not {noise}.")
        if noise and public:
            raise ValueError("`noise` would hide nothing of public=True records; drop one of them.")
        if passes is not None and require_count(passes, "passes") > (1 if noise else MOST_PASSES):
            raise ValueError(
                f"`passes` must be at most {MOST_PASSES}, or 1 with noise, not {passes}."
            )
        if bias is not None and metric != "dot":
            raise ValueError(f"`bias` is added to dot products, and metric={metric!r} has none.")
        values, bias = _checked(records, bias)
        values = values if public else refuse_gradient(values, NO_RECORD_GRADIENT)
        follows_records = passes is None and not noise
        if follows_records and not is_concrete(values, bias, jnp.zeros(())):
            # Under a trace even constants cannot be measured. Searched records get every pass.
            passes = 1 if metric == "dot" else MOST_PASSES
        passes = 1 if noise else passes and int(passes)
        options = metric, bool(public), bool(gradients), float(noise), passes
        mesh = splitting_mesh(values)
        if mesh is None:
            return cls(follows_records, *prepare(values, bias, *options))
        with jax.set_mesh(inner := automatic(mesh)):
            info, *held = prepare(move_to(inner, values), bias, *options, inner)
        info = jax.tree.map(jnp.asarray, jax.device_get(info))
        return cls(follows_records, info, *move_to(mesh, held))

    def add(self, records: ArrayLike, bias: ArrayLike | None = None) -> "Database":
        """The database with more records, whose indices start at `info.count`.

        Args:
            records: The new records, of shape (n, dim).
            bias: Their bias, of shape (n,), exactly when the database has one.

        Returns:
            The new database.

        Raises:
            ValueError: A record is not finite, or too large for this table.

        >>> sj.Database.from_records([[1.0, 2.0]]).add([[3.0, 4.0]])
        Database(2 × 2, metric='dot')
        """
        return self.update(records, bias=bias)

    def remove(self, indices: ArrayLike) -> "Database":
        """The database without some records, which then score −∞. No index is ever used again.

        Args:
            indices: The records to remove. Those that are gone already are ignored.

        Returns:
            The new database.

        >>> database = sj.Database.from_records([[1.0, 2.0], [3.0, 4.0]]).remove([1])
        >>> print(sj.inner_products(sj.secret_key(), [1, 1], database).round(2))
        [  3. -inf]
        """
        return self.update(removed=indices)

    def update(
        self, added: ArrayLike | None = None, removed: ArrayLike = (), bias: ArrayLike | None = None
    ) -> "Database":
        """The database after `add` and then `remove`, for about the cost of one of them.

        Args:
            added: New records, of shape (n, dim).
            removed: Indices of old or new records.
            bias: The new records' bias, of shape (n,), exactly when the database has one.

        Returns:
            The new database.

        Raises:
            ValueError: A record is not finite or too large, or an index was never given out.

        >>> database = sj.Database.from_records([[1.0], [2.0]]).update([[5.0]], removed=[0])
        >>> print(sj.inner_products(sj.secret_key(), [1], database).round(2))
        [-inf   2.   5.]
        """
        info = self._changeable()
        values, bias = _checked(np.zeros((0, info.dim)) if added is None else added, bias, info.dim)
        if not is_concrete(values, bias, removed):
            raise TypeError("Records can be added or removed only outside jit, vmap and grad.")
        if added is not None and (bias is not None) != info.has_bias:
            raise ValueError("Pass `bias` with new records exactly when the database has one.")
        if info.count + len(values) > MOST_INDICES:
            raise ValueError(f"A Database gives out at most {MOST_INDICES:,} indices.")
        info.encoding.require_storable(values, bias)
        gone = as_indices(removed, info.count + len(values))
        held = info, self.plain, self.forward, self.backward
        parts = apply_changes(held, self.follows_records, np.asarray(values), bias, gone)
        return self if parts is None else Database(self.follows_records, *parts)

    def live_records(self) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """The records that have not been removed, read back from the table.

        Returns:
            Their indices (n,), their float64 values (n, dim), and their bias (n,) or None. Each
            value is within 2⁻²⁹ of its row's bound. For "cosine" the rows are unit vectors.

        >>> print(*sj.Database.from_records([[1, 2], [3, 4]]).remove([0]).live_records())
        [1] [[3. 4.]] None
        """
        live = live_rows(self.info)
        indices = indices_of(self.info)[live].astype(np.int64)
        return indices, *StoredRecords.of(self.info, self.forward).with_bias(live)

    def renumbered(self, indices: ArrayLike, count: int, generation: int = 1) -> "Database":
        """The same records under other indices, as when a table is rebuilt with new options.

        Args:
            indices: A rising index for each row, of shape (rows,). All others count as removed.
            count: How many indices have been given out.
            generation: A number above the `info.generation` of the database that this replaces,
                so that splinters which were made for that one are refused.

        Returns:
            The new database.

        >>> database = sj.Database.from_records([[1.0], [2.0]]).renumbered([0, 2], count=3)
        >>> print(sj.inner_products(sj.secret_key(), [1], database).round(2))
        [  1. -inf   2.]
        """
        places = as_indices(indices, require_count(count, "count"))
        if len(places) != self._changeable().rows or (np.diff(places) <= 0).any():
            raise ValueError(f"`indices` must be {self.info.rows} rising integers.")
        info = renumbered(self.info, places, count, require_count(generation, "generation", 0))
        info.require_valid()
        return dataclasses.replace(self, info=jax.tree.map(as_result, info))

    def _changeable(self) -> DatabaseInfo:
        if not is_concrete(self):
            raise TypeError("A Database can be changed only outside jit, vmap and grad.")
        if self.forward.is_sharded:
            raise ValueError("A sharded Database cannot be changed. Prepare its records again.")
        return self.info

    def to_tensors(self) -> dict[str, np.ndarray]:
        """The arrays that `save` writes. They hold nothing of a removed record."""
        return to_tensors(self.follows_records, self.info, self.plain, self.forward)

    @classmethod
    def from_tensors(cls, tensors: dict[str, np.ndarray]) -> "Database":
        """The inverse of `to_tensors`, which transforms the records again.

        Args:
            tensors: What `to_tensors` gave, in this release or an earlier one.

        Returns:
            The database.
        """
        return cls(*from_tensors(tensors))

    def respond(self, key: Array, splinters: Any) -> Any:
        """Answer splinters of any scheme that the owner allows.

        Args:
            key: The server's own `secret_key`. The same key, request and records give the same
                reply, bit for bit.
            splinters: What `splint` gave the client to send.

        Returns:
            The reply, for `unsplint`.
        """
        self.info.reply_like(splinters)
        if isinstance(splinters, VectorSplinters):
            rows = as_result(from_plain(self.plain))
            reply = answer_vectors(rows, splinters, with_norms=self.info.metric == "l2")
            return jax.tree.map(lambda leaf: leaf.astype(splinters.vectors.dtype), reply)
        refuse_gradient(self.plain, NO_RECORD_GRADIENT)
        table = self.forward if splinters.operation == "scores" else self.backward
        assert table is not None
        return answer(key, table, splinters)
