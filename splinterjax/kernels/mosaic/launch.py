"""Launching Pallas's Mosaic GPU kernels, in which each thread holds its own items in registers.

Import this only where `device()` is `MOSAIC`: Pallas takes half a second to load.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from splinterjax.core.numerics import ceil_div
from splinterjax.kernels.linalg.lane_algebra import Lanes
from splinterjax.kernels.runtime.loops import vary_together

THREADS = 128  # in a block
# Tests set this to run the kernels on a CPU.
interpret: Any = None


def launch(
    body: Callable[..., None],
    grid: Sequence[int],
    shapes: Sequence[tuple[int, ...]],
    *operands: Array,
) -> list[Array]:
    """Run `body(place, *operands, *results)` in one block for each place in `grid`.

    Results have the given `shapes` and the first operand's type. Blocks that differ only in the
    last axes run together, so those axes should share their data.
    """

    def block(*references: Any) -> None:
        number = lax.axis_index("block")
        strides = [jnp.int32(math.prod(grid[axis + 1 :])) for axis in range(len(grid))]
        pairs = zip(strides, grid, strict=True)
        body([lax.rem(lax.div(number, stride), jnp.int32(n)) for stride, n in pairs], *references)

    with jax.enable_x64(False):
        results = plgpu.kernel(
            block,
            out_type=[jax.ShapeDtypeStruct(shape, operands[0].dtype) for shape in shapes],
            grid=(math.prod(grid),),
            grid_names=("block",),
            # The default semantics take half a minute to lower a program of this length.
            compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
            interpret=interpret,
        )(*operands)
    return vary_together((results, operands))[0]


def tile(number: Array, width: int = THREADS) -> Any:
    """The index of one tile of lanes along an array's last axis."""
    return pl.ds(number * width, width)


def spread(value: Array | float, width: int = THREADS) -> Array:
    """One number in every lane, laid out like a loaded tile, as a loop's carry must be."""
    lanes = jnp.broadcast_to(value, (width,))
    if interpret:
        return lanes
    return plgpu.layout_cast(lanes, plgpu.Layout.WG_STRIDED((width,), vec_size=width // THREADS))


def pad_lanes(array: Array, multiple: int = THREADS) -> Array:
    """`array` with whole tiles along its last axis. The new lanes hold zero."""
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % multiple)])


def lanewise(program: Callable[..., Lanes], results: int, *inputs: Array) -> Array:
    """The rows that `program` makes of each input's rows, which have n columns or a shared one."""
    count = max(array.shape[1] for array in inputs)
    tiles = ceil_div(count, THREADS)

    def body(place: list[Array], *references: Any) -> None:
        *sources, out = references
        loaded = [
            [spread(x[j]) for j in range(x.shape[0])]
            if len(x.shape) == 1
            else [x[place[0], j, :] for j in range(x.shape[1])]
            for x in sources
        ]
        for row, value in zip(range(results), program(*loaded), strict=True):
            out[place[0], row, :] = value

    # A block's entries lie together, so that gathering them from matrices stays in the cache.
    blocked = [
        x[:, 0] if x.shape[1] == 1 else pad_lanes(x).reshape(-1, tiles, THREADS).swapaxes(0, 1)
        for x in inputs
    ]
    (found,) = launch(body, [tiles], [(tiles, results, THREADS)], *blocked)
    return found.swapaxes(0, 1).reshape(results, -1)[:, :count]
