"""The client's cryptography: encrypting integer queries, and decrypting the reply."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int, UInt32

from splinterjax.keys import bind_key
from splinterjax.keys.secret import KEY_WORDS, Use, stream
from splinterjax.schemes.lattice import ring
from splinterjax.schemes.lattice.messages import LatticeReply, LatticeSplinters, Layout


def uniform_polynomials(seed: UInt32[Array, " 8"], group: Array, count: int) -> Array:
    """One group's `count` uniform ring elements, from a ChaCha20 stream of its own."""
    bits = stream(seed, Use.BITS, count * ring.PACKED_WORDS, group)
    return ring.unpack(bits.reshape(count, ring.PACKED_WORDS))


def encrypt(
    key: Array, layout: Layout, integers: Int[Array, "queries dim"], *also: Array, shift: int = 0
) -> tuple[LatticeSplinters, Int[Array, " n"]]:
    """Splinters of `integers` times 2^shift, and the ternary secret s.

    All randomness is bound to the integers and to `also`, so no two messages share any.
    """
    packing = layout.packing(len(integers))
    # One evaluation for both uses: fused copies of the caller's rounding could differ.
    integers = lax.optimization_barrier(integers)
    bound = bind_key(key, f"lattice {layout.operation} {packing} {shift}", integers, *also)
    bits = jax.random.bits(bound, (2 * KEY_WORDS + ring.DEGREE,), jnp.uint32)
    # The first seed is sent, and gives a. The second is kept, and gives e.
    seeds, secret = bits[: 2 * KEY_WORDS].reshape(2, KEY_WORDS), ring.ternary(bits[2 * KEY_WORDS :])

    def encrypt_groups(seeds: Array, secret: Array, groups: Array) -> Array:
        def encrypt_group(indexed: tuple[Array, Array]) -> Array:
            index, group = indexed
            message = packing.query_polynomials(group).astype(jnp.int64) << shift
            masks, coins = jax.vmap(lambda s: uniform_polynomials(s, index, len(message)))(seeds)
            noise = ring.binomial_noise(coins)
            return ring.pack(ring.times_ternary(masks, secret[None]) + noise + message)

        return lax.map(encrypt_group, (jnp.arange(packing.groups), groups))

    bodies = ring.wide(encrypt_groups, seeds, secret, packing.group_queries(integers))
    splinters = LatticeSplinters(
        seeds[0], bodies, layout.operation, layout.count, layout.dim, packing.queries
    )
    return splinters, secret


def decrypt(layout: Layout, secret: Int[Array, " n"], reply: LatticeReply) -> Array:
    """b′ − a′·s as int32: every query's product with every record, over 2^16, plus noise."""
    packing = layout.packing(len(reply.bodies))

    def products(secret: Array, masks: Array) -> Array:
        def of_group(masks: Array) -> Array:
            product = ring.times_ternary(masks.astype(jnp.int64), secret[None], ring.REPLY_BITS)
            return packing.scores(product.astype(jnp.uint32))[:, : layout.count]

        return lax.map(of_group, masks)

    masked = ring.wide(products, secret, reply.masks).reshape(-1, layout.count)
    return lax.bitcast_convert_type(reply.bodies - masked[: packing.queries], jnp.int32)


def receipt(seed: UInt32[Array, " 8"], masks: UInt32[Array, "groups blocks n"]) -> Array:
    """Two words that tie a reply to its splinters."""
    return seed[:2] + masks[:, 0, :2].sum(axis=0, dtype=jnp.uint32)


def is_stray(seed: UInt32[Array, " 8"], reply: LatticeReply) -> Bool[Array, ""]:
    """Whether `reply` answers other splinters than those of this seed."""
    return jnp.any(reply.receipt != receipt(seed, reply.masks))
