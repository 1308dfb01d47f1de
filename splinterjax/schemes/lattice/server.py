"""The server's cryptography: multiplying ciphertexts by a table, and hiding it in the reply."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import UInt32

from splinterjax.core.checks import is_concrete
from splinterjax.kernels.crypto.ring import (
    drop_bits,
    from_spectrum,
    map_products,
    to_spectrum,
    top_words,
)
from splinterjax.kernels.crypto.ring_table import Products, multiply_table, transform_ciphertexts
from splinterjax.kernels.runtime.batching import in_threads
from splinterjax.kernels.runtime.float64 import float64_program, float64_steps, from_bits
from splinterjax.kernels.runtime.padding import as_result, on_host, resize
from splinterjax.keys import bind_key, require_secret_key
from splinterjax.schemes.lattice import ring
from splinterjax.schemes.lattice.messages import (
    LatticeReply,
    LatticeSplinters,
    labels_checksum,
    words_checksum,
)
from splinterjax.schemes.lattice.packing import SMALLEST_BATCH, Packing, padded_queries
from splinterjax.schemes.lattice.table import Segment, Table, in_blocks, record_polynomials


class _Request(NamedTuple):
    """Splinters as every segment needs them. `sizes` are the numbers of records and queries."""

    operands: tuple[Array, ...]
    zeros: UInt32[Array, "polynomials packed"]
    sizes: Array
    seed: UInt32[Array, " 8"]
    name: UInt32[Array, ""]  # a word of the splinters' seed, which the receipt returns


@float64_program
def _receive(
    key: Array,
    sent: tuple[Array, Array, Array],
    digest: Array,
    *,
    label: str,
    packing: Packing,
    is_stored: bool,
) -> _Request:
    seed, bodies, sizes = sent
    label = f"answer {label} {packing.dim} {packing.width}"
    own_seed = jax.random.key_data(bind_key(key, label, *sent, digest))
    masks = ring.random_words(seed, jnp.arange(packing.chunks + 1, dtype=jnp.int32))
    words = jnp.concatenate([masks[None], bodies])
    operands = transform_ciphertexts(words[:, :-1], ring.unpack, packing.width, is_stored)
    return _Request(operands, words[:, -1], sizes, own_seed, seed[0])


def _fresh_zeros(packing: Packing, request: _Request, numbers: Array) -> Products:
    """For each numbered block, the client's encryptions of zero times a new ternary polynomial.

    Modulo 2^40 the product is exact. With a uniform byte of noise, the mask is then a ring-LWE
    sample with a smaller modulus and wider noise than the client's, so it looks uniform.
    """
    zeros = drop_bits(ring.unpack(request.zeros), ring.MODULUS_BITS - ring.EXACT_BITS)
    mask = to_spectrum(zeros[:1])

    def fresh(times: Callable[[Array], Array], words: Array) -> Products:
        bits = ring.halves(words)
        factors = to_spectrum(ring.ternary(bits, width=8))
        masks = from_spectrum(mask * factors) + (bits >> 8).astype(jnp.int8)
        return top_words(masks, ring.EXACT_BITS), top_words(times(factors), ring.EXACT_BITS)

    words = ring.random_words(request.seed, numbers, ring.DEGREE // 2)
    return map_products(fresh, zeros[1:], packing.width, words)


def _gaussian_noise(seed: Array, first: Array, queries: int, deviations: Array) -> Array:
    """Draws from 52 bits each: float32's few values would leave gaps to read scores through."""
    # The streams of numbers from 0 up belong to the blocks.
    own = ring.random_words(seed, -1 - first[None], len(seed))[0]
    words = ring.random_words(own, jnp.arange(queries, dtype=jnp.int32), 2 * len(deviations))
    high, low = words[:, ::2].astype(jnp.int64), words[:, 1::2].astype(jnp.int64)
    draws = jax.scipy.special.ndtri(((high << 20 | low >> 12) + 0.5) * 2.0**-52)
    return jnp.round(draws * deviations[None]).astype(jnp.int64).astype(jnp.uint32)


@float64_program
def _answer_segment(
    segment: Segment, request: _Request, first: Array, *, packing: Packing
) -> tuple[Array, Array, Array]:
    rows, (count, queries) = segment.rows, request.sizes
    blocks = in_blocks(packing, rows.values, segment.is_negated)
    polynomials = partial(record_polynomials, packing)
    products = multiply_table(
        blocks, polynomials, segment.spectrum, request.operands, packing.width
    )
    numbers = first // packing.block + jnp.arange(packing.blocks, dtype=jnp.int32)
    # Added as integers: inside the FFT, its rounding would let the records show through.
    masks, scores = jax.tree.map(jnp.add, products, _fresh_zeros(packing, request, numbers))
    bodies = packing.by_query(scores)
    if rows.deviations is not None:
        deviations = from_bits(rows.deviations, np.float32)
        bodies += _gaussian_noise(request.seed, first, packing.queries, deviations)
    # A word's last bits hold only noise, so the sign travels there, and the word is never 0.
    bodies = bodies >> 2 << 2 | 2 | segment.is_negated[None]

    # Only what was asked for is answered. The word 0 is kept for that, and for removed records.
    labels = jnp.where(first + jnp.arange(packing.count, dtype=jnp.int32) < count, rows.labels, 0)
    is_asked = jnp.arange(packing.queries, dtype=jnp.int32) < queries
    bodies = jnp.where(is_asked[:, None] & (labels != 0)[None], bodies, 0)
    masks = jnp.where((numbers * packing.block < count)[:, None], masks, 0)
    of_labels, name = labels_checksum(labels, first), request.name * (first == 0)
    of_words = words_checksum(masks, bodies, first, packing.block)
    return masks, bodies, jnp.stack([name + of_words + of_labels, of_labels])


@float64_steps
def _answer(
    key: Array, table: Table, seed: Array, bodies: Array, *, count: int, asked: int, queries: int
) -> LatticeReply:
    layout = dataclasses.replace(table.layout, count=count)
    # Without the count, a program serves the table as it grows.
    packing = dataclasses.replace(layout.packing(asked), count=0, queries=queries)
    is_stored = asked < SMALLEST_BATCH and packing.width == table.layout.packing(1).width
    sizes = np.array([count if asked else 0, asked], np.int32)
    sent = seed, resize([bodies], (packing.queries, *bodies.shape[1:])), sizes
    request = _receive(
        key, sent, table.digest, label=layout.operation, packing=packing, is_stored=is_stored
    )

    def of_segment(segment: Segment, request: _Request, first: int) -> Any:
        own = dataclasses.replace(packing, count=len(segment.rows.labels))
        return _answer_segment(segment, request, np.int32(first), packing=own)

    starts = range(0, count, len(table.segments[0].rows.labels))
    calls = [(table.segments[number], request, first) for number, first in enumerate(starts)]
    masks, scores, receipts = zip(*in_threads(of_segment, calls), strict=True)
    receipt = receipts[0] if len(calls) == 1 else as_result(sum(map(on_host, receipts)))
    like = layout.reply_like(asked)
    masks, scores = resize(masks, like.masks.shape), resize(scores, like.bodies.shape, axis=1)
    return LatticeReply(as_result(masks), as_result(scores), receipt)


def answer(key: Array, table: Table, splinters: LatticeSplinters) -> LatticeReply:
    """The reply to checked splinters. Its randomness is bound to `key`, the request and the table.

    Splinters that were made for fewer rows than the table has now are answered for those rows.
    """
    key, count, asked = require_secret_key(key), splinters.count, splinters.queries
    padded = padded_queries(count, splinters.dim, asked) if is_concrete(splinters) else asked or 1
    return _answer(
        key, table, splinters.seed, splinters.bodies, count=count, asked=asked, queries=padded
    )
