"""The server's cryptography: multiplying ciphertexts by a table, and hiding it in the reply."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec
from jaxtyping import Float, Int, UInt32

from splinterjax.core.arrays import matmul
from splinterjax.core.tiles import ceil_div
from splinterjax.keys import bind_key, key_from_words, require_secret_key
from splinterjax.keys.secret import KEY_WORDS, Use, stream
from splinterjax.schemes.lattice import ring
from splinterjax.schemes.lattice.client import receipt, uniform_polynomials
from splinterjax.schemes.lattice.messages import LatticeReply, LatticeSplinters
from splinterjax.schemes.lattice.packing import Packing
from splinterjax.schemes.lattice.table import (
    RECORD_BITS,
    Table,
    power_of_two,
    take_blocks,
    tile_blocks,
    transform_blocks,
)


def _as_matrices(ciphertexts: Int[Array, "2 chunks n"], stride: int) -> Array:
    """For each frequency, the real matrix that multiplies by the ciphertexts' spectra.

    A polynomial in X^stride acts separately on each of the `stride` interleaved parts.
    """
    parts = ring.centred(ciphertexts).reshape(*ciphertexts.shape[:2], -1, stride)
    spectra = ring.to_spectrum(parts.transpose(0, 3, 1, 2))
    re, im = (part.reshape(2 * stride, *spectra.shape[2:]) for part in (spectra.real, spectra.imag))
    matrices = jnp.concatenate([jnp.hstack([re, -im]), jnp.hstack([im, re])])
    return matrices.transpose(2, 0, 1)


def _multiply(matrices: Array, spectrum: Array, stride: int) -> Int[Array, "2 blocks n"]:
    """Each block's sum of products with the ciphertexts, modulo q."""
    re, im = jnp.split(matmul(matrices, spectrum).transpose(1, 2, 0), 2)
    parts = ring.from_spectrum(lax.complex(re, im))
    by_part = parts.reshape(2, stride, *parts.shape[1:])
    return by_part.transpose(0, 2, 3, 1).reshape(2, -1, ring.DEGREE)


def _fresh_zeros(zero: Int[Array, "2 n"], bits: UInt32[Array, "blocks n"]) -> Array:
    """The client's encryption of zero, times a ternary polynomial, plus noise, for each block.

    The noise is one uniform byte: wider than the client's, and far below the reply's rounding.
    """
    noise = jnp.stack([bits & 0xFF, bits >> 8 & 0xFF]).astype(jnp.int64) - 128
    return ring.times_ternary(zero[:, None], ring.ternary(bits)[None]) + noise


def _answer_group(
    packing: Packing,
    shard: Table,
    ciphertexts: Array,
    key: Array,
    label: Array,
    noise: Array | None,
) -> tuple[Array, Array]:
    """One shard's masks and bodies for one group. `label` numbers the pair."""
    blocks = ceil_div(len(shard.rows), packing.block)
    stored = shard.spectrum is not None and packing.stride == 1
    length = blocks if stored else tile_blocks(packing, blocks)
    tiles = ceil_div(blocks, length)
    matrices = _as_matrices(ciphertexts[:, :-1], packing.stride)

    def answer_tile(tile: Array) -> tuple[Array, Array]:
        rows, exponents = (
            take_blocks(each, packing, tile * length, length)
            for each in (shard.rows, shard.exponents)
        )
        spectrum = shard.spectrum if stored else transform_blocks(rows, exponents, packing)
        assert spectrum is not None
        bits = stream(key, Use.BITS, KEY_WORDS + length * ring.DEGREE, label * tiles + tile)
        # Added as integers: inside the FFT, its rounding would let the records show through.
        zeros = _fresh_zeros(ciphertexts[:, -1], bits[KEY_WORDS:].reshape(length, ring.DEGREE))
        masks, bodies = _multiply(matrices, spectrum, packing.stride) + zeros
        scores = packing.scores(bodies)
        if noise is not None:
            draws = jax.random.normal(key_from_words(bits[:KEY_WORDS]), scores.shape, jnp.float64)
            scales = power_of_two(RECORD_BITS - exponents.astype(jnp.int32), jnp.float64)
            scores += jnp.round(draws * (noise * scales)[None]).astype(jnp.int64)
        return ring.top_bits(masks), ring.top_bits(scores)

    masks, bodies = lax.map(answer_tile, jnp.arange(tiles))
    bodies = bodies.swapaxes(0, 1).reshape(packing.stride, -1)
    return masks.reshape(-1, ring.DEGREE)[:blocks], bodies[:, : len(shard.rows)]


@jax.jit
def _answer(
    key: Array, table: Table, splinters: LatticeSplinters, noise: Array | None
) -> LatticeReply:
    packing = table.layout.packing(splinters.queries)
    axes = table.sharding and table.sharding.mesh.axis_names
    request = jax.tree.leaves((splinters, table.digest, noise))
    bound = jax.random.key_data(bind_key(key, f"answer {table.layout} {packing}", *request))

    def of_shard(rows: Array, exponents: Array, spectrum: Array, shared: tuple) -> tuple:
        key, seed, bodies, noise = shared
        shard = Table(rows, exponents, spectrum, None, table.layout, None)
        first_label = packing.groups * lax.axis_index(axes) if axes else 0

        def of_group(indexed: tuple[Array, Array]) -> tuple[Array, Array]:
            group, bodies = indexed
            masks = uniform_polynomials(seed, group, len(bodies))
            ciphertexts = jnp.stack([masks, ring.unpack(bodies)])
            return _answer_group(packing, shard, ciphertexts, key, first_label + group, noise)

        masks, scores = lax.map(of_group, (jnp.arange(packing.groups), bodies))
        answers = masks, scores.reshape(-1, len(rows))
        return lax.all_gather(answers, axes, axis=1, tiled=True) if axes else answers

    masks, bodies = ring.wide(
        table.on_each_shard(of_shard, PartitionSpec()),
        *(table.rows, table.exponents, table.spectrum),
        (bound, splinters.seed, splinters.bodies, noise),
    )
    masks, bodies = masks[:, : packing.blocks], bodies[: packing.queries, : packing.count]
    return LatticeReply(masks, bodies, receipt(splinters.seed, masks))


def answer(
    key: Array, table: Table, splinters: LatticeSplinters, noise: Float[Array, ""] | None = None
) -> LatticeReply:
    """The reply to `splinters`, whose randomness is bound to `key`, the request and the table.

    `noise` is the deviation of Gaussian noise on each product of an integer query with a row.
    """
    table.layout.check(splinters)
    if table.spectrum is not None and table.spectrum.dtype != jnp.float64:
        raise TypeError(
            "This table's float64 spectrum was narrowed, as happens when it passes through NumPy "
            "with x64 off. Build it again from its records."
        )
    return _answer(require_secret_key(key), table, splinters, noise)
