"""What client and server send each other, and the shapes that each side insists on."""

import dataclasses

from jax import Array
from jaxtyping import UInt32

from splinterjax.core.checks import require_count
from splinterjax.core.pytrees import pytree, static
from splinterjax.kernels.linalg.sums import checksum
from splinterjax.keys.secret import KEY_WORDS
from splinterjax.schemes.lattice.packing import Packing, choose_packing
from splinterjax.schemes.lattice.ring import DEGREE, PACKED_WORDS
from splinterjax.schemes.messages import Message, Request, Traffic, leaf_like, size_of

# Sets the masks' places in the checksum apart from the bodies'.
_MASK_COLUMN = 2**30


@pytree
class LatticeSplinters(Request):
    """Ciphertexts a·s + e + query, and the seed of every a. Each query's last encrypts zero.

    The queries share the polynomials a, and each has its own secret s.

    `operation` is "scores" or "gradients". `count` and `dim` are the shape of the table that is
    asked, and `generation` says which arrangement of its rows the client knows.
    """

    seed: UInt32[Array, "*batch 8"]
    bodies: UInt32[Array, "*batch queries chunks packed"]
    operation: str = static()
    count: int = static()
    dim: int = static()
    queries: int = static()
    generation: int = static(default=0)

    @property
    def slots(self) -> int:
        """How many queries the reply answers, which is what a budget counts."""
        return self.queries


@pytree
class LatticeReply(Message):
    """Every coefficient of a′, and those of b′ that hold scores.

    A body's word is 0 exactly when its record has been removed. Otherwise its lowest bit says
    whether the server negated that record. The receipt's first word covers the splinters' seed and
    the rest of the reply, and its second what `info` says of these records. It catches accidents,
    and proves nothing.
    """

    masks: UInt32[Array, "*batch blocks n"]
    bodies: UInt32[Array, "*batch queries count"]
    receipt: UInt32[Array, "*batch 2"]


def words_checksum(masks: Array, bodies: Array, first: Array | int = 0, block: int = 1) -> Array:
    """What the part of a reply that starts at record `first` adds to the receipt's first word."""
    plain, squares = checksum(masks, first // block, _MASK_COLUMN) + checksum(bodies, 0, first)
    # x + 2x² is one-to-one on words, so a changed word still shows. One sum alone would be slower.
    return plain + 2 * squares


def labels_checksum(labels: Array, first: Array | int = 0) -> Array:
    """What the labels of the records from `first` add to each word of the receipt."""
    return checksum(labels[None], 0, first)[0]


@dataclasses.dataclass(frozen=True)
class LatticeLayout:
    """The public shape of one table. With a number of queries, it fixes both messages."""

    operation: str
    count: int
    dim: int
    generation: int = 0

    def packing(self, queries: int) -> Packing:
        """The packing, which each side works out for itself."""
        return choose_packing(self.count, self.dim, require_count(queries, "queries", minimum=0))

    def splinters_like(self, queries: int) -> LatticeSplinters:
        """Splinters whose leaves are shapes and types."""
        packing = self.packing(queries)
        bodies = leaf_like(packing.queries, packing.chunks + 1, PACKED_WORDS)
        sizes = self.count, self.dim, packing.queries, self.generation
        return LatticeSplinters(leaf_like(KEY_WORDS), bodies, self.operation, *sizes)

    def reply_like(self, queries: int) -> LatticeReply:
        """A reply whose leaves are shapes and types."""
        packing = self.packing(queries)
        masks = leaf_like(packing.blocks, DEGREE)
        return LatticeReply(masks, leaf_like(packing.queries, self.count), leaf_like(2))

    def traffic(self, queries: int) -> Traffic:
        """The bytes that a batch moves."""
        messages = self.splinters_like(queries), self.reply_like(queries)
        return Traffic(*map(size_of, messages))
