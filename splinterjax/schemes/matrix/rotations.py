"""Secret orthogonal matrices that cost O(n log n) per vector: rounds of shuffles and blocks."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from splinterjax.core.arrays import matmul
from splinterjax.core.integers import ceil_div
from splinterjax.core.pytrees import pytree, static
from splinterjax.kernels.tiles import materialise, tile_length

_BLOCK = 32
_MIN_TILE_WIDTH = 64


@pytree
class Rotation:
    """An n×n orthogonal matrix: shuffle, then in each round multiply by blocks and shuffle again.

    Where the blocks do not divide n, some have one idle slot, which holds zero throughout.
    """

    orders: Int[Array, "*batch shuffles slots"]
    blocks: Float[Array, "*batch rounds count size size"]
    n: int = static()

    def transpose(self) -> "Rotation":
        """The inverse rotation."""
        slots = jnp.arange(self.orders.shape[-1], dtype=self.orders.dtype)
        undo = jax.vmap(lambda order: slots.at[order].set(slots, unique_indices=True))
        return Rotation(undo(self.orders[::-1]), self.blocks[::-1].mT, self.n)

    def __matmul__(self, columns: Float[Array, "n m"]) -> Float[Array, "n m"]:
        count, size = self.blocks.shape[1:3]

        def shuffle(values: Array, order: Array) -> Array:
            return values.at[order].get(mode="promise_in_bounds", wrap_negative_indices=False)

        def mix(values: Array, stage: tuple[Array, Array]) -> tuple[Array, None]:
            order, blocks = stage
            grouped = shuffle(values, order).reshape(count, size, values.shape[1])
            return matmul(blocks, grouped).reshape(values.shape), None

        padded = jnp.pad(columns, ((0, count * size - self.n), (0, 0)))
        mixed, _ = lax.scan(mix, padded, (self.orders[:-1], self.blocks))
        return shuffle(mixed, self.orders[-1, : self.n])


def rotate(left: Rotation, matrix: Float[Array, "n n"], right: Rotation) -> Float[Array, "n n"]:
    """`left @ matrix @ right`."""
    return _along(left, _along(right.transpose(), matrix, axis=1), axis=0)


def _along(rotation: Rotation, matrix: Array, axis: int) -> Array:
    """Rotate one axis in place, taking each tile through every round while it is in the cache."""
    n, across = rotation.n, 1 - axis
    # Tiles are sized for the shared cache, since all cores work on each.
    width = min(n, max(_MIN_TILE_WIDTH, tile_length(n, ceil_div(n * matrix.dtype.itemsize, 8))))
    if width == n:
        return (rotation @ matrix.swapaxes(0, axis)).swapaxes(0, axis)

    def tile(index: Array, result: Array) -> Array:
        start = jnp.minimum(index * width, n - width)
        before = lax.dynamic_slice_in_dim(result, start, width, across).swapaxes(0, axis)
        after = rotation @ before
        if n % width:  # the last tile overlaps columns that are already done
            after = jnp.where(start + jnp.arange(width)[None] < index * width, before, after)
        after = materialise(after.swapaxes(0, axis))
        return lax.dynamic_update_slice_in_dim(result, after, start, across)

    return lax.fori_loop(0, ceil_div(n, width), tile, matrix)


def _layout(n: int) -> tuple[int, int, int]:
    """The number of rounds, the blocks in a round, and their size."""
    count = max(n // _BLOCK, 1)
    size = ceil_div(n, count)
    if count == 1:
        return 1, count, size
    # Each round multiplies the entries' excess kurtosis, at first about n, by 3 / (size + 2).
    # Take it below √24 / n, the standard error of its estimate from all n² entries.
    return max(4, math.ceil(math.log(n**2 / 24**0.5, (size + 2) / 3))), count, size


def normals_needed(n: int) -> int:
    """How many standard normal draws make one rotation."""
    rounds, count, size = _layout(n)
    return rounds * count * size**2 + 2 * (rounds + 1) * n


def rotation_from(normals: Float[Array, " draws"], n: int) -> Rotation:
    """The rotation that `normals_needed(n)` independent draws determine."""
    rounds, count, size = _layout(n)
    for_blocks, for_orders = jnp.split(normals, [rounds * count * size**2])
    used = np.ones((count, size), bool)
    used[: count * size - n, -1] = False
    gaussians = for_blocks.reshape(rounds, count, size, size) * used[None, :, None]
    blocks = _haar(gaussians.reshape(-1, size, size)).reshape(gaussians.shape)

    # One float32 draw per item would tie too often to give a uniform permutation.
    # Their bits rank them as randomly as their values, and sort faster.
    bits = lax.bitcast_convert_type(for_orders, f"int{8 * for_orders.itemsize}")
    shuffles = jnp.lexsort(bits.reshape(2, rounds + 1, n)).astype(jnp.int32)
    idle = jnp.tile(jnp.arange(n, count * size, dtype=jnp.int32), (rounds + 1, 1))
    orders = jnp.hstack([shuffles, idle])
    # Outside a rotation the idle slots come last; inside, each ends a block.
    slot_of = np.argsort(~used.ravel(), kind="stable")
    orders = orders.at[1:].set(jnp.asarray(slot_of, jnp.int32)[orders[1:]])
    return Rotation(orders.at[:-1].set(orders[:-1, np.argsort(slot_of)]), blocks, n)


def _haar(gaussians: Float[Array, "batch size size"]) -> Float[Array, "batch size size"]:
    """Uniformly random orthogonal matrices, as products of reflections (Stewart's method).

    A column of zeros leaves its coordinate alone. A batched LAPACK QR would do the same, but two
    of those in one program can deadlock jax 0.10.2.
    """
    size = gaussians.shape[-1]
    eye = jnp.eye(size, dtype=gaussians.dtype)[None]
    draws = jnp.triu(gaussians)
    signs = jnp.where(draws < 0, -eye, eye)
    mirrors = draws + signs * jnp.linalg.norm(draws, axis=-1, keepdims=True)
    gram = matmul(mirrors, mirrors.mT)

    # The product is I − mirrorsᵀ·T·mirrors, where T inverts gram's upper triangle with its
    # diagonal halved. Each step doubles the size of T's finished diagonal blocks.
    def merge(t: Array, level: Array) -> tuple[Array, None]:
        rows, columns = jnp.indices((1, size, size))[1:] >> level
        corners = jnp.where((rows % 2 == 0) & (columns == rows + 1), gram, 0)
        return t - matmul(t, matmul(corners, t)), None

    levels = jnp.arange((size - 1).bit_length())
    t, _ = lax.scan(merge, 2 * eye / jnp.where(eye * gram > 0, gram, 1), levels)
    return matmul(eye - matmul(mirrors.mT, matmul(t, mirrors)), signs)
