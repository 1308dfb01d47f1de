"""The client's cryptography: encrypting integer queries, and decrypting the reply."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int, UInt32

from splinterjax.kernels.crypto.ring import (
    map_polynomials,
    map_products,
    times_ternary,
    to_spectrum,
)
from splinterjax.kernels.runtime.single_evaluation import evaluated_once
from splinterjax.keys import bind_key
from splinterjax.keys.secret import KEY_WORDS
from splinterjax.schemes.lattice import ring
from splinterjax.schemes.lattice.messages import LatticeReply, receipt_for
from splinterjax.schemes.lattice.packing import Packing


def ciphertexts(
    key: Array, label: str, packing: Packing, integers: Int[Array, "queries dim"], *also: Array
) -> tuple[UInt32[Array, "2 8"], UInt32[Array, "groups chunks packed"], Int[Array, "groups n"]]:
    """Two seeds, the bodies a·s + e + `integers`, and each group's s. It runs inside `wide`.

    The first seed is sent, and gives a. The second is for the client's own noise. All randomness
    is bound to the integers and to `also`, so no two messages share any.
    """
    integers = evaluated_once(integers)
    shape = packing.dim, packing.width, packing.stride
    bound = bind_key(key, f"lattice {label} {shape}", integers, *also)
    groups, per_group = packing.groups, packing.chunks + 1
    numbers = jnp.arange(1 + groups + groups * per_group, dtype=jnp.int32)
    words = ring.random_words(jax.random.key_data(bound), numbers)
    seeds = words[0, : 2 * KEY_WORDS].reshape(2, KEY_WORDS)
    secrets = ring.ternary(words[1 : 1 + groups, : ring.DEGREE], width=30)
    masks, spectra = ring.random_words(seeds[0], numbers[:per_group]), to_spectrum(secrets)

    def bodies(numbers: Array, chunks: Array) -> Array:
        group, chunk = jnp.divmod(numbers, per_group)
        products = times_ternary(ring.unpack(masks[chunk]), spectra[group])
        errors = ring.binomial_noise(words[1 + groups + numbers])
        return ring.pack(products + errors + packing.query_polynomials(chunks))

    chunks = packing.query_chunks(integers)
    packed = map_polynomials(bodies, numbers[: len(chunks)], chunks, degree=ring.DEGREE)
    return seeds, packed.reshape(groups, per_group, ring.PACKED_WORDS), secrets


def phases(secrets: Int[Array, "groups n"], reply: LatticeReply, *, packing: Packing) -> Array:
    """b′ − a′·s as int32: each product over 2^16, plus noise. It runs inside `wide`.

    Round that noise away, or drown it, before anyone else can see the result.
    """

    def products(times: Callable[[Array], Array], masks: Array) -> Array:
        return times(to_spectrum(lax.bitcast_convert_type(masks, jnp.int32))).astype(jnp.uint32)

    masked = map_products(products, secrets, packing.width, packing.stride, reply.masks)
    return lax.bitcast_convert_type(reply.bodies - packing.by_query(masked), jnp.int32)


def is_stray(seed: UInt32[Array, " 8"], reply: LatticeReply) -> Bool[Array, ""]:
    """Whether `reply` is damaged, or answers other splinters than those of this seed."""
    words = receipt_for(reply.masks, reply.bodies, jnp.zeros(1, jnp.uint32), first=0, block=1)[0]
    return reply.receipt[0] != seed[0] + words + reply.receipt[1]
