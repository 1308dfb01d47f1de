"""Running independent programs on all of a CPU's cores."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax

from splinterjax.core.checks import is_concrete
from splinterjax.kernels.runtime.devices import on_cpu
from splinterjax.kernels.runtime.references import needs_reference

R = TypeVar("R")


def side_by_side(function: Callable[..., R], calls: Sequence[tuple[Any, ...]]) -> list[R]:
    """`[function(*call) for call in calls]`, for a function that closes over no traced value.

    A CPU runs one thread's programs in turn, and most of their loops on a single core.
    """
    if len(calls) < 2 or needs_reference() or not (is_concrete(calls) and on_cpu()):
        return [function(*call) for call in calls]
    device, x64 = jax.default_device.value, jax.enable_x64.value

    def run(call: tuple[Any, ...]) -> R:
        # Each thread has its own settings.
        with jax.default_device(device), jax.enable_x64(x64):
            return jax.block_until_ready(function(*call))

    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        return list(pool.map(run, calls))
    finally:
        pool.shutdown(cancel_futures=True)
