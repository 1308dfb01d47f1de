"""The client's cryptography: encrypting integer queries, and decrypting the reply."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Int, UInt32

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
from splinterjax.schemes.lattice.packing import Packing


def encrypt(
    key: Array, label: str, packing: Packing, integers: Int[Array, "queries dim"], *also: Array
) -> tuple[UInt32[Array, " 8"], UInt32[Array, "queries chunks packed"], Int[Array, "queries n"]]:
    """The seed of every a, the bodies a·s + e + `integers`, and each query's own secret s.

    All randomness is bound to the integers and to `also`, so no two messages share any. It runs
    inside `in_float64`.
    """
    integers = evaluated_once(integers)
    bound = bind_key(key, f"lattice {label} {packing.dim} {packing.width}", integers, *also)
    queries, per_query = packing.queries, packing.chunks + 1
    numbers = jnp.arange(1 + queries + queries * per_query, dtype=jnp.int32)
    words = ring.random_words(jax.random.key_data(bound), numbers)
    seed = words[0, :KEY_WORDS]
    secrets = ring.ternary(words[1 : 1 + queries, : ring.DEGREE], width=30)
    masks, spectra = ring.random_words(seed, numbers[:per_query]), to_spectrum(secrets)

    def bodies(numbers: Array, chunks: Array) -> Array:
        query, chunk = jnp.divmod(numbers, per_query)
        products = times_ternary(ring.unpack(masks[chunk]), spectra[query])
        errors = ring.binomial_noise(words[1 + queries + numbers])
        return ring.pack(products + errors + packing.query_polynomials(chunks))

    chunks = packing.query_chunks(integers)
    packed = map_polynomials(bodies, numbers[: len(chunks)], chunks, degree=ring.DEGREE)
    return seed, packed.reshape(queries, per_query, ring.PACKED_WORDS), secrets


def phases(
    secrets: Int[Array, "queries n"],
    masks: UInt32[Array, "blocks n"],
    bodies: UInt32[Array, "queries count"],
    *,
    packing: Packing,
) -> Int[Array, "queries count"]:
    """b′ − a′·s as int32: each product over 2^16, plus noise. It runs inside `in_float64`."""

    def products(times: Callable[[Array], Array], masks: Array) -> Array:
        return times(to_spectrum(lax.bitcast_convert_type(masks, jnp.int32))).astype(jnp.uint32)

    masked = map_products(products, secrets, packing.width, masks)
    return lax.bitcast_convert_type(bodies - packing.by_query(masked), jnp.int32)
