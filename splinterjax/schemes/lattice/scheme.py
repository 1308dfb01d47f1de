"""The client's two steps with lattice splinters: from queries to splinters, and on to scores."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Int, UInt32

from splinterjax.core.arrays import float_type
from splinterjax.core.checks import is_concrete, raise_if, refuse_gradient
from splinterjax.core.pytrees import pytree, static
from splinterjax.kernels.crypto.ring import map_rows
from splinterjax.kernels.runtime.float64 import (
    float64_program,
    from_bits,
    keep_digits,
    to_bits,
    widen,
)
from splinterjax.kernels.runtime.padding import as_result, fits_on_host, resize, resize_rows
from splinterjax.schemes.database import OUTDATED, DatabaseInfo, RowFacts, by_index, require_queries
from splinterjax.schemes.lattice import ring
from splinterjax.schemes.lattice.client import encrypt, phases
from splinterjax.schemes.lattice.encoding import CERTAIN, NOT_FINITE, Encoding, error_deviation
from splinterjax.schemes.lattice.messages import (
    LatticeLayout,
    LatticeReply,
    LatticeSplinters,
    labels_checksum,
    words_checksum,
)
from splinterjax.schemes.lattice.packing import Packing, padded_count, padded_queries
from splinterjax.schemes.messages import require_like
from splinterjax.schemes.metrics import within_range
from splinterjax.schemes.protocol import Secret

NO_QUERY_GRADIENT = (
    "Lattice splinters round the queries, which has no gradient. Differentiate inner_products, "
    "once and in reverse mode, on a Database made with gradients=True."
)
# Ranking more than was asked lets one program serve several k.
_FEWEST_RANKED = 16


class _Kept(NamedTuple):
    """What one call's encryption leaves with the client. `sizes` are `Encoding.queries`' bits."""

    secrets: Int[Array, "*batch slots n"]
    seed: UInt32[Array, "*batch 8"]
    sizes: UInt32[Array, "*batch queries 2 2"]


@float64_program
def _splint(
    key: Array, queries: Array, encoding: Encoding, also: Any, *, label: str, packing: Packing
) -> tuple[Array, _Kept]:
    rows = widen(queries)
    integers, sizes = encoding.queries(rows)
    # The integers alone would show whether two queries fall together under a server's `info`.
    bound = jax.tree.leaves((rows, encoding, also))
    label = f"{label} {encoding.metric} {encoding.passes}"
    seed, bodies, secrets = encrypt(key, label, packing, integers, *bound)
    return bodies, _Kept(secrets, seed, to_bits(sizes))


def _rank(
    scores: Array, errors: Any, k: int, dtype: Any, is_fine: bool
) -> tuple[Array, Array, Array]:
    """The best `k` indices, their scores, and whether each may belong one place up or down."""
    scores = jnp.pad(scores, ((0, 0), (0, max(k - scores.shape[1], 0))), constant_values=-jnp.inf)
    # Measured from the best, scores that need several passes keep their order in the result's type.
    keys = scores - scores.max(axis=1, keepdims=True) if is_fine else scores
    indices = lax.top_k(keys.astype(dtype), k)[1]
    best = jnp.take_along_axis(scores, indices, axis=1)
    margins = errors(indices)
    is_close = best[:, :-1] - best[:, 1:] <= jnp.hypot(margins[:, :-1], margins[:, 1:])
    ties = jnp.pad(is_close, ((0, 0), (0, 1))) | jnp.pad(is_close, ((0, 0), (1, 0)))
    return indices, best, ties


@float64_program
def _unsplint(
    kept: _Kept,
    reply: LatticeReply,
    encoding: Encoding,
    facts: RowFacts,
    deviation: Array,
    *,
    packing: Packing,
    dtype: Any,
    k: int | None,
) -> tuple[Any, Array]:
    exponents, offsets, indices = facts
    is_present = reply.bodies[0] != 0
    labels = jnp.where(is_present, encoding.labels(exponents, offsets), 0)
    of_all, of_labels = reply.receipt
    is_damaged = of_all != kept.seed[0] + words_checksum(reply.masks, reply.bodies) + of_labels
    faults = jnp.stack([is_damaged, of_labels != labels_checksum(labels)])
    sizes = jnp.where(faults.any(), jnp.nan, from_bits(kept.sizes))
    signs = jnp.where(reply.bodies[:1] & 1 == 1, -1.0, 1.0)

    def finish(words: Array, sizes: Array) -> Any:
        scores = encoding.scores(encoding.unwrap(words) * signs, sizes, exponents, offsets)
        is_spoiled = jnp.isnan(sizes[:, :1])
        scores = jnp.where(is_present[None] | is_spoiled, scores, -jnp.inf)
        if k is None:
            return within_range(scores, encoding.metric).astype(dtype)

        def errors(rows: Array) -> Array:
            added = encoding.noise * sizes[:, :1] * (2 if encoding.metric == "l2" else 1)
            own = deviation.astype(jnp.float64) * encoding.units(sizes, exponents[rows])
            return CERTAIN * jnp.hypot(own, added)

        rows, best, ties = _rank(scores, errors, k, dtype, encoding.passes > 1)
        is_spoiled |= (exponents == NOT_FINITE).any()
        best = jnp.where(is_spoiled, jnp.nan, within_range(best, encoding.metric))
        found = rows if indices is None else indices[rows]
        return jnp.where(best > -jnp.inf, found, -1), best.astype(dtype), ties

    words = phases(kept.secrets, reply.masks, reply.bodies, packing=packing)
    words = words.reshape(len(sizes), encoding.passes, -1)
    return map_rows(finish, words, sizes, row_bytes=8 * packing.count), faults


@pytree
class LatticeSecret(Secret):
    """The ring's secrets s, and what turns the decrypted products into `count` scores a query."""

    kept: _Kept
    encoding: Encoding
    facts: RowFacts
    layout: LatticeLayout = static()
    count: int = static()
    query_shape: tuple[int, ...] = static()
    dtype: Any = static()

    def unsplint(self, reply: LatticeReply) -> Array:
        """The scores."""
        scores = self._cut(self._open(reply, None), self.layout.count)
        return by_index(scores, self.facts.indices, self.count, -np.inf)

    def best(self, reply: LatticeReply, k: int) -> tuple[Array, Array, Array]:
        """The `k` best indices, their scores, and which of them noise may have put out of order."""
        ranked = max(1 << k.bit_length(), _FEWEST_RANKED)
        indices, scores, ties = (self._cut(each, k) for each in self._open(reply, ranked))
        return indices, scores, ties

    def _cut(self, results: Array, columns: int) -> Array:
        cut = resize([results], (math.prod(self.query_shape), columns))
        return as_result(cut, (*self.query_shape, columns))

    def _open(self, reply: LatticeReply, k: int | None) -> Any:
        layout, encoding = self.layout, self.encoding
        asked = layout.packing(math.prod(self.query_shape) * encoding.passes)
        require_like(reply, layout.reply_like(asked.queries), "reply")
        count = padded_count(layout.count, layout.dim) if is_concrete(reply) else layout.count
        packing = dataclasses.replace(asked, count=count, queries=len(self.kept.secrets))
        masks = resize([reply.masks], (packing.blocks, ring.DEGREE))
        bodies = resize([reply.bodies], (packing.queries, count))
        results, faults = _unsplint(
            self.kept,
            LatticeReply(masks, bodies, reply.receipt),
            encoding,
            resize_rows([self.facts], count),
            np.float32(error_deviation(asked)),
            packing=packing,
            dtype=self.dtype,
            k=k,
        )
        if is_concrete(faults):
            is_damaged, is_outdated = np.asarray(faults)
            raise_if(
                is_damaged, "`reply` is damaged, or answers other splinters than this secret's."
            )
            raise_if(is_outdated, OUTDATED)
        return results


def splint_vectors(
    key: Array, queries: Any, info: DatabaseInfo, operation: str, *also: Array
) -> tuple[LatticeSplinters, LatticeSecret]:
    """Splint queries or cotangents against one table. The key is bound to the rows of `also` too.

    One that is not finite is sent as zeros. A cotangent follows from a reply, so refusing it would
    show the server what that reply gave.
    """
    layout, (encoding, facts) = info.layout(operation), info.published(operation)
    queries, also = refuse_gradient((queries, also), NO_QUERY_GRADIENT)
    shape, dtype = queries.shape[:-1], float_type(queries)
    count = room = math.prod(shape)
    if fits_on_host(queries):
        queries = np.array(queries, np.float64)
        room = padded_queries(layout.count, layout.dim, count)
    rows = keep_digits(queries.reshape(count, queries.shape[-1]))
    rows, also = resize_rows([(rows, also)], max(room, 1))
    like = layout.splinters_like(count * encoding.passes)
    # Without the count, a program serves a table as it grows.
    packing = dataclasses.replace(
        layout.packing(like.queries), count=0, queries=len(rows) * encoding.passes
    )
    bound = np.array([layout.count, count], np.int32), also
    bodies, kept = _splint(key, rows, encoding, bound, label=operation, packing=packing)
    sent = as_result(resize([bodies], like.bodies.shape))
    results = info.count if operation == "scores" else info.dim
    secret = LatticeSecret(kept, encoding, facts, layout, results, shape, dtype)
    return dataclasses.replace(like, seed=kept.seed, bodies=sent), secret


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Lattice:
    """Ring-LWE splinters, the default: the server sees only sizes, and the client only scores.

    Scores are within 3e-5 of ‖x‖‖y‖, and far closer where the records need it. There is nothing to
    choose: the parameters are fixed, and the packing follows from the sizes.

    >>> database = sj.Database.from_records([[1.0, 2.0], [3.0, 4.0]])
    >>> splinters, secret = sj.splint(sj.secret_key(), [1, 1], database.info, scheme=sj.Lattice())
    >>> reply = sj.respond(sj.secret_key(), database, splinters)
    >>> print(sj.unsplint(secret, reply).round(2))
    [3. 7.]
    """

    def splint(
        self, key: Array, queries: Any, info: DatabaseInfo
    ) -> tuple[LatticeSplinters, LatticeSecret]:
        """Split queries as the user gave them, since centring needs all of their digits.

        Args:
            key: A `secret_key`.
            queries: The private vectors, of shape (..., dim).
            info: The server's `info`.

        Returns:
            The splinters to send, and the secret to keep.
        """
        return splint_vectors(key, require_queries(queries, info), info, "scores")
