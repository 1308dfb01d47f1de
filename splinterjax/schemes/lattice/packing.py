"""Where each coordinate, record and score lies among a polynomial's coefficients.

A query is cut into chunks of `width` coordinates, and each chunk is one polynomial. A record
polynomial holds the same chunk of every record in a block. Once their products are summed over the
chunks, every `width`-th coefficient is a score.
"""

import dataclasses
import functools

import jax.numpy as jnp
from jax import Array
from jaxtyping import Shaped

from splinterjax.core.numerics import ceil_div
from splinterjax.kernels.runtime.padding import padded_size
from splinterjax.schemes.lattice.ring import DEGREE, PACKED_WORDS

WIDTHS = [2**exponent for exponent in range(DEGREE.bit_length())]
# A batch's own packing costs the server a new transform of every record, which a few do not repay.
SMALLEST_BATCH = 8
# Padding may waste this many products of one query with one value, or this many stored values.
_SPARE_PRODUCTS, _SPARE_VALUES = 2**27, 2**18
# Beyond this many rows, it also adds less than half to a table.
_SPARE_ROWS = 256


def padded_count(count: int, dim: int) -> int:
    """The number of records for which programs are compiled, so that adding seldom recompiles."""
    spare = min(_SPARE_VALUES // (dim + 64), max(count // 2, _SPARE_ROWS))
    return padded_size(count, spare, finest=16)


def padded_queries(count: int, dim: int, queries: int) -> int:
    """The number of queries for which programs are compiled. Padding is never sent or charged."""
    return padded_size(queries, _SPARE_PRODUCTS // (padded_count(count, dim) * dim), finest=4)


@dataclasses.dataclass(frozen=True)
class Packing:
    """The arrangement of a batch of `queries` against `count` records of dimension `dim`."""

    count: int
    dim: int
    queries: int
    width: int

    @property
    def chunks(self) -> int:
        """How many polynomials carry one query."""
        return ceil_div(self.dim, self.width)

    @property
    def block(self) -> int:
        """How many records share a polynomial."""
        return DEGREE // self.width

    @property
    def blocks(self) -> int:
        """How many masks the reply holds. They serve all the queries."""
        return ceil_div(self.count, self.block) if self.queries else 0

    @property
    def words(self) -> int:
        """The 32-bit words that move in both directions."""
        sent = self.queries * (self.chunks + 1) * PACKED_WORDS
        return sent + self.blocks * DEGREE + self.queries * self.count

    def query_chunks(self, queries: Shaped[Array, "queries dim"]) -> Shaped[Array, "rows width"]:
        """Each polynomial's coordinates. Every query ends with a chunk of zeros."""
        columns = (self.chunks + 1) * self.width
        return jnp.pad(queries, ((0, 0), (0, columns - self.dim))).reshape(-1, self.width)

    def query_polynomials(self, chunks: Shaped[Array, "rows width"]) -> Shaped[Array, "rows n"]:
        """Coordinate k at X^−k, which wraps around with a change of sign."""
        zeros = jnp.zeros((len(chunks), DEGREE - self.width), chunks.dtype)
        return jnp.hstack([chunks[:, :1], zeros, -chunks[:, :0:-1]])

    def record_polynomials(self, blocks: Shaped[Array, "blocks block dim"]) -> Array:
        """Blocks of records as coefficients, of shape (blocks, chunks, N)."""
        padded = jnp.pad(blocks, ((0, 0), (0, 0), (0, self.chunks * self.width - self.dim)))
        by_chunk = padded.reshape(len(blocks), self.block, self.chunks, self.width).swapaxes(1, 2)
        return by_chunk.reshape(len(blocks), self.chunks, DEGREE)

    def by_query(self, scores: Shaped[Array, "blocks queries block"]) -> Array:
        """Every block's scores as (queries, count)."""
        return scores.swapaxes(0, 1).reshape(scores.shape[1], -1)[:, : self.count]


@functools.lru_cache(maxsize=4096)
def choose_packing(count: int, dim: int, queries: int = 1) -> Packing:
    """The packing that moves the fewest bytes. It depends on these sizes alone."""

    def best_width(queries: int, least: int) -> int:
        widths = [width for width in WIDTHS if width >= least]
        return min(widths, key=lambda width: Packing(count, dim, queries, width).words)

    width = best_width(1, 1)
    if queries >= SMALLEST_BATCH:
        # Blocks no longer than a single query's divide its blocks, and gather no more noise.
        width = best_width(padded_queries(count, dim, queries), width)
    return Packing(count, dim, queries, width)
