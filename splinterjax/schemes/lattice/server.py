"""The server's cryptography: multiplying ciphertexts by a table, and hiding it in the reply.

Inside this module a batch of answers is a pair: whole masks, and the bodies' score coefficients.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec
from jaxtyping import Float, UInt32

from splinterjax.core.arrays import matmul
from splinterjax.core.integers import ceil_div
from splinterjax.kernels.devices import on_cpu
from splinterjax.kernels.meshes import jit_on_any_mesh
from splinterjax.kernels.tiles import in_tiles, materialise
from splinterjax.keys import bind_key, require_secret_key
from splinterjax.schemes.lattice import ring
from splinterjax.schemes.lattice.messages import LatticeReply, LatticeSplinters, receipt
from splinterjax.schemes.lattice.packing import Packing
from splinterjax.schemes.lattice.table import Table, tile_blocks, transform_blocks

_Answers = tuple[UInt32[Array, "... n"], UInt32[Array, "... block stride"]]
_RUNS = range(64, 23, -1)


def _round(masks: Array, scores: Array, bits: int) -> _Answers:
    """From modulo 2^bits to the reply's 32."""
    masks, scores = (ring.drop_bits(part, bits - ring.REPLY_BITS) for part in (masks, scores))
    return masks.astype(jnp.uint32), scores.astype(jnp.uint32)


def _as_matrices(packing: Packing, seed: Array, group: Array, bodies: Array) -> Array:
    """For each frequency, the real matrix that multiplies by one group's ciphertexts.

    A polynomial in X^stride acts separately on each of the `stride` interleaved parts.
    """

    def tile(start: Array, length: int) -> Array:
        masks = ring.uniform(seed, group * len(bodies) + start + jnp.arange(length))
        pairs = jnp.stack([masks, ring.unpack(lax.dynamic_slice_in_dim(bodies, start, length))])
        parts = ring.centred(pairs).reshape(2, length, -1, packing.stride).transpose(0, 3, 1, 2)
        spectra = ring.to_spectrum(parts).reshape(2 * packing.stride, length, -1).transpose(2, 0, 1)
        re, im = spectra.real[:, None, :, None], spectra.imag[:, None, :, None]
        is_re = jnp.arange(2) == 0
        row, column = is_re.reshape(1, 2, 1, 1, 1), is_re.reshape(1, 1, 1, 2, 1)
        return jnp.where(row == column, re, jnp.where(row, -im, im))

    matrices = in_tiles(tile, packing.chunks, ring.tile_polynomials() // 2, axis=4)
    return matrices.reshape(-1, 4 * packing.stride, 2 * packing.chunks)


def _product_in_runs(matrices: Array, spectrum: Array) -> Array:
    """`matrices @ spectrum`. A CPU streams a thin product faster from a few rows at a time."""
    frequencies, height, parts = matrices.shape
    runs = [run for run in _RUNS if parts % run == 0 and run < parts]
    if not (runs and on_cpu() and height == 4):
        return matmul(matrices, spectrum)
    left = matrices.reshape(frequencies, height, -1, runs[0]).swapaxes(1, 2)
    return matmul(left, spectrum.reshape(frequencies, -1, runs[0], spectrum.shape[2])).sum(axis=1)


def _multiply(packing: Packing, matrices: Array, spectrum: Array) -> _Answers:
    """Each block's sum of products with one group's ciphertexts."""
    products = _product_in_runs(matrices, spectrum)

    def tile(start: Array, length: int) -> _Answers:
        # Copied out first: fused into the transpose, these strided reads would miss the cache.
        taken = materialise(lax.dynamic_slice_in_dim(products, start, length, axis=2))
        re, im = jnp.split(taken, 2, axis=1)
        masks, bodies = jnp.split(lax.complex(re, im).transpose(2, 1, 0), 2, axis=1)
        masks = ring.from_spectrum(masks).swapaxes(1, 2).reshape(length, ring.DEGREE)
        scores = ring.from_spectrum(bodies, every=packing.width).swapaxes(1, 2)
        return _round(masks, scores, ring.MODULUS_BITS)

    return in_tiles(tile, products.shape[2], ring.tile_polynomials() // 2)


def _products(table: Table, splinters: LatticeSplinters) -> _Answers:
    """The table times the splinters, by group and block. These masks would reveal the table."""
    packing = table.layout.packing(splinters.queries)
    axes = table.mesh and table.mesh.axis_names

    def of_shard(
        rows: Array, exponents: Array, spectrum: Array, sent: LatticeSplinters
    ) -> _Answers:
        def of_group(numbered: tuple[Array, Array]) -> _Answers:
            matrices = _as_matrices(packing, sent.seed, *numbered)
            if spectrum is not None and packing.stride == 1:
                return _multiply(packing, matrices, spectrum)

            def tile(first: Array, blocks: int) -> _Answers:
                derived = transform_blocks(rows, exponents, packing, first, blocks)
                return _multiply(packing, matrices, derived)

            return in_tiles(tile, ceil_div(len(rows), packing.block), tile_blocks(packing))

        answers = lax.map(of_group, (jnp.arange(packing.groups), sent.bodies))
        return lax.all_gather(answers, axes, axis=1, tiled=True) if axes else answers

    run = table.on_each_shard(of_shard, PartitionSpec())
    masks, bodies = run(table.rows, table.exponents, table.spectrum, splinters)
    return masks[:, : packing.blocks], bodies[:, : packing.blocks]


def _fresh_zeros(packing: Packing, key: Array, splinters: LatticeSplinters) -> _Answers:
    """For each group and block, the client's encryption of zero times a new ternary polynomial.

    Modulo 2^40 the product is exact. With a uniform byte of noise, the mask is then a ring-LWE
    sample with a smaller modulus and wider noise than the client's, so it looks uniform.
    """

    def of_group(numbered: tuple[Array, Array]) -> _Answers:
        group, body = numbered
        mask = ring.uniform(splinters.seed, (group * (packing.chunks + 1) + packing.chunks)[None])
        zero = jnp.stack([mask, ring.unpack(body[None])])
        narrowed = ring.drop_bits(zero, ring.MODULUS_BITS - ring.EXACT_BITS)
        a, b = ring.to_spectrum(ring.centred(narrowed, ring.EXACT_BITS))

        def tile(start: Array, length: int) -> _Answers:
            numbers = group * packing.blocks + start + jnp.arange(length)
            bits = ring.halves(ring.random_words(key, numbers, ring.DEGREE // 2))
            factors = ring.to_spectrum(ring.ternary(bits, width=8))
            masks = ring.from_spectrum(a * factors) + (bits >> 8).astype(jnp.int8)
            return _round(masks, packing.scores(b * factors), ring.EXACT_BITS)

        return in_tiles(tile, packing.blocks, ring.tile_polynomials() // 2)

    return lax.map(of_group, (jnp.arange(packing.groups), splinters.bodies[:, -1]))


def _normal(key: Array, shape: tuple[int, ...]) -> Array:
    """Draws from 52 bits each: float32's few values would leave gaps to read scores through."""
    high, low = jax.random.bits(key, (2, *shape), jnp.uint32).astype(jnp.int64)
    return jax.scipy.special.ndtri(((high << 20 | low >> 12) + 0.5) * 2.0**-52)


@jit_on_any_mesh
def _answer(
    key: Array, table: Table, splinters: LatticeSplinters, deviations: Array | None
) -> LatticeReply:
    if table.spectrum is not None and table.spectrum.dtype != jnp.float64:
        raise TypeError(
            "This table's float64 spectrum was narrowed, as happens when it passes through NumPy "
            "with x64 off. Build it again from its records."
        )
    packing = table.layout.packing(splinters.queries)
    request = jax.tree.leaves((splinters, table.digest, deviations))
    key = bind_key(key, f"answer {table.layout} {packing}", *request)

    def compute(
        key: Array, table: Table, splinters: LatticeSplinters, deviations: Array | None
    ) -> tuple[Array, Array]:
        # Added as integers: inside the FFT, its rounding would let the records show through.
        zeros = _fresh_zeros(packing, jax.random.key_data(key), splinters)
        masks, bodies = jax.tree.map(jnp.add, _products(table, splinters), zeros)
        bodies = packing.by_query(bodies)
        if deviations is not None:
            draws = _normal(jax.random.fold_in(key, 0), bodies.shape)
            bodies += jnp.round(draws * deviations[None]).astype(jnp.int64).astype(jnp.uint32)
        return masks, bodies

    masks, bodies = ring.wide(compute, key, table, splinters, deviations)
    return LatticeReply(masks, bodies, receipt(splinters.seed, masks))


def answer(
    key: Array,
    table: Table,
    splinters: LatticeSplinters,
    deviations: Float[Array, " count"] | None = None,
) -> LatticeReply:
    """The reply to `splinters`, whose randomness is bound to `key`, the request and the table.

    `deviations` adds Gaussian noise to each row's scores, in units of the reply's last bit.
    """
    table.layout.check(splinters)
    return _answer(require_secret_key(key), table, splinters, deviations)
