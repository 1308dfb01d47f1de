"""Real queries and records as the integers that the ring multiplies, and scores from products."""

import dataclasses
import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int, UInt32

from splinterjax.core.checks import raise_if
from splinterjax.core.gradients import refuse_gradient
from splinterjax.core.pytrees import pytree, static
from splinterjax.kernels.meshes import jit_on_any_mesh
from splinterjax.schemes.database import DatabaseInfo
from splinterjax.schemes.lattice import ring
from splinterjax.schemes.lattice.client import decrypt, encrypt, is_stray
from splinterjax.schemes.lattice.messages import LatticeReply, LatticeSplinters, Layout
from splinterjax.schemes.lattice.table import RECORD_BITS, power_of_two
from splinterjax.schemes.messages import (
    require_like,
)
from splinterjax.schemes.metrics import split_norms
from splinterjax.schemes.protocol import Secret

# A product of two norms stays below q / 2, with a sixty-fourth to spare for rounding and noise.
QUERY_NORM = 2.0 ** (ring.MODULUS_BITS - 1 - RECORD_BITS) * 63 / 64
NOISE_HEADROOM = 8
# The last bit of a reply word, as a fraction of ‖query‖ × 2^exponent.
_UNIT = 2.0 ** (ring.MODULUS_BITS - ring.REPLY_BITS - RECORD_BITS) / QUERY_NORM
# The exponent of a zero record. Its power of two is zero, and so are its scores.
_ZERO_EXPONENT = -(2**14)
# That of a record that is not finite, which cannot raise under jit. Its scores are NaN.
BAD_EXPONENT = 2**14
_SMALLEST_EXPONENT = -1000

_L2 = tuple[Any, Any] | None


@jax.jit
def record_exponents(rows: Float[Array, "count dim"], noise: Array | float) -> Array:
    """For each row, the least power of two that bounds its norm plus headroom for the noise."""
    largest, rest = split_norms(lax.stop_gradient(rows), noise)
    fraction, exponents = jnp.frexp(largest)
    # The slack gives rows of norm 1 the same exponent however their last bits fall.
    exponents += jnp.frexp(fraction * (rest + NOISE_HEADROOM * noise / largest) * 0.999)[1]
    exponents = jnp.maximum(exponents, _SMALLEST_EXPONENT)
    exponents = jnp.where(largest > 0, exponents, _ZERO_EXPONENT)
    return jnp.where(jnp.isfinite(rest), exponents, BAD_EXPONENT).astype(jnp.int16)


@jax.jit
def noise_deviations(noise: Array, exponents: Int[Array, " count"]) -> Float[Array, " count"]:
    """`noise` × ‖query‖, in the units of each record's reply words."""
    return noise * power_of_two(-exponents, noise.dtype) / _UNIT


@pytree
class LatticeSecret(Secret):
    """The ring's secret s, and the norms that were divided out of the queries."""

    coefficients: Int[Array, "*batch n"]
    seed: UInt32[Array, "*batch 8"]
    norms: tuple[Array, Array]
    exponents: Int[Array, "*batch count"]
    squared_norms: Float[Array, "*batch queries"] | None
    offsets: Float[Array, "*batch count"] | None
    layout: Layout = static()
    query_shape: tuple[int, ...] = static()

    def unsplint(self, reply: LatticeReply) -> Array:
        """The scores."""
        require_like(reply, self.layout.reply_like(math.prod(self.query_shape)), "reply")
        scores, stray = _scores(self, reply)
        raise_if(stray, "`reply` answers other splinters than this secret's.")
        return scores


@jit_on_any_mesh
def _scores(secret: LatticeSecret, reply: LatticeReply) -> tuple[Array, Array]:
    largest, rest = secret.norms
    stray = is_stray(secret.seed, reply)
    fraction, exponents = jnp.frexp(largest)
    factors = jnp.where(stray, jnp.nan, _UNIT * fraction * rest)
    exponents = exponents[:, None] + secret.exponents[None]
    scores = decrypt(secret.layout, secret.coefficients, reply) * factors[:, None]
    for half in (exponents >> 1, exponents - (exponents >> 1)):
        scores *= power_of_two(half, scores.dtype)
    scores = jnp.where(secret.exponents[None] == BAD_EXPONENT, jnp.nan, scores)
    if secret.squared_norms is not None and secret.offsets is not None:
        scores = jnp.minimum(2 * scores - secret.squared_norms[:, None] - secret.offsets[None], 0)
    return scores.reshape(*secret.query_shape, secret.layout.count), stray


@partial(jit_on_any_mesh, static_argnames="layout")
def _splint(
    key: Array, queries: Array, exponents: Array, l2: _L2, *, layout: Layout
) -> tuple[LatticeSplinters, LatticeSecret, Array]:
    rows = queries.reshape(-1, queries.shape[-1])
    squared_norms = offsets = None
    if l2 is not None:
        radius, offsets = l2
        squared_norms = jnp.sum(rows**2, axis=1)
        rows = jnp.column_stack([rows, jnp.full(len(rows), radius, rows.dtype)])
    largest, rest = split_norms(rows)
    # A zero or non-finite query is sent as zeros, and the secret restores its 0 or NaN.
    scaled = rows / largest[:, None] * (QUERY_NORM / rest)[:, None]
    finite = jnp.isfinite(rest)
    usable = finite & (largest > 0)
    integers = jnp.round(jnp.where(usable[:, None], scaled, 0)).astype(jnp.int32)
    norms = largest, jnp.where(finite, rest, jnp.nan)
    splinters, coefficients = encrypt(key, layout, integers, largest)
    shape = queries.shape[:-1]
    secret = LatticeSecret(
        coefficients, splinters.seed, norms, exponents, squared_norms, offsets, layout, shape
    )
    return splinters, secret, ~finite.reshape(shape or 1)


def splint_rows(
    key: Array, queries: Array, layout: Layout, exponents: Array, l2: _L2 = None
) -> tuple[LatticeSplinters, LatticeSecret]:
    """Splint float queries against one table. `l2` is that metric's radius and offsets."""
    queries = refuse_gradient(
        queries,
        "Lattice splinters round the queries, which has no gradient. Differentiate "
        "inner_products, once and in reverse mode, on a Database made with gradients=True.",
    )
    splinters, secret, bad = _splint(key, queries, exponents, l2, layout=layout)
    name = "Cotangent" if layout.operation == "gradients" else "Query"
    raise_if(bad, name + " {index} holds NaN or infinity.")
    return splinters, secret


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Lattice:
    """Ring-LWE splinters, the default: the server sees only sizes, and the client only scores.

    Scores are within 3e-5 of ‖x‖‖y‖. There is nothing to choose: the parameters are fixed, and
    the packing follows from the sizes.

    >>> database = sj.Database.from_records([[1.0, 2.0], [3.0, 4.0]])
    >>> splinters, secret = sj.splint(sj.secret_key(), [1, 1], database.info, scheme=sj.Lattice())
    >>> reply = sj.respond(sj.secret_key(), database, splinters)
    >>> print(sj.unsplint(secret, reply).round(2))
    [3. 7.]
    """

    def splint(
        self, key: Array, queries: Array, info: DatabaseInfo
    ) -> tuple[LatticeSplinters, LatticeSecret]:
        """Split float queries that are oriented for the metric."""
        l2 = (info.radius, info.offsets) if info.metric == "l2" else None
        return splint_rows(key, queries, info.layout("scores"), info.exponents, l2)
