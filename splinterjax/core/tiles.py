"""Cutting work into tiles that fit a CPU's cache or bound an accelerator's memory."""

import jax

_CPU_TILE_BYTES = 2**19
_ACCELERATOR_TILE_BYTES = 2**28


def on_cpu() -> bool:
    """Whether programs traced now will run on a CPU by default."""
    return jax.default_backend() == "cpu"


def tile_length(count: int, item_bytes: int, multiple: int = 16) -> int:
    """How many of `count` items to take at a time, so that the tiles come out nearly equal."""
    budget = _CPU_TILE_BYTES if on_cpu() else _ACCELERATOR_TILE_BYTES
    longest = max(budget // item_bytes // multiple, 1) * multiple
    if count <= longest:
        return max(count, 1)
    tiles = ceil_div(count, longest)
    return ceil_div(count, tiles * multiple) * multiple


def ceil_div(numerator: int, denominator: int) -> int:
    """Integer division, rounding up."""
    return -(-numerator // denominator)
