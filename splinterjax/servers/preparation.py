"""Turning real records into the tables that answer lattice splinters."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from splinterjax.core.checks import is_concrete, raise_if
from splinterjax.kernels.runtime.batching import in_threads
from splinterjax.kernels.runtime.float64 import (
    float64_bits,
    float64_program,
    from_bits,
    keep_digits,
    to_bits,
    widen,
)
from splinterjax.kernels.runtime.meshes import spread_rows
from splinterjax.kernels.runtime.padding import as_result, on_host, padded_size, resize_rows
from splinterjax.schemes.database import DatabaseInfo
from splinterjax.schemes.lattice import LatticeLayout
from splinterjax.schemes.lattice.encoding import MOST_PASSES, NOT_FINITE, Encoding
from splinterjax.schemes.lattice.table import (
    IntegerRows,
    Table,
    segment_length,
    segment_sizes,
    table_of,
)
from splinterjax.schemes.metrics import bias_radius, find_centre, orient
from splinterjax.servers.precision import judge

# A database's `info`, its plain records, and its forward and backward tables.
Parts = tuple[DatabaseInfo, Any, Table, Table | None]
# Records are encoded in batches of at least this many, so that small additions share a program.
_FEWEST_ADDED = 128


class Encoded(NamedTuple):
    """Rows for a table, of which the last may be padding, and what `info` publishes of them."""

    encoding: Encoding
    parts: list[IntegerRows]
    exponents: Any
    offsets: Any

    def table(self, operation: str, mesh: Mesh | None = None) -> Table:
        """The table of these rows."""
        layout = LatticeLayout(operation, len(self.exponents), self.parts[0].values.shape[1])
        return table_of(layout, self.parts, mesh.size if mesh else 1)


@float64_program
def _encode(encoding: Encoding, given: tuple[Array, Array | None], used: Array) -> Any:
    rows, exponents, offsets = encoding.records(*jax.tree.map(widen, given))
    is_used = jnp.arange(len(exponents)) < used
    rows = jax.tree.map(lambda x: jnp.where(jnp.expand_dims(is_used, range(1, x.ndim)), x, 0), rows)
    return rows, exponents, offsets


def _encode_in_parts(
    encoding: Encoding, records: Any, bias: Any, sizes: dict[int, int], mesh: Mesh | None
) -> Encoded:
    given, count = (records, None if bias is None else bias[:, None]), len(records)
    given = jax.tree.map(lambda x: x if is_concrete(x) else jax.lax.stop_gradient(x), given)

    def encode(encoding: Encoding, given: Any, first: int, room: int) -> Any:
        part = spread_rows(mesh, given, room) if mesh else resize_rows([given], room, first)
        return _encode(encoding, jax.tree.map(keep_digits, part), np.int32(count - first))

    results = in_threads(encode, [(encoding, given, *size) for size in sizes.items()])
    published = [each[1:] for each in results]
    # Clients have no part in a mesh.
    exponents, offsets = resize_rows(jax.device_get(published) if mesh else published, count)
    exponents, offsets = jax.tree.map(as_result, (exponents, offsets))
    raise_if(
        on_host(exponents) == NOT_FINITE, "Record {index} holds NaN or infinity, or overflows."
    )
    return Encoded(encoding, [each[0] for each in results], exponents, offsets)


def encode_table(
    encoding: Encoding, records: Any, bias: Any = None, mesh: Mesh | None = None
) -> Encoded:
    """Encode the records of a new table, a segment at a time."""
    layout = LatticeLayout("scores", len(records), encoding.columns(records.shape[1]))
    sizes = segment_sizes(layout, mesh.size if mesh else 1)
    return _encode_in_parts(encoding, records, bias, sizes, mesh)


def encode_added(encoding: Encoding, records: Any, bias: Any) -> Encoded:
    """Encode records that go after a table's own."""
    count = len(records)
    room = padded_size(max(count, _FEWEST_ADDED), spare=count, finest=1)
    room = min(room, segment_length(encoding.columns(records.shape[1])))
    starts = range(0, count, room)
    encoded = _encode_in_parts(encoding, records, bias, dict.fromkeys(starts, room), None)
    last = resize_rows(jax.device_get(encoded.parts[-1:]), count - starts[-1])
    return encoded._replace(parts=[*encoded.parts[:-1], last])


def encode_finely_enough(
    encoding: Encoding, records: Any, bias: Any, mesh: Mesh | None = None, is_decoded: bool = False
) -> tuple[Encoded, bool]:
    """`encode_table` in the fewest passes that put neighbours in order, and whether none do."""
    encoded = encode_table(dataclasses.replace(encoding, passes=1), records, bias, mesh)

    def read(rows: np.ndarray, columns: Any) -> np.ndarray:
        return np.asarray(on_host(records)[:, columns][rows], float)

    passes, is_hopeless = judge(encoding, read, np.asarray(encoded.exponents), is_decoded)
    if passes > 1:
        encoded = encode_table(dataclasses.replace(encoding, passes=passes), records, bias, mesh)
    return encoded, is_hopeless


def to_plain(values: Any, info: DatabaseInfo, like: Any = None) -> Any:
    """The records as real-valued splinters and gradients multiply them, as their floats' bits."""
    # A CPU may share a NumPy array's memory, and a later write would change the answers.
    values = np.array(values) if isinstance(values, np.ndarray) else values
    oriented = orient(values, info.metric, info.centre)
    if like is not None:
        return to_bits(np.asarray(oriented, from_plain(like).dtype))
    # Public records that are being traced stay floats, so that they can be differentiated.
    return oriented if info.public and not is_concrete(oriented) else to_bits(oriented)


def from_plain(plain: Any) -> Any:
    """The floats that `to_plain` stands for."""
    plain = on_host(plain)
    if plain.dtype != np.uint32:
        return plain
    return from_bits(plain, np.float64 if plain.ndim == 3 else np.float32)


def assemble(info: DatabaseInfo, plain: Any, forward: Table, mesh: Mesh | None = None) -> Parts:
    """A database's parts, with a table of the transposed records if gradients are allowed."""
    info, plain = jax.tree.map(as_result, (info, plain))
    if not info.gradients:
        return info, plain, forward, None
    encoded = encode_table(info.encoding.backward, from_plain(plain).T, None, mesh)
    info = dataclasses.replace(info, column_exponents=encoded.exponents)
    return info, plain, forward, encoded.table("gradients", mesh)


def prepare(
    records: Any,
    bias: Any,
    metric: str,
    public: bool,
    gradients: bool,
    noise: float,
    passes: int | None,
    mesh: Mesh | None = None,
) -> Parts:
    """The parts of a new database. Without `passes`, the records are measured for them."""
    centre, radius = find_centre(records) if metric == "l2" else (None, None)
    radius = radius if bias is None else bias_radius(records, bias)
    published = centre, radius, bias if public else None
    centre_bits, radius_bits, bias_bits = jax.tree.map(float64_bits, published)
    encoding = Encoding(centre_bits, radius_bits, metric, passes or 1, noise)
    if passes:
        encoded, is_hopeless = encode_table(encoding, records, bias, mesh), False
    else:
        encoded, is_hopeless = encode_finely_enough(encoding, records, bias, mesh)
    if is_hopeless:
        widest = np.ptp(np.asarray(records, float), axis=0).argmax()
        raise ValueError(
            "Neighbouring records differ by too little, beside the spread of all the records, to "
            f"be ordered. Rescale column {widest}, which is the widest, or pass "
            f"passes={MOST_PASSES} to accept ties."
        )
    count, dim = records.shape
    info = DatabaseInfo(
        encoded.encoding,
        encoded.exponents,
        encoded.offsets,
        column_exponents=None,
        bias_bits=bias_bits,
        indices=None,
        count=count,
        generation=0,
        first_rows=count,
        dim=dim,
        public=public,
        gradients=gradients,
        has_removals=False,
    )
    plain = to_plain(records, info) if public or gradients else None
    return assemble(info, plain, encoded.table("scores", mesh), mesh)
