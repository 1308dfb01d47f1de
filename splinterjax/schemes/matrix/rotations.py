"""Secret orthogonal matrices that cost O(n log n) for each vector.

A round shuffles the coordinates, flips their signs at random, and multiplies each group of 16 by
an orthogonal block. `advantage` bounds how far the result is from a uniformly random rotation.
"""

import itertools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, UInt32

from splinterjax.core.arrays import matmul
from splinterjax.core.numerics import ceil_div
from splinterjax.core.pytrees import pytree
from splinterjax.kernels.linalg.dense import multiply_sides, qr
from splinterjax.kernels.runtime import loops

MOST_ADVANTAGE = 1e-3
_GROUP = 16
# Below this size, one uniformly random block rotates all the coordinates.
_GROUPS_FROM = 64
# No block spreads a coordinate more evenly than Hadamard's, whose entries are all ±1/4.
_HADAMARD = np.array([[(-1) ** (i & j).bit_count() / 4 for i in range(16)] for j in range(16)])


def _argsort(*keys: Array) -> UInt32[Array, "shuffles n"]:
    """The order of each row by the keys. JAX's own loses track of how it varies in `shard_map`."""
    places = lax.broadcasted_iota(jnp.uint32, keys[0].shape, 1)
    return lax.sort(loops.vary_together((*keys, places)), num_keys=len(keys))[-1]


@pytree
class Rotation:
    """An n×n orthogonal matrix: a signed shuffle before each round's block, and one at the end."""

    orders: UInt32[Array, "*batch shuffles n"]
    signs: Float[Array, "*batch shuffles n"]
    blocks: Float[Array, "*batch rounds size size"]

    def transpose(self) -> "Rotation":
        """The inverse rotation."""
        undo = _argsort(self.orders)
        signs = jnp.take_along_axis(self.signs, undo, axis=1)
        return Rotation(undo[::-1], signs[::-1], self.blocks[::-1].mT)

    def __matmul__(self, columns: Float[Array, "n m"]) -> Float[Array, "n m"]:
        (n, width), size = columns.shape, self.blocks.shape[-1]
        # The coordinates that are left over sit the round out, in a padded group of their own.
        groups, spare = ceil_div(n, size), ((0, 0), (0, -n % size))
        is_whole = (np.arange(groups) < n // size)[:, None, None]

        def mix(values: Array, stage: tuple[Array, Array, Array]) -> tuple[Array, None]:
            order, signs, block = stage
            shuffled = (values[order] * signs[:, None]).reshape(groups, size, width)
            # A CPU takes many small products over adjacent rows twice as fast as one long one.
            blocks = jnp.where(is_whole, block[None], jnp.eye(size, dtype=block.dtype)[None])
            return matmul(blocks, shuffled).reshape(values.shape), None

        stages = jnp.pad(self.orders[:-1], spare), jnp.pad(self.signs[:-1], spare), self.blocks
        mixed, _ = loops.scan(mix, jnp.pad(columns, spare[::-1]), stages)
        return mixed[self.orders[-1]] * self.signs[-1][:, None]


def rotate(left: Rotation, matrix: Float[Array, "n n"], right: Rotation) -> Float[Array, "n n"]:
    """`left @ matrix @ right`."""
    return multiply_sides(left, matrix, right.transpose())


def advantage(n: int, rounds: int) -> float:
    """A bound on how far two such rotations move any statistic of degree 4 or less in each.

    It is in standard deviations of that statistic under uniformly random rotations. Signed
    shuffles leave only the sum of fourth powers to be biased, and a round multiplies that bias by
    at most the mean, over its rows, of their sums of fourth powers. Harmonic polynomials of
    degree 4, whose number is below C(n + 3, 4), carry the bias on each side.
    """
    idle = n % _GROUP / n
    flat, uniform = (idle + (1 - idle) * power for power in (1 / _GROUP, 3 / (_GROUP + 2)))
    one_side = math.comb(n + 3, 4) * (uniform * flat ** (rounds - 1)) ** 2
    return math.sqrt(2 * one_side + one_side**2)


def _layout(n: int) -> tuple[int, int]:
    """The number of rounds, and the size of their blocks."""
    if n < _GROUPS_FROM:
        return 1, n
    return next(r for r in itertools.count(1) if advantage(n, r) <= MOST_ADVANTAGE), _GROUP


def normals_needed(n: int) -> int:
    """How many standard normal draws make one rotation."""
    rounds, size = _layout(n)
    return size**2 + 2 * (rounds + 1) * n


def _signs(values: Array) -> Array:
    """−1 or 1 for each value, and never 0."""
    return jnp.where(values < 0, -1, 1).astype(values.dtype)


def rotation_from(normals: Float[Array, " draws"], n: int) -> Rotation:
    """The rotation that `normals_needed(n)` independent draws determine."""
    rounds, size = _layout(n)
    for_block, for_shuffles = jnp.split(normals, [size**2])
    # A QR factor is uniformly random once the other factor's diagonal is positive.
    orthogonal, triangle = qr(for_block.reshape(size, size))
    blocks = (orthogonal * _signs(jnp.diag(triangle))[None])[None]
    if rounds > 1:
        # With Hadamard's blocks alone, the rotation's entries would lie on a grid.
        flat = jnp.tile(jnp.asarray(_HADAMARD, normals.dtype), (rounds, 1, 1))
        blocks = flat.at[rounds // 2].set(blocks[0])

    # One draw for each coordinate would tie too often. The bits of their sizes sort fastest.
    draws = for_shuffles.reshape(2, rounds + 1, n)
    ranks = lax.bitcast_convert_type(jnp.abs(draws), f"int{8 * draws.itemsize}")
    return Rotation(_argsort(*ranks), _signs(draws[0]), blocks)
