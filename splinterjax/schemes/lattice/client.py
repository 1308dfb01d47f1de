"""The client's cryptography: encrypting integer queries, and decrypting the reply."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int, UInt32

from splinterjax.kernels.tiles import in_tiles, materialise
from splinterjax.keys import bind_key
from splinterjax.keys.secret import KEY_WORDS
from splinterjax.schemes.lattice import ring
from splinterjax.schemes.lattice.messages import LatticeReply, LatticeSplinters, Layout, receipt


def encrypt(
    key: Array, layout: Layout, integers: Int[Array, "queries dim"], *also: Array, shift: int = 0
) -> tuple[LatticeSplinters, Int[Array, " n"]]:
    """Splinters of `integers` times 2^shift, and the ternary secret s.

    All randomness is bound to the integers and to `also`, so no two messages share any.
    """
    packing = layout.packing(len(integers))
    # One evaluation for both uses: fused copies of the caller's rounding could differ.
    integers = materialise(integers)
    bound = bind_key(key, f"lattice {layout.operation} {packing} {shift}", integers, *also)
    bits = jax.random.bits(bound, (2 * KEY_WORDS + ring.DEGREE,), jnp.uint32)
    # The first seed is sent, and gives a. The second is kept, and gives e.
    seeds = bits[: 2 * KEY_WORDS].reshape(2, KEY_WORDS)
    secret = ring.ternary(bits[2 * KEY_WORDS :], width=30)

    def encrypt_all(seeds: Array, secret: Array, messages: Array) -> Array:
        spectrum = ring.to_spectrum(secret[None])

        def tile(start: Array, length: int) -> Array:
            masks, coins = jax.vmap(ring.uniform, (0, None))(seeds, start + jnp.arange(length))
            chunks = lax.dynamic_slice_in_dim(messages, start, length).astype(jnp.int64)
            message = packing.query_polynomials(chunks << shift)
            bodies = ring.times_ternary(masks, spectrum) + ring.binomial_noise(coins) + message
            return ring.pack(bodies)

        return in_tiles(tile, len(messages), ring.tile_polynomials() // 2)

    bodies = ring.wide(encrypt_all, seeds, secret, packing.query_chunks(integers))
    bodies = bodies.reshape(packing.groups, packing.chunks + 1, ring.PACKED_WORDS)
    splinters = LatticeSplinters(
        seeds[0], bodies, layout.operation, layout.count, layout.dim, packing.queries
    )
    return splinters, secret


def decrypt(layout: Layout, secret: Int[Array, " n"], reply: LatticeReply) -> Array:
    """b′ − a′·s as int32: every query's product with every record, over 2^16, plus noise."""
    packing = layout.packing(len(reply.bodies))

    def products(secret: Array, masks: Array) -> Array:
        spectrum = ring.to_spectrum(secret[None])

        def tile(start: Array, length: int) -> Array:
            words = lax.dynamic_slice_in_dim(masks, start, length).astype(jnp.int64)
            spectra = ring.to_spectrum(ring.centred(words, ring.REPLY_BITS))
            return packing.scores(spectra * spectrum).astype(jnp.uint32)

        return in_tiles(tile, len(masks), ring.tile_polynomials())

    masked = ring.wide(products, secret, reply.masks.reshape(-1, ring.DEGREE))
    return lax.bitcast_convert_type(reply.bodies - packing.by_query(masked), jnp.int32)


def is_stray(seed: UInt32[Array, " 8"], reply: LatticeReply) -> Bool[Array, ""]:
    """Whether `reply` answers other splinters than those of this seed."""
    return jnp.any(reply.receipt != receipt(seed, reply.masks))
