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
from splinterjax.core.checks import is_concrete, require_choice, require_count
from splinterjax.core.gradients import refuse_gradient
from splinterjax.core.pytrees import pytree, static
from splinterjax.kernels.runtime.float64 import float64_bits
from splinterjax.kernels.runtime.meshes import automatic, move_to, splitting_mesh
from splinterjax.kernels.runtime.padding import as_result, on_host, resize_rows
from splinterjax.schemes.database import NO_RECORD_GRADIENT, DatabaseInfo
from splinterjax.schemes.lattice.encoding import MOST_PASSES, REMOVED
from splinterjax.schemes.lattice.server import answer
from splinterjax.schemes.lattice.table import Table, append_rows, read_values, replace_rows
from splinterjax.schemes.metrics import METRICS
from splinterjax.schemes.statistical.vectors import VectorSplinters, answer_vectors
from splinterjax.servers.precision import passes_needed, sample_step
from splinterjax.servers.preparation import (
    encode_added,
    encode_table,
    from_plain,
    prepare,
    to_plain,
    with_backward,
)
from splinterjax.servers.storage import from_tensors, to_tensors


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
    """Records that answer splinters with scores.

    Its leaves are all 16- and 32-bit integers, so no optimiser trains it and no copy narrows it.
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
        """With `public` or `gradients`, the records: unit for "cosine", and centred for "l2"."""
        return None if self.plain is None else as_result(from_plain(self.plain))

    @property
    def digest(self) -> UInt32[Array, " 2"]:
        """Two words that change with any record. They would let a client test a guess."""
        return self.forward.digest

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
        """Prepare one record per row. Records that are sharded across devices stay so.

        A score is the dot product plus `bias`, the cosine, or for "l2" minus the squared distance,
        so that higher is always closer. `public=True` allows real-valued splinters, whose replies
        determine the records. `gradients=True` allows backward queries, one of which can return a
        record. `noise` adds Gaussian noise of deviation `noise` × ‖query‖ to every product.
        `passes`, from 1 to 3, sets the precision, which otherwise follows the records' gaps.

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
        options = metric, bool(public), bool(gradients), float(noise), passes and int(passes)
        mesh = splitting_mesh(values)
        if mesh is None:
            return cls(follows_records, *prepare(values, bias, None, *options))
        with jax.set_mesh(inner := automatic(mesh)):
            info, *held = prepare(move_to(inner, values), bias, inner, *options)
        info = jax.tree.map(jnp.asarray, jax.device_get(info))
        return cls(follows_records, info, *move_to(mesh, held))

    def add(self, records: ArrayLike, bias: ArrayLike | None = None) -> "Database":
        """The database with these records after its own. Every index keeps its meaning.

        >>> sj.Database.from_records([[1.0, 2.0]]).add([[3.0, 4.0]])
        Database(2 × 2, metric='dot')
        """
        info = self._changeable()
        values, bias = _checked(records, bias, info.dim)
        if not is_concrete(values, bias):
            raise TypeError("Records can be added only outside jit, vmap and grad.")
        if (bias is not None) != (info.metric == "dot" and info.radius is not None):
            raise ValueError("Pass `bias` with new records exactly when the database has one.")
        if not len(values):
            return self
        values, count = np.asarray(values), info.count + len(values)
        added = encode_added(info.encoding, values, bias)
        added_plain = None if self.plain is None else to_plain(values, info, like=self.plain)
        bias_bits = None if info.bias_bits is None else float64_bits(bias)
        exponents, offsets, bias_bits, plain = resize_rows(
            [
                (info.exponents, info.offsets, info.bias_bits, self.plain),
                (added.exponents, added.offsets, bias_bits, added_plain),
            ],
            count,
        )
        grown = self._changed(
            append_rows(self.forward, added.parts, len(values)),
            plain,
            exponents=exponents,
            offsets=offsets,
            bias_bits=bias_bits,
            count=count,
        )
        has_doubled = count.bit_length() > info.count.bit_length()
        return grown._refined() if self.follows_records and has_doubled else grown

    def remove(self, indices: ArrayLike) -> "Database":
        """The database without these records, which then score −∞. No other index changes.

        >>> database = sj.Database.from_records([[1.0, 2.0], [3.0, 4.0]]).remove([1])
        >>> print(sj.inner_products(sj.secret_key(), [1, 1], database).round(2))
        [  3. -inf]
        """
        info = self._changeable()
        places = np.asarray(as_real(indices, "indices")).reshape(-1)
        if places.size and places.dtype.kind not in "iu":
            raise TypeError(f"`indices` must be integers, not {places.dtype}.")
        if (outside := places[(places < 0) | (places >= info.count)]).size:
            raise ValueError(f"`indices` must be from 0 to {info.count - 1}, not {outside[0]}.")
        places = places.astype(np.int64)
        places = places[~info.removed[places]]
        if not places.size:
            return self
        held = jax.tree.map(np.array, (info.exponents, info.offsets, info.bias_bits, self.plain))
        for array in jax.tree.leaves(held):
            array[places] = 0
        exponents, offsets, bias_bits, plain = held
        exponents[places] = REMOVED
        return self._changed(
            replace_rows(self.forward, places, None),
            plain,
            exponents=exponents,
            offsets=offsets,
            bias_bits=bias_bits,
            has_removals=True,
        )

    def _changeable(self) -> DatabaseInfo:
        if not is_concrete(self):
            raise TypeError("A Database can be changed only outside jit, vmap and grad.")
        if self.forward.is_sharded:
            raise ValueError("A sharded Database cannot be changed. Prepare its records again.")
        return self.info

    def _changed(self, forward: Table, plain: Any, **published: Any) -> "Database":
        info = dataclasses.replace(self.info, **published)
        info, plain = jax.tree.map(as_result, (info, plain))
        return Database(self.follows_records, *with_backward(info, plain, forward, None))

    def _refined(self) -> "Database":
        """This database, with more passes if its records have come to need them."""
        info, exponents = self.info, np.asarray(self.info.exponents)

        def records_at(indices: np.ndarray) -> tuple[np.ndarray, Any]:
            return info.encoding.decode(read_values(self.forward, indices), exponents[indices])

        sample = np.flatnonzero(~info.removed)[:: sample_step(info.count, info.dim)]
        passes, _ = passes_needed(
            info.encoding, info.count, records_at(sample)[0], exponents[sample]
        )
        if passes <= info.passes:
            return self
        encoding = dataclasses.replace(info.encoding, passes=passes)
        encoded = encode_table("scores", encoding, *records_at(np.arange(info.count)))
        forward = replace_rows(encoded.table("scores"), np.flatnonzero(info.removed), None)
        exponents = np.where(info.removed, np.int16(REMOVED), encoded.exponents)
        offsets = None if info.offsets is None else np.where(info.removed, 0, encoded.offsets)
        return self._changed(
            forward, self.plain, encoding=encoding, exponents=exponents, offsets=offsets
        )

    def to_tensors(self) -> dict[str, np.ndarray]:
        """The arrays that `save` writes. They hold nothing of a removed record."""
        return to_tensors(self.follows_records, self.info, self.plain, self.forward)

    @classmethod
    def from_tensors(cls, tensors: dict[str, np.ndarray]) -> "Database":
        """The inverse of `to_tensors`, which transforms the records again."""
        return cls(*from_tensors(tensors))

    def respond(self, key: Array, splinters: Any) -> Any:
        """Answer splinters of any scheme that the owner allows."""
        self.info.reply_like(splinters)
        if isinstance(splinters, VectorSplinters):
            reply = answer_vectors(self.records, splinters, with_norms=self.info.metric == "l2")
            return jax.tree.map(lambda leaf: leaf.astype(splinters.vectors.dtype), reply)
        refuse_gradient(self.plain, NO_RECORD_GRADIENT)
        table = self.forward if splinters.operation == "scores" else self.backward
        assert table is not None
        return answer(key, table, splinters)
