"""Lane programs: elementwise arithmetic on lists of equal-shaped arrays, with one item per lane.

XLA runs such a program as it stands, and Mosaic runs it with each item in one thread's registers.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jaxtyping import Shaped

from splinterjax.core.integers import ceil_div
from splinterjax.kernels.runtime.devices import Device, device

Lanes = list[Array]


def has_mosaic(array: Array) -> bool:
    """Whether the tuned form that is being traced may give `array` to a Mosaic kernel."""
    return device() is Device.MOSAIC and array.dtype.itemsize == 4


def pad_lanes(array: Array, multiple: int) -> Array:
    """`array` with whole tiles along its last axis. The new lanes hold zero."""
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % multiple)])


def lanewise(
    program: Callable[..., Lanes], results: int, *inputs: Array
) -> Shaped[Array, "results n"]:
    """`program` of each input's rows, which have n columns, or one that every lane shares."""
    count = max(array.shape[1] for array in inputs)
    if not has_mosaic(inputs[0]):
        return jnp.stack(program(*(list(jnp.broadcast_to(x, (len(x), count))) for x in inputs)))
    from splinterjax.kernels.mosaic import launch as mosaic

    tiles, width = ceil_div(count, mosaic.THREADS), mosaic.THREADS

    def body(place: list[Array], *references: Any) -> None:
        *sources, out = references
        loaded = [
            [mosaic.spread(x[j]) for j in range(x.shape[0])]
            if len(x.shape) == 1
            else [x[place[0], j, :] for j in range(x.shape[1])]
            for x in sources
        ]
        for row, value in zip(range(results), program(*loaded), strict=True):
            out[place[0], row, :] = value

    # A block's entries lie together, so that gathering them from matrices stays in the cache.
    blocked = [
        x[:, 0] if x.shape[1] == 1 else pad_lanes(x, width).reshape(-1, tiles, width).swapaxes(0, 1)
        for x in inputs
    ]
    (found,) = mosaic.launch(body, [tiles], [(tiles, results, width)], *blocked)
    return found.swapaxes(0, 1).reshape(results, -1)[:, :count]
