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
