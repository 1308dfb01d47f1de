"""Where each coordinate, record and score lies among a polynomial's coefficients.

A query polynomial interleaves `stride` queries, and holds `width` coordinates of each, backwards.
A record polynomial is in X^stride, and holds those coordinates of one block of records. Summed
over the chunks of coordinates, the first of every `width` coefficients of a product is a score.
"""

import dataclasses
import functools

import jax.numpy as jnp
from jax import Array
from jaxtyping import Shaped

from splinterjax.core.integers import ceil_div
from splinterjax.kernels.runtime.padding import padded_size
from splinterjax.schemes.lattice.noise import to_hide_secret
from splinterjax.schemes.lattice.ring import DEGREE, PACKED_WORDS

_POWERS = [2**exponent for exponent in range(DEGREE.bit_length())]
# A batch's own packing costs the server a new transform of every record, which a few do not repay.
SMALLEST_BATCH = 8
# Bounds the working memory of one group of queries.
_MOST_CHUNKS = 1024
# Queries share a secret only where the noise that this needs is no more than a score has anyway.
_MOST_SHARING_NOISE = 1000
# Padding may waste this many products of one query with one value, or this many stored values.
_SPARE_PRODUCTS, _SPARE_VALUES = 2**27, 2**18


def padded_count(count: int, dim: int) -> int:
    """The number of records for which programs are compiled, so that adding seldom recompiles."""
    return padded_size(count, _SPARE_VALUES // (dim + 64), finest=16)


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
    stride: int

    @property
    def groups(self) -> int:
        """How many sets of interleaved queries there are. Each has a secret of its own."""
        return ceil_div(self.queries, self.stride)

    @property
    def chunks(self) -> int:
        """How many polynomials carry one group."""
        return ceil_div(self.dim, self.width)

    @property
    def block(self) -> int:
        """How many records share a polynomial."""
        return DEGREE // (self.width * self.stride)

    @property
    def blocks(self) -> int:
        """How many masks the reply holds. They serve all the groups."""
        return ceil_div(self.count, self.block) if self.queries else 0

    @property
    def words(self) -> int:
        """The 32-bit words that move in both directions."""
        sent = self.groups * (self.chunks + 1) * PACKED_WORDS
        return sent + self.blocks * DEGREE + self.queries * self.count

    def query_chunks(self, queries: Shaped[Array, "queries dim"]) -> Array:
        """Each polynomial's coordinates, last first. Every group ends with a zero polynomial."""
        rows, columns = self.groups * self.stride, (self.chunks + 1) * self.width
        padded = jnp.pad(queries, ((0, rows - self.queries), (0, columns - self.dim)))
        parts = padded.reshape(self.groups, self.stride, self.chunks + 1, self.width)
        return parts[..., ::-1].transpose(0, 2, 3, 1).reshape(-1, self.width * self.stride)

    def query_polynomials(self, chunks: Shaped[Array, "rows used"]) -> Shaped[Array, "rows n"]:
        """Coordinate k at X^(−k × stride), which wraps around with a change of sign."""
        rest, first = jnp.split(chunks, [chunks.shape[1] - self.stride], axis=1)
        zeros = jnp.zeros((len(chunks), DEGREE - chunks.shape[1]), chunks.dtype)
        return jnp.hstack([first, zeros, -rest])

    def record_polynomials(self, blocks: Shaped[Array, "blocks block dim"]) -> Array:
        """Blocks of records as coefficients, of shape (blocks, chunks, N / stride)."""
        padded = jnp.pad(blocks, ((0, 0), (0, 0), (0, self.chunks * self.width - self.dim)))
        by_chunk = padded.reshape(len(blocks), self.block, self.chunks, self.width).swapaxes(1, 2)
        return by_chunk.reshape(len(blocks), self.chunks, -1)

    def by_query(self, scores: Shaped[Array, "blocks rows block"]) -> Array:
        """Every block's scores as (queries, count)."""
        return scores.swapaxes(0, 1).reshape(scores.shape[1], -1)[: self.queries, : self.count]


@functools.lru_cache(maxsize=4096)
def _single_packing(count: int, dim: int) -> Packing:
    return min((Packing(count, dim, 1, width, 1) for width in _POWERS), key=lambda p: p.words)


@functools.lru_cache(maxsize=4096)
def _batch_packing(count: int, dim: int, queries: int) -> Packing:
    single = _single_packing(count, dim)

    def is_allowed(option: Packing) -> bool:
        noise = to_hide_secret(count, option.block, option.stride) if option.stride > 1 else 0
        return option.chunks <= max(_MOST_CHUNKS, single.chunks) and noise <= _MOST_SHARING_NOISE

    # Blocks no longer than a single query's divide its blocks, and gather no more noise.
    options = [
        Packing(count, dim, queries, width, stride)
        for width in _POWERS
        for stride in _POWERS[:-1]
        if single.width <= width * stride <= DEGREE
    ]
    words = {option: option.words for option in options if is_allowed(option)}
    most = 1.01 * min(words.values())
    # Of those that move nearly the fewest bytes, take the least work: on masks, and on scores.
    return min(
        (option for option in words if words[option] <= most),
        key=lambda option: option.stride * dim + 40 * queries * option.width,
    )


@functools.lru_cache(maxsize=4096)
def choose_packing(count: int, dim: int, queries: int = 1) -> Packing:
    """The packing that moves about the fewest bytes. It depends on these sizes alone."""
    if queries < SMALLEST_BATCH:
        return dataclasses.replace(_single_packing(count, dim), queries=queries)
    shared = _batch_packing(count, dim, padded_queries(count, dim, queries))
    return dataclasses.replace(shared, queries=queries)
