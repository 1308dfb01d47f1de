"""Distance statistics under many shuffles of the labels, with the rows' distances found once."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from splinterjax.kernels.linalg.distances import (
    Finish,
    cut_tiles,
    distances,
    shifted,
    squared_statistics,
    tile_at,
)
from splinterjax.kernels.runtime import loops
from splinterjax.kernels.runtime.dispatch import per_device
from splinterjax.kernels.runtime.tiles import materialise, scan_tiles


@jax.jit(static_argnames=("finish", "classes"))
@per_device
def shuffled_statistics(
    finish: Finish,
    rows: Float[Array, "n dim"],
    labels: Float[Array, "n width"],
    orders: Int[Array, "shuffles n"],
    classes: bool,
) -> Float[Array, " shuffles"]:
    """`distance_statistic(finish, rows, labels[order])` for each order, on values near the origin.

    With `classes` the labels are one-hot, and a shuffle costs the same however many there are.
    """
    n = len(rows)
    squared, (tiles, others) = squared_statistics(cut_tiles(rows), cut_tiles(labels), n)
    count, length = tiles.shift.shape
    marks = labels.argmax(axis=1, keepdims=True).astype(labels.dtype) if classes else labels
    places = jnp.pad(orders, ((0, 0), (0, count * length - n))).reshape(-1, count, length)
    shuffled = marks[places].transpose(1, 0, 3, 2)
    # The rows' distances are centred, so this changes nothing but the rounding.
    typical = 2 * jnp.sum(others.shift * others.present) / n

    def tile_row(sums: Array, first: Array, _: None) -> tuple[Array, None]:
        i = first // length

        def block(j: Array, total: Array) -> Array:
            u, v = tile_at(tiles, i), tile_at(tiles, j)
            centred = materialise(shifted(distances(u.columns, v.columns), u, v))

            def product(pair: tuple[Array, Array]) -> Array:
                a, b = materialise(pair)
                gaps = 2**0.5 * (b != a.T) if classes else distances(a, b)
                return jnp.sum(centred * (gaps - typical), axis=0).sum()

            # A block off the diagonal also stands for its mirror image.
            return total + (1 + (j > i)) * lax.map(product, (shuffled[i], shuffled[j]))

        return sums + loops.fori_loop(i, count, block, jnp.zeros_like(sums)), None

    crossed = scan_tiles(tile_row, jnp.zeros(len(orders), rows.dtype), n, length)[0] / n / n
    return jax.vmap(lambda cross: finish(squared.at[0].set(cross)))(crossed)
