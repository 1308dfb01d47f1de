"""Real-valued splinters: plain vectors, of which a secret combination is the query."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from splinterjax.core.arrays import einsum, matmul
from splinterjax.core.checks import is_concrete
from splinterjax.core.pytrees import pytree, static
from splinterjax.kernels.runtime.padding import padded_size, resize
from splinterjax.schemes.messages import SMALL_SLOTS, ContentError, Message, Request, zeros_like
from splinterjax.schemes.protocol import Secret

_TILE = 256


@pytree
class VectorSplinters(Request):
    """Vectors that the server multiplies by its records in the clear.

    `generation` says which arrangement of the table's rows the client knows.
    """

    vectors: Float[Array, "*sets splinters dim"]
    generation: int = static(default=0)

    operation = "vectors"
    slots_per_query = SMALL_SLOTS

    @property
    def slots(self) -> int:
        """How many vectors there are."""
        return math.prod(self.vectors.shape[:-1])

    def answer_padded(self, respond: Callable[[Any], Any], expected: Any) -> "VectorReply":
        """Answer a tile of vectors at a time, in their own float type."""
        reply = zeros_like(expected)
        vectors = self.vectors.reshape(-1, self.vectors.shape[-1])
        products = reply.products.reshape(len(vectors), reply.products.shape[-1])
        with jax.enable_x64(vectors.dtype == np.float64):
            for start in range(0, max(len(vectors), 1), _TILE):
                rows = slice(start, start + _TILE)
                length = padded_size(max(len(vectors[rows]), _TILE // 8), spare=_TILE, finest=1)
                tile = resize([vectors[rows]], (length, vectors.shape[1]))
                padded = respond(VectorSplinters(tile, self.generation))
                products[rows] = np.asarray(padded.products)[: len(vectors[rows])]
        if reply.squared_norms is not None:
            reply.squared_norms[...] = padded.squared_norms
        return reply


@pytree
class VectorReply(Message):
    """Every splinter's product with every record, and for "l2" the records' squared norms."""

    products: Float[Array, "*sets splinters records"]
    squared_norms: Float[Array, "*sets records"] | None = None


@pytree
class VectorSecret(Secret):
    """The coefficients that turn splinters into queries, and how far rounding can move them."""

    coefficients: Float[Array, "*sets queries splinters"]
    relative_error: Float[Array, "*sets queries"]
    squared_norms: Float[Array, "*sets queries"] | None
    query_shape: tuple[int, ...] = static()
    max_error: float = static()

    def unsplint(self, reply: VectorReply) -> Array:
        """The scores, or an error if rounding may have spoiled them."""
        if not isinstance(reply, VectorReply):
            raise TypeError(f"`reply` must answer these splinters, not be {type(reply).__name__}.")
        if reply.products.shape[-2] != self.coefficients.shape[-1]:
            raise ValueError(
                f"`reply` answers {reply.products.shape[-2]} splinters, "
                f"but {self.coefficients.shape[-1]} were sent."
            )
        scores, spoiled = _combine(self, reply)
        if is_concrete(spoiled) and spoiled.any():
            error = ContentError(
                f"Rounding could move the scores of query {{query}} by over {self.max_error:g} of "
                "‖x‖‖y‖, since it is too unlike the splinters. Use splinters that are near its "
                "size and spread in every direction, such as random_mixture's, or float64."
            )
            error.query = int(np.argmax(spoiled))
            raise error
        return scores


def rounding_error(queries: Array, coefficients: Array, vectors: Array) -> Array:
    """How far scores may be from the truth, as a share of ‖x‖‖y‖, for each row of `queries`."""
    queries, coefficients, vectors = jax.lax.stop_gradient((queries, coefficients, vectors))
    # Dividing by the largest entry first keeps the squares in range.
    largest = jnp.max(jnp.abs(queries), axis=1, keepdims=True)
    queries, coefficients = (
        x / jnp.where(largest > 0, largest, 1) for x in (queries, coefficients)
    )
    missed = jnp.linalg.norm(queries - matmul(coefficients, vectors), axis=1)
    summed = matmul(jnp.abs(coefficients), jnp.linalg.norm(vectors, axis=1))
    error = missed + 2.5 * jnp.finfo(vectors.dtype).eps * summed
    return error / jnp.maximum(jnp.linalg.norm(queries, axis=1), 1)


@jax.jit
def _combine(secret: VectorSecret, reply: VectorReply) -> tuple[Array, Array]:
    scores = matmul(secret.coefficients, reply.products)
    if secret.squared_norms is not None and reply.squared_norms is not None:
        scores = 2 * scores - secret.squared_norms[..., None] - reply.squared_norms[..., None, :]
    spoiled = ~(secret.relative_error <= secret.max_error)
    scores = scores * jnp.where(spoiled, jnp.nan, 1.0)[..., None]
    return scores.reshape(*scores.shape[:-2], *secret.query_shape, scores.shape[-1]), spoiled


@jax.jit(static_argnames="with_norms")
def answer_vectors(records: Array, splinters: VectorSplinters, with_norms: bool) -> VectorReply:
    """The server's step for real-valued splinters."""
    products = einsum("...sp,rp->...sr", splinters.vectors, records)
    if not with_norms:
        return VectorReply(products)
    shape = (*products.shape[:-2], len(records))
    return VectorReply(products, jnp.broadcast_to(jnp.sum(records**2, axis=-1), shape))
