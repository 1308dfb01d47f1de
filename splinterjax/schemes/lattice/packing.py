"""Where each coordinate, record and score lies among a polynomial's coefficients.

A query polynomial interleaves `stride` queries, and holds `width` coordinates of each, backwards.
A record polynomial is in X^stride, and holds those coordinates of one block of records. Summed
over the chunks of coordinates, the first of every `width` coefficients of a product is a score.
"""

import dataclasses
import functools

import jax.numpy as jnp
from jax import Array
from jaxtyping import Complex, Int, Shaped

from splinterjax.core.integers import ceil_div
from splinterjax.schemes.lattice.ring import DEGREE, PACKED_WORDS, from_spectrum

_POWERS = [2**exponent for exponent in range(DEGREE.bit_length())]
# Interleaving costs the server a new transform of every record, which a few queries do not repay.
_SMALLEST_INTERLEAVED_BATCH = 8
# Bounds the working memory of one group of queries.
_MOST_CHUNKS = 1024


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
        """How many sets of interleaved queries there are."""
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
        """How many polynomials answer one group."""
        return ceil_div(self.count, self.block)

    @property
    def words(self) -> int:
        """The 32-bit words that move in both directions."""
        per_group = (self.chunks + 1) * PACKED_WORDS + self.blocks * DEGREE
        return self.groups * per_group + self.queries * self.count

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

    def record_polynomials(self, records: Shaped[Array, "rows dim"]) -> Array:
        """Whole blocks of records as coefficients, of shape (chunks, blocks, N / stride)."""
        padded = jnp.pad(records, ((0, 0), (0, self.chunks * self.width - self.dim)))
        by_chunk = padded.reshape(len(records), self.chunks, self.width).swapaxes(0, 1)
        return by_chunk.reshape(self.chunks, -1, self.block * self.width)

    def scores(self, spectra: Complex[Array, "... half"]) -> Int[Array, "... block stride"]:
        """The coefficients of products that hold scores."""
        every = self.width if self.stride == 1 else 1
        shape = *spectra.shape[:-1], self.block, self.width // every, self.stride
        return from_spectrum(spectra, every).reshape(shape)[..., 0, :]

    def by_query(self, scores: Shaped[Array, "... block stride"]) -> Array:
        """Every group's and block's `scores` as (queries, count)."""
        by_group = scores.reshape(self.groups, self.blocks * self.block, self.stride)
        return by_group[:, : self.count].swapaxes(1, 2).reshape(-1, self.count)[: self.queries]


@functools.lru_cache(maxsize=4096)
def choose_packing(count: int, dim: int, queries: int = 1) -> Packing:
    """The packing that moves the fewest bytes. It depends on these sizes alone."""
    if queries == 1:
        options = [Packing(count, dim, 1, width, 1) for width in _POWERS]
        return min(options, key=lambda packing: packing.words)
    single = dataclasses.replace(choose_packing(count, dim), queries=queries)
    if queries < _SMALLEST_INTERLEAVED_BATCH:
        return single
    # Blocks no longer than a single query's divide its blocks, and gather no more noise.
    options = [
        Packing(count, dim, queries, width, stride)
        for width in _POWERS
        for stride in _POWERS[1:-1]
        if single.width <= width * stride <= DEGREE
    ]
    fitting = [packing for packing in options if packing.chunks <= max(_MOST_CHUNKS, single.chunks)]
    return min([single, *fitting], key=lambda packing: packing.words)
