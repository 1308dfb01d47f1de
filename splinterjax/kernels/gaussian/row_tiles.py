"""Setting a tile of rows against all of a mixture's components: in which form, and how many."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from splinterjax.core.numerics import ceil_div, round_up
from splinterjax.kernels.gaussian import banded_products, diagonal, formulas
from splinterjax.kernels.gaussian.formulas import Whitened
from splinterjax.kernels.linalg.covariances import TINY_DIM
from splinterjax.kernels.linalg.lane_algebra import whitened_square
from splinterjax.kernels.linalg.sums import total
from splinterjax.kernels.runtime.devices import has_mosaic, on_cpu, on_gpu
from splinterjax.kernels.runtime.tiles import materialise, tile_length

LANE_DIM = 20  # a thread's registers hold the moments of one component up to this
# Fewer rows leave lanes idle, and less work is done before a kernel would have compiled.
_MIN_LANE_ROWS, _MIN_LANE_WORK = 256, 2**16
_MIN_PRODUCT_COMPONENTS, _MIN_BAND_DIM = 4, 80
_LONG_TILE_ROWS = 4096


def suits_lanes(mixture: Whitened, rows: int, batch: int = 1) -> bool:
    """Whether a Mosaic kernel takes this many `rows` for each member of a batch."""
    is_large = rows >= _MIN_LANE_ROWS and batch * rows >= _MIN_LANE_WORK
    is_small_matrix = not mixture.is_diagonal and mixture.means.shape[-1] <= LANE_DIM
    return is_large and is_small_matrix and has_mosaic(mixture.means)


def suits_products(mixture: Whitened) -> bool:
    """Whether it is diagonal, and large enough to repay the products in `diagonal`."""
    k, dim = mixture.means.shape[-2:]
    return mixture.is_diagonal and k >= _MIN_PRODUCT_COMPONENTS and dim > LANE_DIM


def suits_bands(mixture: Whitened) -> bool:
    """Whether its matrices are wide enough to repay `banded_products`."""
    k, dim = mixture.means.shape[-2:]
    return on_cpu() and not mixture.is_diagonal and dim >= _MIN_BAND_DIM and k > 1


def row_bytes(mixture: Whitened, in_lanes: bool = False) -> int:
    """The bytes for each row in the largest array."""
    (k, dim), size = mixture.means.shape[-2:], mixture.means.itemsize
    if in_lanes or suits_products(mixture):
        return max(k, dim) * size
    # Passes over few columns are too short to share between cores, so their tiles stay small.
    scale = 1 if on_gpu() else 4 if dim <= TINY_DIM else 0.5
    return int(scale * k * dim * size)


def row_tile_length(mixture: Whitened, count: int, in_bands: bool = False) -> int:
    """How many of `count` rows to take at a time."""
    if in_bands or (on_cpu() and suits_products(mixture)):
        even = ceil_div(count, ceil_div(max(count, 1), _LONG_TILE_ROWS))
        return round_up(max(even, 1), banded_products.TILE_ROWS) // (1 if in_bands else 2)
    in_lanes = suits_lanes(mixture, count)
    # A tile must be long beside the dim × dim whiteners that it reads.
    multiple = 256 if in_lanes else 128 if mixture.means.shape[-1] < 64 else 512
    return tile_length(count, row_bytes(mixture, in_lanes), multiple)


def as_columns(rows: Float[Array, "n p"]) -> Float[Array, "p n"]:
    """`rows.T`, stored flat, or a CPU would fuse a strided slice into the arithmetic."""
    return materialise(rows.T.ravel()).reshape(rows.shape[::-1])


def offset_squares(
    mixture: Whitened, offsets: Float[Array, "k p n"], spelt_dim: int = 1
) -> Float[Array, "k n"]:
    """`formulas.squares`. In few dimensions it is spelt out, so that z never reaches memory.

    For many points a CPU takes a matrix product above `spelt_dim` dimensions. That is the faster
    way, unless the offsets are stored anyway and no gradient is taken.
    """
    whiteners, (_, dim, count) = mixture.whiteners, offsets.shape
    if mixture.is_diagonal and (dim > LANE_DIM or on_gpu()):
        return formulas.squares(mixture, offsets)
    if mixture.is_diagonal:
        return materialise(total((whiteners[:, j, None] * offsets[:, j]) ** 2 for j in range(dim)))
    if on_gpu() and dim <= LANE_DIM:  # where each entry that is sliced out would take a launch
        return jnp.sum(jnp.sum(whiteners[..., None] * offsets[:, None], axis=2) ** 2, axis=1)
    if dim > (spelt_dim if count >= 256 else TINY_DIM):
        return formulas.squares(mixture, offsets)
    entries = [whiteners[:, i, j, None] for i in range(dim) for j in range(i + 1)]
    return materialise(whitened_square(entries, list(offsets.swapaxes(0, 1))))


def column_squares(
    mixture: Whitened, columns: Float[Array, "p n"], nudges: Array | None = None
) -> Float[Array, "k n"]:
    """‖z‖² at the points `columns + nudges.T`, whose sum would lose digits."""
    if suits_products(mixture):
        expansion = diagonal.expand(*mixture[:3])
        return diagonal.squares(expansion, diagonal.powers(expansion, columns.T, nudges))
    offsets = mixture.offsets(columns)
    return offset_squares(mixture, offsets if nudges is None else offsets + nudges.T[None])
