"""The server's rows, rounded to integers and transformed once so that answers are products."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Float, Int, Real, UInt32

from splinterjax.core.integers import ceil_div
from splinterjax.core.pytrees import pytree, static
from splinterjax.kernels.devices import on_cpu
from splinterjax.kernels.meshes import jit_on_any_mesh
from splinterjax.kernels.tiles import in_tiles, materialise
from splinterjax.keys import bind_key, key_from_words
from splinterjax.schemes.lattice import ring
from splinterjax.schemes.lattice.messages import Layout
from splinterjax.schemes.lattice.packing import Packing

RECORD_BITS = 20
_DIGEST_VALUES = 2**21
_CPU_TILE_BYTES = 2**23
_ACCELERATOR_TILE_BYTES = 2**29


@pytree
class Table:
    """Rows that answer lattice splinters. Row i counts as its product with 2^(20 − exponent i).

    `spectrum` serves single queries; without it, each answer transforms the rows afresh.
    Sharded rows are padded, so that every device holds the same number of whole blocks.
    """

    rows: Real[Array, "rows dim"]
    exponents: Int[Array, " rows"]
    spectrum: Float[Array, "frequencies parts blocks"] | None
    digest: UInt32[Array, " 8"] | None
    layout: Layout = static()
    mesh: Mesh | None = static()

    def on_each_shard(self, function: Callable[..., Any], out_specs: Any) -> Callable[..., Any]:
        """`function(rows, exponents, spectrum, shared)`, run where the rows lie."""
        if self.mesh is None:
            return function
        by_row = PartitionSpec(self.mesh.axis_names)
        in_specs = by_row, by_row, PartitionSpec(None, None, *by_row), PartitionSpec()
        return jax.shard_map(
            function,
            mesh=self.mesh,
            in_specs=in_specs,
            out_specs=out_specs,
            check_vma=False,
        )


def power_of_two(exponents: Array, dtype: Any) -> Array:
    """2^exponents exactly, flushed to zero below the type's range and held at its top."""
    info = jnp.finfo(dtype)
    biased = jnp.clip(exponents.astype(f"int{info.bits}") + info.maxexp - 1, 0, 2 * info.maxexp - 2)
    return lax.bitcast_convert_type(biased << info.nmant, dtype)


def _dither(dim: int) -> Array:
    """A fixed pseudo-random fraction per column, so that equal entries round independently."""
    bits = jnp.arange(dim, dtype=jnp.uint32)
    for _ in range(3):
        bits = (bits ^ bits >> 15) * np.uint32(0x9E3779B1) + 1
    return (bits >> 8) * 2.0**-24


def tile_blocks(packing: Packing) -> int:
    """How many blocks to transform at a time: at least a cache line of each frequency."""
    block_bytes = 8 * ring.DEGREE * max(packing.chunks // packing.stride, 4)
    return max((_CPU_TILE_BYTES if on_cpu() else _ACCELERATOR_TILE_BYTES) // block_bytes, 8)


def transform_blocks(
    rows: Array, exponents: Array, packing: Packing, first: Array, blocks: int
) -> Float[Array, "frequencies parts blocks"]:
    """The spectra of some blocks: for each frequency, every chunk's real and imaginary part."""
    indices = first * packing.block + jnp.arange(blocks * packing.block)
    rows, exponents = (
        each.at[indices].get(mode="fill", fill_value=0) for each in (rows, exponents)
    )
    scales = power_of_two(RECORD_BITS - exponents.astype(jnp.int32), jnp.float64)
    scaled = jnp.where(scales[:, None] > 0, rows * scales[:, None], 0)
    integers = jnp.floor(scaled + _dither(packing.dim)[None]).astype(jnp.int32)
    polynomials = packing.record_polynomials(materialise(integers))

    def tile(start: Array, length: int) -> Array:
        spectra = ring.to_spectrum(lax.dynamic_slice_in_dim(polynomials, start, length))
        by_frequency = spectra.transpose(2, 0, 1)
        return jnp.stack([by_frequency.real, by_frequency.imag], axis=1)

    longest = max(ring.tile_polynomials() * packing.stride // blocks, 1)
    parts = in_tiles(tile, packing.chunks, longest, axis=2)
    return parts.reshape(len(parts), -1, blocks)


def _digest(rows: Array, shard: Array | int) -> UInt32[Array, " 8"]:
    """The rows are the server's own, so public keys are enough to tell two tables apart."""
    length = min(ceil_div(_DIGEST_VALUES, rows.shape[1]), len(rows))

    def of_tile(start: Array) -> Array:
        key = key_from_words(jnp.zeros(8, jnp.uint32).at[:2].set(jnp.uint32([start, shard])))
        tile = lax.dynamic_slice_in_dim(rows, start, length)
        return jax.random.key_data(bind_key(key, "table", tile))

    return lax.map(of_tile, jnp.arange(0, len(rows), length)).sum(axis=0, dtype=jnp.uint32)


@jit_on_any_mesh
def _spectrum_and_digest(table: Table) -> tuple[Array, Array]:
    packing = table.layout.packing(1)
    axes = table.mesh and table.mesh.axis_names

    def transform(rows: Array, exponents: Array) -> Array:
        tile = partial(transform_blocks, rows, exponents, packing)
        return in_tiles(tile, ceil_div(len(rows), packing.block), tile_blocks(packing), axis=2)

    def of_shard(rows: Array, exponents: Array, *_: None) -> tuple[Array, Array]:
        digest = _digest(rows, lax.axis_index(axes) if axes else 0)
        return ring.wide(transform, rows, exponents), lax.psum(digest, axes) if axes else digest

    out_specs = PartitionSpec(None, None, axes), PartitionSpec()
    return table.on_each_shard(of_shard, out_specs)(table.rows, table.exponents, None, None)


def make_table(operation: str, rows: Array, exponents: Array, mesh: Mesh | None = None) -> Table:
    """A table of rows whose norms are at most 2^exponents."""
    layout = Layout(operation, *rows.shape)
    if mesh is not None:
        padding = -len(rows) % (mesh.size * layout.packing(1).block)
        pad = jax.jit(
            lambda *arrays: [jnp.pad(a, [(0, padding), (0, 0)][: a.ndim]) for a in arrays],
            out_shardings=NamedSharding(mesh, PartitionSpec(mesh.axis_names)),
        )
        rows, exponents = pad(rows, exponents)
    table = Table(rows, exponents, None, None, layout, mesh)
    spectrum, digest = _spectrum_and_digest(lax.stop_gradient(table))
    return Table(rows, exponents, spectrum, digest, layout, mesh)
